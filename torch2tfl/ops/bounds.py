"""The least and the greatest element that a value can hold, as far as that is provable. NaN is not considered."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch2tfl.ir import ACTIVATIONS, LARGEST_GROWTH, Constant, Node, Op, Value
from torch2tfl.ir.lazy import torch
from torch2tfl.ir.sizes import Size, static
from torch2tfl.ops import tfl

Bounds = tuple[float, float]
ANYTHING = (-math.inf, math.inf)
INT32_RANGE = (-(2**31), 2**31 - 1)
LONGEST_AXIS = 2**31 - 1
FARTHEST = 40  # nodes to look back over at once


def limits(dtype: torch.dtype) -> Bounds:
    if dtype.is_floating_point:
        return ANYTHING
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def bounds(value: Value, depth: int = 0) -> Bounds:
    if value.bounds is None:
        found = _found(value, depth) if depth < FARTHEST else ANYTHING
        value.bounds = found if within(found, limits(value.dtype)) else limits(value.dtype)  # it may wrap round
    return value.bounds


def _found(value: Value, depth: int) -> Bounds:
    if isinstance(value, Constant):
        usable = value.numel() and (value.numel() <= LARGEST_GROWTH or not value.dtype.is_floating_point)
        return (value.tensor().min().item(), value.tensor().max().item()) if usable else ANYTHING
    if (node := value.node) is None:
        return ANYTHING
    if (activation := node.attrs.get("activation", "NONE")) != "NONE":
        return ACTIVATIONS[activation]
    if node.op is tfl.topk:
        return _positions(node.x.shape[-1]) if value is node.outputs[1] else bounds(node.x, depth + 1)
    if node.op in _WHATEVER_THE_INPUT:
        return _WHATEVER_THE_INPUT[node.op](node)
    if not (node.op.moves or node.op in _RULES):
        return ANYTHING
    operands = [bounds(x, depth + 1) for x in node.data]
    found = _hull(*operands) if node.op.moves else _RULES[node.op](node, *operands)
    if value.dtype.is_floating_point and not node.op.moves:  # float32 rounds; keep only signs and clear margins
        return (found[0] / 2 if found[0] > 1e-30 else 0 if found[0] >= 0 else -math.inf), math.inf
    return found


def _longest(size: Size) -> int:
    return size if static(size) else LONGEST_AXIS


def _positions(size: Size) -> Bounds:
    return 0, max(_longest(size) - 1, 0)


def _hull(*operands: Bounds) -> Bounds:
    return min(low for low, _ in operands), max(high for _, high in operands)


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _total(node: Node, x: Bounds) -> Bounds:
    axes = node.attrs.get("axes") or [node.axis]
    return _product(x, (0, math.prod(_longest(node.x.shape[axis]) for axis in axes)))


def _quotient(node: Node, x: Bounds, y: Bounds) -> Bounds:
    if node.out.dtype.is_floating_point:
        return (0, math.inf) if x[0] >= 0 and y[0] > 0 else ANYTHING
    largest = max(map(abs, x))
    return (0, x[1] // max(y[0], 1)) if x[0] >= 0 and y[0] >= 0 else (-largest, largest)


def _cast(node: Node, x: Bounds) -> Bounds:
    return ANYTHING if node.dtype == torch.bool or node.x.dtype.is_floating_point else x


_WHATEVER_THE_INPUT: dict[Op, Callable[[Node], Bounds]] = {
    tfl.range: lambda node: _positions(node.length),
    tfl.shape: lambda node: (0, LONGEST_AXIS),
    tfl.where: lambda node: _positions(max(map(_longest, node.mask.shape), default=1)),
    **dict.fromkeys((tfl.arg_max, tfl.arg_min), lambda node: _positions(node.x.shape[node.axis])),
    **dict.fromkeys((tfl.relu, tfl.relu6, tfl.square, tfl.exp, tfl.logistic, tfl.softmax), lambda node: (0, math.inf)),
}
_RULES: dict[Op, Callable[..., Bounds]] = {
    tfl.add: lambda node, x, y: (x[0] + y[0], x[1] + y[1]),
    tfl.sub: lambda node, x, y: (x[0] - y[1], x[1] - y[0]),
    tfl.mul: lambda node, x, y: (0, _product(x, y)[1]) if node.x is node.y else _product(x, y),
    tfl.neg: lambda node, x: (-x[1], -x[0]),
    tfl.abs: lambda node, x: (0, max(map(abs, x))),
    tfl.maximum: lambda node, x, y: (max(x[0], y[0]), max(x[1], y[1])),
    tfl.minimum: lambda node, x, y: (min(x[0], y[0]), min(x[1], y[1])),
    tfl.floor_mod: lambda node, x, y: _hull(y, (0, 0)),
    tfl.cast: _cast,
    tfl.pad: lambda node, x: _hull(x, (0, 0)),
    **dict.fromkeys((tfl.div, tfl.floor_div), _quotient),
    **dict.fromkeys((tfl.sum, tfl.cumsum), _total),
    **dict.fromkeys((tfl.select, tfl.padv2, tfl.mean, tfl.max_pool_2d), lambda node, *operands: _hull(*operands)),
}
