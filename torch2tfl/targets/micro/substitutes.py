"""The operators that TFLite Micro lacks, from those that it has."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from torch2tfl.ops import tfl
from torch2tfl.ops.declare import Op, constant
from torch2tfl.ops.graph import LARGEST_GROWTH, Constant, Node, Value
from torch2tfl.ops.shaping import casted, part, reshaped

MOST_PICKS = 64  # of topk, each of which takes nine operators
# Abramowitz and Stegun, 7.1.26 and 4.4.49. Both are right to about 1e-7.
_ERFC_STEP, _ERFC = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_ATAN = (
    *(1.0, -0.3333314528, 0.1999355085, -0.1420889944, 0.1065626393),
    *(-0.0752896400, 0.0429096138, -0.0161657367, 0.0028662257),
)


def gelu(node: Node) -> Value:
    x = node.x
    if node.approximate:
        slope = 2 * math.sqrt(2 / math.pi)
        return tfl.mul(x, tfl.logistic(tfl.mul(x, _polynomial(tfl.mul(x, x), (slope, 0.044715 * slope)))))
    size = tfl.abs(x)
    t = tfl.div(1.0, _polynomial(size, (1.0, _ERFC_STEP / math.sqrt(2))))
    tail = tfl.mul(tfl.mul(_polynomial(t, [term / 2 for term in _ERFC]), t), size)
    return tfl.sub(tfl.relu(x), tfl.mul(tail, tfl.exp(tfl.mul(tfl.mul(x, x), -0.5))))


def by_halving(node: Node, combine: Op) -> Value:
    """A reduction, from an operator that combines two halves of an axis."""
    x = node.x
    for axis in node.axes:
        while (length := x.shape[axis]) > 1:
            half = length // 2
            pairs = combine(part(x, axis, 0, half), part(x, axis, half, half))
            x = tfl.concatenation([pairs, part(x, axis, length - 1, 1)], axis=axis) if length % 2 else pairs
    return reshaped(x, node.out.shape)


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    return functools.reduce(lambda total, term: tfl.add(tfl.mul(x, total), term), reversed(terms))  # type: ignore[return-value]


def _limits(x: Value) -> torch.finfo | torch.iinfo:
    return torch.finfo(x.dtype) if x.dtype.is_floating_point else torch.iinfo(x.dtype)


def _sign(node: Node) -> Value:
    return tfl.sub(casted(tfl.greater(node.x, 0), node.x.dtype), casted(tfl.less(node.x, 0), node.x.dtype))


def _pow(node: Node) -> Value:
    x, y = node.x, node.y
    if isinstance(x, Constant) and (x.tensor() > 0).all():
        return tfl.exp(tfl.mul(y, tfl.log(x)))
    if isinstance(y, Constant) and (y.tensor() % 1 != 0).all():
        return tfl.exp(tfl.mul(tfl.log(x), y))
    size, parity = tfl.exp(tfl.mul(tfl.log(tfl.abs(x)), y)), tfl.floor_mod(y, 2.0)
    one, undefined = constant(1.0, x.dtype), constant(math.nan, x.dtype)
    sign = tfl.select(tfl.equal(parity, 1.0), -1.0, tfl.select(tfl.equal(parity, 0.0), one, undefined))
    return tfl.select(tfl.equal(y, 0.0), one, tfl.mul(size, tfl.select(tfl.less(x, 0.0), sign, one)))


def _atan2(node: Node) -> Value:
    rise, run = tfl.abs(node.x), tfl.abs(node.y)
    longer = tfl.maximum(rise, run)
    ratio = tfl.div(tfl.minimum(rise, run), tfl.select(tfl.equal(longer, 0.0), 1.0, longer))
    angle = tfl.mul(_polynomial(tfl.mul(ratio, ratio), _ATAN), ratio)
    angle = tfl.select(tfl.greater(rise, run), tfl.sub(math.pi / 2, angle), angle)
    below, behind = (tfl.less(tfl.add(x, tfl.div(1.0, x)), 0.0) for x in node.inputs)  # true for -0.0 too
    angle = tfl.select(behind, tfl.sub(math.pi, angle), angle)
    return tfl.select(below, tfl.neg(angle), angle)


def _bitwise_and(node: Node) -> Value:
    """With a low mask it is a remainder. Otherwise the bits lie along a new axis, the sign apart."""
    for x, mask in (node.x, node.y), (node.y, node.x):
        if (
            isinstance(mask, Constant)
            and ((m := mask.tensor()) & (m + 1) == 0).all()
            and 0 <= m.min() <= m.max() < 2**30
        ):
            return tfl.floor_mod(x, tfl.add(mask, 1))
    places = constant([2**bit for bit in range(31)], torch.int32)
    x, y = (tfl.floor_mod(tfl.floor_div(reshaped(x, (*x.shape, 1)), places), 2) for x in node.inputs)
    low = tfl.sum(tfl.mul(tfl.mul(x, y), places), axes=[node.out.ndim], keep_dims=False)
    return tfl.add(low, tfl.mul(casted(tfl.less(tfl.maximum(node.x, node.y), 0), torch.int32), -(2**31)))


def _bitwise_xor(node: Node) -> Value:
    both = tfl.bitwise_and(node.x, node.y)
    return tfl.add(tfl.sub(node.x, both), tfl.sub(node.y, both))


def _topk(node: Node) -> list[Value] | None:
    """The largest that is left, k times."""
    if node.k > MOST_PICKS:
        return None
    axis, lowest = node.x.ndim - 1, _limits(node.x).min
    x = tfl.maximum(node.x, lowest) if node.x.dtype.is_floating_point else node.x  # REDUCE_MAX never gives -inf
    positions = Constant.of(torch.arange(x.shape[axis], dtype=torch.int32))
    values, indices, left = [], [], None
    for _ in range(node.k):
        values.append(tfl.reduce_max(tfl.select(left, x, lowest) if left else x, axes=[axis]))
        hits = tfl.logical_and(tfl.equal(x, values[-1]), left) if left else tfl.equal(x, values[-1])
        indices.append(reshaped(tfl.arg_max(casted(hits, torch.float32), axis=axis), values[-1].shape))
        others = tfl.not_equal(positions, indices[-1])
        left = tfl.logical_and(left, others) if left else others
    return [tfl.concatenation(parts, axis=axis) if node.k > 1 else parts[0] for parts in (values, indices)]


def _collected(rows: Value, index: Value, count: int, reduction: Op, start: float) -> Value | None:
    """[count, width], each row reduced from `start` and the rows that `index` sends to it."""
    given, width = rows.shape
    if isinstance(index, Constant):
        targets, order = index.tensor().long().sort(stable=True)
        turns = torch.arange(given) - torch.searchsorted(targets, targets)
        sources = torch.full((count, int(turns.max()) + 1), given, dtype=torch.int32)
        sources[targets, turns] = order.int()
        padded = tfl.padv2(rows, start, before=[0, 0], after=[1, 0])
        if sources.shape[1] == 1:
            return tfl.gather(padded, Constant.of(sources[:, 0]), axis=0)
        return reduction(tfl.gather(padded, Constant.of(sources), axis=0), axes=[1])
    if count * given * width > LARGEST_GROWTH:
        return None
    hits = tfl.equal(Constant.of(torch.arange(count, dtype=torch.int32).view(-1, 1, 1)), reshaped(index, (1, given, 1)))
    return reduction(tfl.select(hits, reshaped(rows, (1, given, width)), start), axes=[1])


def flat_index(index: Value, shape: Sequence[int]) -> Value:
    """From coordinates along the last axis, a vector of positions in the leading axes of `shape`."""
    depth = index.shape[-1]
    rows = reshaped(index, (math.prod(index.shape[:-1]), depth))
    if depth == 1:
        return reshaped(rows, rows.shape[:1])
    strides = constant([math.prod(shape[axis + 1 : depth]) for axis in range(depth)], index.dtype)
    return tfl.sum(tfl.mul(rows, strides), axes=[1], keep_dims=False)


def _scatter_nd(node: Node) -> Value | None:
    index, depth = flat_index(node.index, node.shape), node.index.shape[-1]
    rows = reshaped(node.updates, (index.shape[0], math.prod(node.shape[depth:])))
    result = _collected(rows, index, math.prod(node.shape[:depth]), tfl.sum, 0)
    return result and reshaped(result, node.shape)


def _segments(reduction: Op, start: Callable[[torch.finfo | torch.iinfo], float]) -> Callable[[Node], Value | None]:
    def segments(node: Node) -> Value | None:
        rows = reshaped(node.x, (node.x.shape[0], math.prod(node.x.shape[1:])))
        result = _collected(rows, node.index, node.count, reduction, start(_limits(node.x)))
        return result and reshaped(result, node.out.shape)

    return segments


# GELU is not among them: it waits for quantization, which may make a table of it.
SUBSTITUTES: dict[Op, Callable[[Node], Value | list[Value] | None]] = {
    tfl.relu_n1_to_1: lambda node: tfl.minimum(tfl.maximum(node.x, -1.0), 1.0),
    tfl.sign: _sign,
    tfl.pow: _pow,
    tfl.atan2: _atan2,
    tfl.bitwise_and: _bitwise_and,
    tfl.bitwise_xor: _bitwise_xor,
    tfl.reduce_any: lambda node: tfl.logical_not(tfl.reduce_all(tfl.logical_not(node.x), **node.attrs)),
    tfl.reduce_prod: lambda node: by_halving(node, tfl.mul),
    tfl.topk: _topk,
    tfl.scatter_nd: _scatter_nd,
    tfl.segment_max: _segments(tfl.reduce_max, lambda limits: limits.min),
    tfl.segment_min: _segments(tfl.reduce_min, lambda limits: limits.max),
    tfl.segment_prod: _segments(tfl.reduce_prod, lambda limits: 1),
}
