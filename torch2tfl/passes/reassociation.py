"""Products in the cheaper order. Where few queries meet many keys, the keys and values need never be projected:

    q (x Wk)^T  ->  (q Wk^T) x^T          p (x Wv)  ->  (p x) Wv          mean(x W)  ->  mean(x) W

Every head then multiplies all of `x`'s channels and not only its own, so this pays only for few queries.
"""

from dataclasses import dataclass

from torch2tfl.ir import Constant, Node, Value
from torch2tfl.ir.sizes import TYPICAL_LENGTH, Size, is_one, known, numel, same, same_shape, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import reshaped
from torch2tfl.passes.arrangement import Arrangement
from torch2tfl.transforms import RuleSet, plain

PACKING = 12  # the kernel packs its right side first, which takes as long as multiplying so many rows by it
LARGEST_SHARE = 0.7  # of the arithmetic. The new products are narrower, and run less efficiently.
MOST_MOVES = 6

RULES = RuleSet()
FOR_XNNPACK = RuleSet()


@dataclass(frozen=True)
class Heads:
    """A layer's result, dealt out as [batch, heads, tokens, width]."""

    layer: Node
    source: Arrangement  # the layer's input, as [*batch, tokens, channels]
    count: int
    width: int


def _heads(x: Value, swapped: bool) -> Heads | None:
    """If `x` is such heads, with the last two axes `swapped` or not, and nothing else reads them."""
    moves: list[Node] = []
    while len(moves) < MOST_MOVES and (move := x.made_only_for_this_by(tfl.reshape, tfl.transpose)):
        moves.append(move)
        x = move.x
    layer = _own_layer(x)
    if not layer or not isinstance(layer.filter, Constant) or layer.filter.uses > 1:
        return None
    seen = Arrangement.of(x)
    for move in reversed(moves):
        if not (after := seen.transposed(move.perm) if move.op is tfl.transpose else seen.regrouped(move.shape)):
            return None
        seen = after
    *batch, tokens, channels = ([factor for factor in axis if not is_one(factor[1])] for axis in seen.axes)
    tokens, channels = (channels, tokens) if swapped else (tokens, channels)
    outer, last = [factor for axis in batch for factor in axis], x.ndim - 1
    own = [factor for factor in outer if factor[0][0] == last] + channels
    rows = outer[: len(outer) + len(channels) - len(own)]
    if not channels or own != sorted(own) or any(place[0] == last for place, _ in rows + tokens):
        return None
    if any(place[0] != last for place, _ in channels):
        return None
    axes = (tuple(rows), tuple(tokens), (((last,), layer.x.shape[-1]),))
    source = Arrangement(layer.x, axes, tuple(numel([size for _, size in axis]) for axis in axes))
    width = numel([size for _, size in channels])
    return Heads(layer, source, x.shape[-1] // width, width)


def _is_cheaper(heads: Heads, queries: Size) -> bool:
    _, tokens, channels = heads.source.shape
    if not static(queries, channels) or not queries or same(tokens, 0):
        return False
    tokens, rows = tokens if static(tokens) else TYPICAL_LENGTH, heads.count * queries
    projected = tokens * heads.count * heads.width * (channels + queries)
    return rows * heads.width * channels + (rows + PACKING) * tokens * channels < LARGEST_SHARE * projected


@FOR_XNNPACK.rule(tfl.batch_matmul)
def project_the_few(node: Node) -> Value | None:
    if node.adj_x or not same_shape(node.x.shape[:-2], node.y.shape[:-2]):
        return None
    for swapped in (False, True):
        if (heads := _heads(node.y, swapped)) and _is_cheaper(heads, node.x.shape[-2]):
            product = _with_keys if node.adj_y != swapped else _with_values
            x = reshaped(node.x, (heads.source.shape[0], heads.count, *node.x.shape[-2:]))
            return reshaped(product(x, heads), node.out.shape)
    return None


def _with_keys(queries: Value, heads: Heads) -> Value:
    (batch, tokens, channels), count, layer = heads.source.shape, queries.shape[2], heads.layer
    wide = tfl.batch_matmul(queries, reshaped(layer.filter, (1, heads.count, heads.width, channels)))
    scores = tfl.batch_matmul(reshaped(wide, (batch, heads.count * count, channels)), heads.source.value(), adj_y=True)
    scores = reshaped(scores, (batch, heads.count, count, tokens))
    if not layer.bias:
        return scores
    return tfl.add(scores, tfl.sum(tfl.mul(queries, reshaped(layer.bias, (1, heads.count, 1, heads.width))), axes=[3]))


def _with_values(weights: Value, heads: Heads) -> Value:
    (batch, tokens, channels), count, layer = heads.source.shape, weights.shape[2], heads.layer
    mixed = tfl.batch_matmul(reshaped(weights, (batch, heads.count * count, tokens)), heads.source.value())
    filter = reshaped(layer.filter, (1, heads.count, heads.width, channels))
    result = tfl.batch_matmul(reshaped(mixed, (batch, heads.count, count, channels)), filter, adj_y=True)
    if not layer.bias:
        return result
    return tfl.add(result, tfl.mul(tfl.sum(weights, axes=[3]), reshaped(layer.bias, (1, heads.count, 1, heads.width))))


@RULES.rule(tfl.mean)
def mean_before_the_layer(node: Node) -> Value | None:
    """Also where a residual is added between the two, or the class token is left out."""
    if node.x.ndim - 1 in node.axes or not all(known(node.x.shape[axis] > 0) for axis in node.axes):
        return None
    if layer := _own_layer(node.x):
        return layer.again(x=node.again(layer.x))
    cut = node.x.made_only_for_this_by(tfl.slice)
    total = plain((cut or node).x.made_only_for_this_by(tfl.add, tfl.sub))
    if not total or not same_shape(total.x.shape, total.y.shape) or not any(map(_own_layer, total.inputs)):
        return None
    if cut and not same(cut.size[-1], total.out.shape[-1]):
        return None

    def mean(x: Value) -> Value:
        layer = _own_layer(x)
        rows = layer.x if layer else x
        result = node.again(cut.again(rows, size=[*cut.size[:-1], rows.shape[-1]]) if cut else rows)
        return layer.again(x=result) if layer else result

    return total.again(*map(mean, total.inputs))


def _own_layer(x: Value) -> Node | None:
    return plain(x.made_only_for_this_by(tfl.fully_connected))
