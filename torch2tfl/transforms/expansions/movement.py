"""Gathering, scattering, padding and joining, from plainer forms of each."""

import math
from collections.abc import Sequence

import torch

from torch2tfl.ir import Constant, Node, Op, Value, constant
from torch2tfl.ir.sizes import numel
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted, expanded, joined, reshaped, resized
from torch2tfl.transforms.expansions.reductions import dtype_info

LARGEST_SCATTER = 2**18  # updates times positions
_SEGMENTS = {tfl.segment_max: tfl.reduce_max, tfl.segment_min: tfl.reduce_min, tfl.segment_prod: tfl.reduce_prod}


def flat_gather(node: Node) -> Value:
    """GATHER_ND as a GATHER of rows."""
    depth = node.index.shape[-1]
    rows = reshaped(node.x, (numel(node.x.shape[:depth]), numel(node.x.shape[depth:])))
    return reshaped(tfl.gather(rows, _flat_index(node.index, node.x.shape), axis=0), node.out.shape)


def scatter_by_comparing(node: Node, most: int = LARGEST_SCATTER) -> Value | None:
    """Each position adds up the updates that name it."""
    index, depth = _flat_index(node.index, node.shape), node.index.shape[-1]
    rows = reshaped(node.updates, (index.shape[0], math.prod(node.shape[depth:])))
    result = _collected(rows, index, math.prod(node.shape[:depth]), tfl.sum, 0, most)
    return result and reshaped(result, node.shape)


def segments_by_comparing(node: Node) -> Value | None:
    start = {tfl.segment_max: dtype_info(node.x).min, tfl.segment_min: dtype_info(node.x).max}.get(node.op, 1)
    rows = reshaped(node.x, (node.x.shape[0], math.prod(node.x.shape[1:])))
    result = _collected(rows, node.index, node.count, _SEGMENTS[node.op], start, LARGEST_SCATTER)
    return result and reshaped(result, node.out.shape)


def pad_by_joining(node: Node) -> Value:
    x, value = node.x, node.value if node.op is tfl.padv2 else constant(0, node.x.dtype)
    for axis, amounts in enumerate(zip(node.before, node.after, strict=True)):
        first, last = ([expanded(value, resized(x.shape, axis, amount))] if amount else [] for amount in amounts)
        x = joined([*first, x, *last], axis)
    return x


def joined_in_groups(parts: Sequence[Value], axis: int, widest: int) -> Value:
    """A tree of concatenations, each of at most so many parts."""
    while len(parts) > widest:
        parts = [joined(parts[at : at + widest], axis) for at in range(0, len(parts), widest)]
    return joined(parts, axis)


def _flat_index(index: Value, shape: Sequence[int]) -> Value:
    """From coordinates along the last axis, a vector of int32 positions in the leading axes of `shape`."""
    depth = index.shape[-1]
    rows = reshaped(casted(index, torch.int32), (numel(index.shape[:-1]), depth))
    if depth == 1:
        return reshaped(rows, rows.shape[:1])
    strides = constant([math.prod(shape[axis + 1 : depth]) for axis in range(depth)], torch.int32)
    return tfl.sum(tfl.mul(rows, strides), axes=[1], keep_dims=False)


def _collected(rows: Value, index: Value, count: int, reduction: Op, start: float, most: int) -> Value | None:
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
    if count * given * width > most:
        return None
    hits = tfl.equal(Constant.of(torch.arange(count, dtype=torch.int32).view(-1, 1, 1)), reshaped(index, (1, given, 1)))
    return reduction(tfl.select(hits, reshaped(rows, (1, given, width)), start), axes=[1])
