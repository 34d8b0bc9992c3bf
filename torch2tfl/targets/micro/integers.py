"""int32 and bool in the operators that TFLite Micro has only for floats, exactly."""

import torch

from torch2tfl.ir import Constant, Node, Op, Replacement, Rewrite, Value
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted, computed_in
from torch2tfl.transforms.expansions import functions, integers, reductions

EXACT = 2**24  # float32 holds every whole number up to here
HALF = 2**16


def in_other_terms(node: Node) -> Replacement:
    """For a node whose kernel lacks the dtype of its data."""
    data = node.data
    if node.op is tfl.select and data[0].dtype == torch.bool:
        otherwise = tfl.logical_not(node.condition)
        return tfl.logical_or(tfl.logical_and(node.condition, node.x), tfl.logical_and(otherwise, node.y))
    if node.op in (tfl.sum, tfl.cumsum) and _counts(node.x):
        return computed_in(node, torch.float32)
    if (node.op.moves or node.op in _PICKS) and all(map(_is_exact_in_float, data)):
        return computed_in(node, torch.float32)
    if data[0].dtype != torch.int32:
        return None
    return _half_by_half(node) if node.op.moves else _FORMS[node.op](node) if node.op in _FORMS else None


def _source(x: Value) -> Value:
    while node := x.made_by(tfl.reshape, tfl.slice, tfl.strided_slice, tfl.broadcast_to):
        x = node.x
    return x


def _counts(x: Value) -> bool:
    cast = _source(x).made_by(tfl.cast)
    return bool(cast and cast.x.dtype == torch.bool and torch.Size(x.shape).numel() <= EXACT)


def _is_exact_in_float(x: Value) -> bool:
    if x.dtype.itemsize < 4:
        return True
    if isinstance(x, Constant):
        return bool((x.tensor().double().abs() <= EXACT).all())
    return x.dtype == torch.int32 and bool(_source(x).made_by(tfl.cast, tfl.arg_max, tfl.arg_min))


def _half_by_half(node: Node) -> Value:
    high = tfl.div(node.x, HALF)
    halves = high, tfl.sub(node.x, tfl.mul(high, HALF))
    high, low = (casted(node.again(x=casted(half, torch.float32)), torch.int32) for half in halves)
    return tfl.add(tfl.mul(high, HALF), low)


def _select(node: Node) -> Value:
    chosen = casted(node.condition, torch.int32)
    return tfl.add(tfl.mul(node.x, chosen), tfl.mul(node.y, tfl.sub(1, chosen)))


_PICKS = (tfl.reduce_max, tfl.reduce_min, tfl.arg_max, tfl.arg_min)
_FORMS: dict[Op, Rewrite] = {
    tfl.neg: lambda node: tfl.sub(0, node.x),
    tfl.abs: functions.absolute,
    tfl.select: _select,
    tfl.floor_div: integers.floor_div_by_truncating,
    tfl.floor_mod: integers.floor_mod,
    tfl.sum: lambda node: reductions.by_halving(node, tfl.add),
    tfl.reduce_max: lambda node: reductions.by_halving(node, tfl.maximum),
    tfl.reduce_min: lambda node: reductions.by_halving(node, tfl.minimum),
    tfl.cumsum: reductions.cumsum_by_doubling,
    **dict.fromkeys((tfl.arg_max, tfl.arg_min), lambda node: reductions.position_by_comparing(node, torch.float32)),
}
