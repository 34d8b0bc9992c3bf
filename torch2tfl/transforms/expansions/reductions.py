"""Reductions, scans and searches along an axis, from elementwise operators and simpler reductions."""

import torch

from torch2tfl.ir import Constant, Node, Op, Value, constant
from torch2tfl.ir.sizes import static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted, part, reshaped, resized, swapped

MOST_PICKS = 64  # of topk, each of which takes nine operators


def by_halving(node: Node, combine: Op) -> Value:
    """A reduction, from an operator that combines two halves of an axis."""
    x = node.x
    for axis in node.axes:
        while (length := x.shape[axis]) > 1:
            half = length // 2
            pairs = combine(part(x, axis, 0, half), part(x, axis, half, half))
            x = tfl.concatenation([pairs, part(x, axis, length - 1, 1)], axis=axis) if length % 2 else pairs
    return reshaped(x, node.out.shape)


def cumsum_by_doubling(node: Node) -> Value:
    """Each step doubles the stretch that a total covers."""
    x, length = node.x, node.x.shape[node.axis]
    for reach in (2**step for step in range((length - 1).bit_length())):
        before = [reach * (axis == node.axis) for axis in range(x.ndim)]
        x = tfl.add(x, tfl.pad(part(x, node.axis, 0, length - reach), before=before, after=[0] * x.ndim))
    return x


def position_by_comparing(node: Node, dtype: torch.dtype = torch.int32) -> Value:
    """ARG_MAX or ARG_MIN, from an ARG_MAX of `dtype` over where the extreme is."""
    extreme = tfl.reduce_max if node.op is tfl.arg_max else tfl.reduce_min
    return tfl.arg_max(casted(tfl.equal(node.x, extreme(node.x, axes=[node.axis])), dtype), axis=node.axis)


def least_position(node: Node) -> Value | None:
    """ARG_MAX or ARG_MIN without either, as the least position that holds the extreme."""
    x, axes, length = node.x, [node.axis], node.x.shape[node.axis]
    if not static(length):
        return None
    extreme, misses = (tfl.reduce_max, tfl.less) if node.op is tfl.arg_max else (tfl.reduce_min, tfl.greater)
    positions = Constant.of(torch.arange(length, dtype=torch.int32).view(resized([1] * x.ndim, node.axis, length)))
    penalty = tfl.select(misses(x, extreme(x, axes=axes)), constant(1 << length.bit_length(), torch.int32), 0)
    return tfl.reduce_min(tfl.add(penalty, positions), axes=axes, keep_dims=False)


def product_by_summing(node: Node) -> Value:
    x, y = swapped(node.x) if node.adj_x else node.x, swapped(node.y) if node.adj_y else node.y
    terms = tfl.mul(reshaped(x, (*x.shape, 1)), reshaped(y, (*y.shape[:-2], 1, *y.shape[-2:])))
    return tfl.sum(terms, axes=[terms.ndim - 2], keep_dims=False)


def topk_by_picking(node: Node) -> list[Value] | None:
    """The largest that is left, k times."""
    if node.k > MOST_PICKS:
        return None
    axis, lowest = node.x.ndim - 1, dtype_info(node.x).min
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


def dtype_info(x: Value) -> torch.finfo | torch.iinfo:
    return torch.finfo(x.dtype) if x.dtype.is_floating_point else torch.iinfo(x.dtype)
