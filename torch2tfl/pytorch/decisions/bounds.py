"""The least and the greatest element that a node's integer result can have, where its operators show that."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch2tfl.pytorch.dispatch import named_arguments

aten = torch.ops.aten
UNKNOWN = -math.inf, math.inf

_KEEPING = {aten.item, aten.select, aten.slice, aten.squeeze, aten.view, aten.reshape, aten.flatten, aten.detach}
_KEEPING |= {aten.unbind, aten.amax, aten.amin, aten.max, aten.min, aten.topk, aten.sort}
_POSITIONS = (aten.argmax, aten.argmin, aten.argsort, aten.multinomial, aten.nonzero)
_RANKING = (aten.max, aten.min, aten.topk, aten.sort)


def bounds_of(node: Any, is_written: Callable[[fx.Node], bool]) -> tuple[float, float]:
    if getattr(node.meta.get("val"), "dtype", None) == torch.bool:
        return 0, 1
    if is_written(node):
        return UNKNOWN
    if node.target is operator.getitem:
        source = node.args[0]
        return _position(source) if _kind(source) in _RANKING and node.args[1] == 1 else bounds_of(source, is_written)
    kind = _kind(node)
    if kind in _POSITIONS:
        return _position(node)
    if kind in _KEEPING and len(node.all_input_nodes) == 1 and node.target is not aten.view.dtype:
        return bounds_of(node.args[0], is_written)
    if kind is aten.to and node.meta["val"].dtype in (torch.int32, torch.int64):
        return (0, 1) if bounds_of(node.args[0], is_written) == (0, 1) else UNKNOWN
    if kind is aten.count_nonzero or (kind is aten.sum and bounds_of(node.args[0], is_written) == (0, 1)):
        sizes = node.args[0].meta["val"].shape
        is_static = all(type(size) is int for size in sizes)
        return 0, math.prod(sizes) // max(node.meta["val"].numel(), 1) if is_static else math.inf
    if node.target is aten.clamp.default:
        low, high = map(named_arguments(node.target, node.args, node.kwargs).get, ("min", "max"))
        return (low, high) if type(low) is int and type(high) is int and low <= high else UNKNOWN
    return UNKNOWN


def _position(node: fx.Node) -> tuple[float, float]:
    given = named_arguments(node.target, node.args, node.kwargs)
    shape, axis = given["self"].meta["val"].shape, given.get("dim")
    if not all(type(size) is int for size in shape):
        return 0, math.inf
    is_flat = axis is None and node.target in (aten.argmax.default, aten.argmin.default)
    sizes = [math.prod(shape)] if is_flat else shape if axis is None or not shape else [shape[axis]]
    return 0, max(sizes, default=1) - 1


def _kind(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)
