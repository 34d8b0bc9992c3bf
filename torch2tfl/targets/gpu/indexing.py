"""Reading and writing by position, with the one form that the GPU has: GATHER by a vector of int32."""

import math

import torch

from torch2tfl.ir import Constant, Node, Value
from torch2tfl.ir.sizes import numel, same, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted, joined, part, reshaped, resized
from torch2tfl.transforms import RuleSet
from torch2tfl.transforms.expansions.movement import flat_gather, scatter_by_comparing

LARGEST_SCATTER = 2**22  # updates times positions

RULES = RuleSet()


@RULES.rule(tfl.gather)
def by_a_vector(node: Node) -> Value | None:
    index = node.index
    if isinstance(index, Constant) and index.numel() == 1 and static(node.x.shape[node.axis]):
        start = int(index.tensor().item())
        if 0 <= start < node.x.shape[node.axis]:
            return reshaped(part(node.x, node.axis, start, 1), node.out.shape)
    if index.ndim == 1 and index.dtype == torch.int32:
        return None
    return reshaped(node.again(index=reshaped(casted(index, torch.int32), [numel(index.shape)])), node.out.shape)


@RULES.rule(tfl.gather_nd)
def by_flat_position(node: Node) -> Value | None:
    return flat_gather(node) if static(*node.x.shape[1 : node.index.shape[-1]]) else None


@RULES.rule(tfl.batch_gather)
def across_the_batch(node: Node) -> Value | None:
    *batch, length = node.x.shape[: node.batch_dims + 1]
    if not static(*batch, length):
        return None
    starts = Constant.of((torch.arange(math.prod(batch), dtype=torch.int32) * length).view(*batch, 1))
    rows = reshaped(node.x, (math.prod(batch) * length, *node.x.shape[node.batch_dims + 1 :]))
    return tfl.gather(rows, tfl.add(casted(node.index, torch.int32), starts), axis=0)


@RULES.rule(tfl.scatter_nd)
def by_comparing(node: Node) -> Value | None:
    return scatter_by_comparing(node, LARGEST_SCATTER) if static(*node.index.shape, *node.shape) else None


@RULES.rule(tfl.reverse)
def reversed_positions(node: Node) -> Value | None:
    """REVERSE_V2 is wrong along the channels, and the classic delegate lacks it."""
    if not static(length := node.x.shape[node.axis]):
        return None
    return tfl.gather(node.x, Constant.of(torch.arange(length - 1, -1, -1, dtype=torch.int32)), axis=node.axis)


@RULES.rule(tfl.dynamic_update_slice)
def update_by_joining(node: Node) -> Value | None:
    """At a constant position. The steps of an unrolled loop add up to one concatenation."""
    if not isinstance(node.begin, Constant) or not static(*node.x.shape, *node.update.shape):
        return None
    return _updated(node.x, node.update, node.begin.tensor().tolist())


def _updated(x: Value, update: Value, begin: list[int]) -> Value:
    axis = next((axis for axis in range(x.ndim) if x.shape[axis] != update.shape[axis]), None)
    if axis is None:
        return update
    length = update.shape[axis]
    start = min(max(begin[axis], 0), x.shape[axis] - length)
    if resized(x.shape, axis, length) != list(update.shape):
        update = _updated(part(x, axis, start, length), update, begin)
    return joined([*_span(x, axis, 0, start), update, *_span(x, axis, start + length, x.shape[axis])], axis)


def _span(x: Value, axis: int, start: int, stop: int) -> list[Value]:
    inner, found = x.made_by(tfl.concatenation), []
    for one in inner.parts if inner and same(inner.axis, axis) else [x]:
        first, last = max(start, 0), min(stop, one.shape[axis])
        found += [part(one, axis, first, last - first)] if first < last else []
        start, stop = start - one.shape[axis], stop - one.shape[axis]
    return found
