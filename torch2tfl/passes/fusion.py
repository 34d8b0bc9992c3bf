"""Fusing activations, scales, shifts and flattening into a neighbouring layer. Batch norm is the common case."""

import functools

import torch

from torch2tfl.ir import OPS, SMALL, Constant, Node, Value
from torch2tfl.ir.sizes import is_one, numel, same, static
from torch2tfl.ops import tfl
from torch2tfl.ops.quantized import PACKED
from torch2tfl.ops.shaping import expanded, inverse, reshaped, transposed
from torch2tfl.passes.taps import no_bias
from torch2tfl.transforms import RuleSet, plain

_LAYERS = [op for op in OPS.values() if op.is_layer]
_FUSED = {tfl.relu: "RELU", tfl.relu6: "RELU6", tfl.relu_n1_to_1: "RELU_N1_TO_1"}
_TAKES_ONE = [op for op in OPS.values() if "activation" in op.defaults]
LARGEST_SHIFT = 16  # a larger one may cancel its input, and folding it would lose that input's precision
CENTRING_SHIFT, EVENING_FACTOR = 4, 8  # beyond these, a shift or a gain is there to even out raw features
LARGEST_BIAS = 2**14  # a layer sums on top of its bias, and (y + 2**23) - 2**23 is a way to round
LARGEST_FACTOR = 1e20  # scaled weights must not overflow where the scaled result does not

RULES = RuleSet()
UNLESS_QUANTIZED = RuleSet()


def _per_channel(node: Node) -> Value | None:
    """The right operand as a vector over the last axis, if it is a moderate constant that varies along no other."""
    y = node.y
    if not isinstance(y, Constant) or y.dtype != torch.float32 or not 0 < node.x.ndim >= y.ndim:
        return None
    channels = node.x.shape[-1]
    if not static(channels) or not all(map(is_one, y.shape[:-1])) or y.numel() not in (1, channels):
        return None
    sizes = y.tensor().abs().reciprocal() if node.op is tfl.div else y.tensor().abs()
    usable = (sizes < (LARGEST_BIAS if node.op in (tfl.add, tfl.sub) else LARGEST_FACTOR)).all()
    return expanded(reshaped(y, [y.numel()]), [channels]) if usable else None


def _own_weights(layer: Node) -> bool:
    """Changing weights that something else reads, as a tied embedding does, would store them twice."""
    constants = all(x is None or isinstance(x, Constant) for x in (layer.filter, layer.bias))
    return constants and (layer.filter.uses <= 1 or layer.filter.numel() <= SMALL)


def _bias(layer: Node) -> Value:
    return layer.bias or no_bias(layer)


@RULES.rule(*_FUSED)
def fuse_relu(node: Node) -> Value | None:
    layer = plain(node.x.made_only_for_this_by(*_TAKES_ONE))
    return layer.again(activation=_FUSED[node.op]) if layer else None


@RULES.rule(tfl.add, tfl.sub, tfl.mul, tfl.div)
def into_the_layer_before(node: Node) -> Value | None:
    layer = plain(node.x.made_only_for_this_by(*_LAYERS))
    if not layer or not (vector := _per_channel(node)) or not isinstance(_bias(layer), Constant):
        return None
    if node.op in (tfl.add, tfl.sub):
        shifted = layer.again(bias=node.op(_bias(layer), vector), activation=node.activation)
        layer.filter.uses -= 1  # the new layer reads it in place of the old, and may still take a scale
        return shifted
    if not _own_weights(layer):
        return None
    along = [-1 if axis == layer.op.channel_axis else 1 for axis in range(layer.filter.ndim)]
    scaled = node.op(layer.filter, reshaped(vector, [vector.shape[0] if size < 0 else 1 for size in along]))
    return layer.again(filter=scaled, bias=layer.bias and node.op(layer.bias, vector), activation=node.activation)


@RULES.rule(tfl.add, tfl.sub, tfl.mul, tfl.div, tfl.relu, tfl.relu6, tfl.relu_n1_to_1)
def towards_the_layer_before(node: Node) -> Value | None:
    """Step over the reshapes and transposes that follow a layer, where they keep the operand's meaning."""
    operand = node.inputs[-1]
    number = len(node.inputs) == 1 or (isinstance(operand, Constant) and operand.numel() == 1)
    moves: list[Node] = []
    x = node.x
    while len(moves) < 4 and (move := x.made_only_for_this_by(tfl.reshape, tfl.transpose)):
        moves.append(move)
        x = move.x
    if not moves or not plain(x.made_only_for_this_by(*_LAYERS)) or node.out.ndim != node.x.ndim:
        return None
    if number:
        x = node.again(x, *(reshaped(y, ()) for y in node.inputs[1:]))
    elif all(map(_keeps_channels, moves)) and (vector := _per_channel(node)):
        x = node.again(x, vector)
    else:
        return None
    for move in reversed(moves):
        x = move.again(x)
    return x


def _keeps_channels(move: Node) -> bool:
    if move.op is tfl.transpose:
        return move.perm[-1] == move.x.ndim - 1
    return bool(move.x.ndim and move.out.ndim) and same(move.x.shape[-1], move.out.shape[-1])


@RULES.rule(tfl.fully_connected, tfl.conv_2d)
def into_the_layer_after(layer: Node, rounded: bool = True) -> Value | None:
    """W(x * a) is (W * a)x, and W(x + b) is Wx + Wb where no padding comes between."""
    node = plain(layer.x.made_by(tfl.mul, tfl.add))
    if not node or layer.x.uses > 3 or not _own_weights(layer) or not same(layer.filter.shape[-1], layer.x.shape[-1]):
        return None
    if not same(node.x.shape[-1] if node.x.ndim else 0, layer.x.shape[-1]) or not (vector := _per_channel(node)):
        return None
    if layer.filter.name.endswith(PACKED):  # they would leave the values that the model has rounded them to
        return None
    if rounded and not _is_standardized(node.x) and _evens_out(node):
        return None
    if node.op is tfl.mul:
        return layer.again(x=node.x, filter=tfl.mul(layer.filter, vector))
    if layer.op is not tfl.fully_connected or node.y.tensor().abs().max() > LARGEST_SHIFT:
        return None
    shift = tfl.fully_connected(reshaped(vector, (1, *vector.shape)), layer.filter, layer.bias)
    return layer.again(x=node.x, bias=reshaped(shift, shift.shape[1:]))


UNLESS_QUANTIZED.rule(tfl.fully_connected, tfl.conv_2d)(functools.partial(into_the_layer_after, rounded=False))


def _evens_out(node: Node) -> bool:
    """Whether its input may be far less even than its result. A quantized layer would then round the wrong one."""
    sizes = node.y.tensor().abs().flatten()
    if node.op is tfl.add:
        return bool(sizes.max() > CENTRING_SHIFT)
    sizes = sizes[sizes > 0]
    return bool(len(sizes) and sizes.quantile(0.75) > EVENING_FACTOR * sizes.min())


def _is_standardized(x: Value) -> bool:
    """Whether it is a norm's result, or that with a gain."""
    if (gain := x.made_by(tfl.mul)) and isinstance(gain.y, Constant):
        x = gain.x
    while move := x.made_by(tfl.reshape, tfl.transpose):
        x = move.x
    norm = x.made_by(tfl.mul, tfl.div)
    return bool(norm and any(y.made_by(tfl.rsqrt, tfl.sqrt) for y in norm.inputs))


@RULES.rule(tfl.fully_connected)
def flatten_as_it_lies(layer: Node) -> Value | None:
    """A transpose within the axes that are flattened for a layer only reorders the columns of its weights."""
    flatten = layer.x.made_only_for_this_by(tfl.reshape)
    move = flatten and flatten.x.made_only_for_this_by(tfl.transpose)
    if not move or not _own_weights(layer):
        return None
    rows, columns = layer.filter.shape
    kept = next((axis for axis, moved in enumerate(move.perm) if axis != moved), 0)
    inner = move.out.shape[kept:]
    if not static(*inner) or not numel(inner) or columns % numel(inner):
        return None
    back = [0, *(1 + axis - kept for axis in inverse(move.perm)[kept:])]
    filter = transposed(reshaped(layer.filter, [rows * columns // numel(inner), *inner]), back)
    return layer.again(x=reshaped(move.x, layer.x.shape), filter=reshaped(filter, [rows, columns]))
