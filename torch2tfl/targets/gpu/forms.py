"""Arithmetic that the GPU lacks or gets wrong, from operators that it gets right."""

import torch

from torch2tfl.ops import tfl
from torch2tfl.ops.bounds import bounds, limits, within
from torch2tfl.ops.declare import Layout, constant
from torch2tfl.ops.graph import Constant, Node, Value
from torch2tfl.ops.shaping import casted, expanded, part, reshaped, resized
from torch2tfl.ops.sizes import static
from torch2tfl.targets.gpu.faults import LANES
from torch2tfl.targets.gpu.rules import Rules, joined

FORMS = Rules()
_WRAPPING = (torch.uint8, torch.int8, torch.int16)


@FORMS(tfl.log_softmax)
def log_softmax(node: Node) -> Value:
    axes = [node.x.ndim - 1]
    shifted = tfl.sub(node.x, tfl.reduce_max(node.x, axes=axes))
    return tfl.sub(shifted, tfl.log(tfl.sum(tfl.exp(shifted), axes=axes)))


@FORMS(tfl.ceil)
def ceil(node: Node) -> Value:
    return tfl.neg(tfl.floor(tfl.neg(node.x)))


@FORMS(tfl.leaky_relu, tfl.prelu)
def sloped(node: Node) -> Value | None:
    """The accelerator's LEAKY_RELU is wrong for a slope outside 0 to 1, and its PRELU takes few shapes."""
    if node.op is tfl.leaky_relu and 0 <= node.alpha <= 1:
        return None
    return tfl.add(tfl.relu(node.x), tfl.mul(tfl.minimum(node.x, 0.0), node.attrs.get("alpha") or node.y))


@FORMS(tfl.pow, once=True)
def signed_power(node: Node) -> Value | None:
    """The accelerator drops the sign of the base."""
    fixed = isinstance(node.y, Constant)
    if fixed and node.y.numel() == 1 and (exponent := node.y.tensor().item()) % 2 == 1:
        power = tfl.mul(tfl.pow(node.x, abs(exponent) - 1), node.x)
        return reshaped(power if exponent > 0 else tfl.div(1.0, power), node.out.shape)
    if bounds(node.x)[0] >= 0 or (fixed and not (node.y.tensor() % 2 == 1).any()):
        return None
    minus = constant(-1.0, torch.float32)
    sign = tfl.select(tfl.logical_and(tfl.less(node.x, 0.0), tfl.equal(tfl.floor_mod(node.y, 2.0), 1.0)), minus, 1.0)
    return tfl.mul(tfl.abs(node.again()), sign)


@FORMS(tfl.arg_max, tfl.arg_min)
def least_position(node: Node) -> Value | None:
    """ARG_MAX may pick any of equal elements, or the zeros that channels are padded with."""
    x, axes, length = node.x, [node.axis], node.x.shape[node.axis]
    if not static(length):
        return None
    extreme, misses = (tfl.reduce_max, tfl.less) if node.op is tfl.arg_max else (tfl.reduce_min, tfl.greater)
    positions = Constant.of(torch.arange(length, dtype=torch.int32).view(resized([1] * x.ndim, node.axis, length)))
    penalty = tfl.select(misses(x, extreme(x, axes=axes)), constant(1 << length.bit_length(), torch.int32), 0)
    return tfl.reduce_min(tfl.add(penalty, positions), axes=axes, keep_dims=False)


@FORMS(tfl.topk)
def top_of_whole_lanes(node: Node) -> list[Value] | None:
    last = node.x.ndim - 1
    if not static(node.x.shape[last]) or not node.x.dtype.is_floating_point or node.x.shape[last] % LANES == 0:
        return None
    filler = expanded(constant(-torch.inf, node.x.dtype), resized(node.x.shape, last, -node.x.shape[last] % LANES))
    return node.again(joined([node.x, filler], last))


@FORMS(tfl.cumsum)
def running_total_by_doubling(node: Node) -> Value | None:
    """CUMSUM takes only floats, and float16 cannot count beyond 2048."""
    x, length = node.x, node.x.shape[node.axis]
    if x.dtype != torch.int32 or not static(length):
        return None
    for step in (2**power for power in range((length - 1).bit_length())):
        zeros = expanded(constant(0, x.dtype), resized(x.shape, node.axis, step))
        x = tfl.add(x, joined([zeros, part(x, node.axis, 0, length - step)], node.axis))
    return x


@FORMS(tfl.cast, once=True)
def wrapping_cast(node: Node) -> Value | None:
    """Within a chain of kernels, the accelerator keeps all 32 bits of a narrower integer."""
    if node.dtype not in _WRAPPING or node.x.dtype not in (torch.int32, *_WRAPPING):
        return None
    low, high = map(int, limits(node.dtype))
    if within(bounds(node.x), (low, high)):
        return None
    rest = tfl.floor_mod(tfl.sub(casted(node.x, torch.int32), low), high - low + 1)
    return casted(tfl.add(rest, low), node.dtype)


@FORMS()
def distinct_operands(node: Node) -> Value | None:
    """Only ADD and MUL may read a tensor twice. NOT_EQUAL is false for NaN there, like every other comparison."""
    if node.op is tfl.select and node.x is node.y:
        return expanded(node.x, node.out.shape)
    if node.op.layout is not Layout.ELEMENTWISE or len(node.inputs) != 2 or node.x is not node.y:
        return None
    if node.op in (tfl.add, tfl.mul) or node.x.dtype == torch.bool:
        return None
    if node.op in (tfl.equal, tfl.not_equal) and node.x.dtype.is_floating_point:
        is_number = tfl.greater_equal(node.x, -torch.inf)
        return is_number if node.op is tfl.equal else tfl.logical_not(is_number)
    return node.again(y=tfl.mul(node.x, 1))
