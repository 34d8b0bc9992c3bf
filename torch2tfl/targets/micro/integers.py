"""int32 and bool in the operators that TFLite Micro has only for floats, exactly."""

from collections.abc import Callable
from typing import Any

import torch

from torch2tfl.ops import tfl
from torch2tfl.ops.declare import Op
from torch2tfl.ops.graph import Constant, Node, Value
from torch2tfl.ops.shaping import casted, computed_in, part
from torch2tfl.targets.dtypes import position_by_comparing
from torch2tfl.targets.micro.substitutes import by_halving

EXACT = 2**24  # float32 holds every whole number up to here
HALF = 2**16


def in_other_terms(node: Node) -> Any:
    """For a node whose kernel lacks the dtype of its data."""
    data = [node.inputs[position] for position in node.op.data(node.inputs)]
    if node.op is tfl.select and data[0].dtype == torch.bool:
        return tfl.logical_or(
            tfl.logical_and(node.condition, node.x), tfl.logical_and(tfl.logical_not(node.condition), node.y)
        )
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


def _floor_div(node: Node) -> Value:
    quotient = tfl.div(node.x, node.y)
    rest = tfl.sub(node.x, tfl.mul(quotient, node.y))
    rounded_up = tfl.less(tfl.mul(tfl.minimum(tfl.maximum(node.y, -1), 1), rest), 0)
    return tfl.sub(quotient, casted(rounded_up, torch.int32))


def _cumsum(node: Node) -> Value:
    """Each step doubles the stretch that a total covers."""
    x, length = node.x, node.x.shape[node.axis]
    for reach in (2**step for step in range((length - 1).bit_length())):
        before = [reach * (axis == node.axis) for axis in range(x.ndim)]
        x = tfl.add(x, tfl.pad(part(x, node.axis, 0, length - reach), before=before, after=[0] * x.ndim))
    return x


_PICKS = (tfl.reduce_max, tfl.reduce_min, tfl.arg_max, tfl.arg_min)
_FORMS: dict[Op, Callable[[Node], Value]] = {
    tfl.neg: lambda node: tfl.sub(0, node.x),
    tfl.abs: lambda node: tfl.maximum(node.x, tfl.neg(node.x)),
    tfl.select: _select,
    tfl.floor_div: _floor_div,
    tfl.floor_mod: lambda node: tfl.sub(node.x, tfl.mul(tfl.floor_div(node.x, node.y), node.y)),
    tfl.sum: lambda node: by_halving(node, tfl.add),
    tfl.reduce_max: lambda node: by_halving(node, tfl.maximum),
    tfl.reduce_min: lambda node: by_halving(node, tfl.minimum),
    tfl.cumsum: _cumsum,
    tfl.arg_max: lambda node: position_by_comparing(node, torch.float32),
    tfl.arg_min: lambda node: position_by_comparing(node, torch.float32),
}
