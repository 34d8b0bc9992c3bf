"""Fitting a float graph to TFLite Micro's kernels."""

import math

import torch

from torch2tfl.fileformat.schema import operator_name
from torch2tfl.ir import Node, Op, Replacement, Rewrite, Value
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted, reshaped, transposed
from torch2tfl.targets.kernel_table import Kernel, takes
from torch2tfl.targets.micro.integers import in_other_terms
from torch2tfl.targets.micro.kernels import HIGHEST_RANK, KERNELS, MOST_PARTS
from torch2tfl.transforms import RuleSet, ranks
from torch2tfl.transforms.expansions import functions, integers, movement, reductions

RULES = RuleSet()


def kernel_for(op: Op) -> Kernel | None:
    return None if op.code is None else KERNELS.get(operator_name(op.code))


@RULES.rule()
def fitted(node: Node) -> Replacement:
    op, kernel = node.op, kernel_for(node.op)
    if not node.is_static:  # it will be refused
        return None
    if not node.inputs or op.graphs or any(x and (x.dtype == torch.int64 or 0 in x.shape) for x in node.inputs):
        return None
    if op in _ABSENT:
        return _ABSENT[op](node)
    if op in _LIMITED and (result := _LIMITED[op](node)):
        return result
    if kernel and not takes(kernel.dtypes, dtype_name(node.data[0].dtype)) and (result := in_other_terms(node)):
        return result
    return _within_rank(node, kernel)


def _within_rank(node: Node, kernel: Kernel | None) -> Value | None:
    limit = kernel.rank if kernel else HIGHEST_RANK
    if max(x.ndim for x in (*node.inputs, *node.outputs) if x) <= limit:
        return None
    if node.op is tfl.gather:
        rows = ranks.around(node.x, node.axis)
        return reshaped(tfl.gather(rows, reshaped(node.index, [math.prod(node.index.shape)]), axis=1), node.out.shape)
    if node.op in (tfl.arg_max, tfl.arg_min):
        return reshaped(node.again(ranks.around(node.x, node.axis), axis=1), node.out.shape)
    return ranks.within_rank(node, limit)


def _cast(node: Node) -> Value | None:
    if node.dtype != torch.bool:
        return None
    return tfl.not_equal(casted(node.x, torch.int32) if node.x.dtype.itemsize < 4 else node.x, 0)


def _mean(node: Node) -> Value | None:
    if len(node.axes) <= 4:
        return None
    return reshaped(tfl.mean(tfl.mean(node.x, axes=node.axes[:4]), axes=node.axes[4:]), node.out.shape)


def _batch_matmul(node: Node) -> Value | None:
    """In any other form, the kernel keeps a transposed copy for good. A TRANSPOSE's result is reused."""

    def swapped(x: Value, wanted: bool) -> Value:
        if not wanted:
            return x
        perm = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
        inner = x.made_by(tfl.transpose)
        return transposed(inner.x, [inner.perm[axis] for axis in perm]) if inner else transposed(x, perm)

    if node.adj_y and not node.adj_x:
        return None
    return tfl.batch_matmul(swapped(node.x, node.adj_x), swapped(node.y, not node.adj_y), adj_y=True)


def _concatenation(node: Node) -> Value | None:
    return movement.joined_in_groups(node.parts, node.axis, MOST_PARTS) if len(node.parts) > MOST_PARTS else None


def _gather_nd(node: Node) -> Value | None:
    fits = node.index.shape[-1] <= 5 and max(node.x.ndim, node.index.ndim, node.out.ndim) <= HIGHEST_RANK
    return None if fits else movement.flat_gather(node)


_LIMITED: dict[Op, Rewrite] = {
    tfl.cast: _cast,
    tfl.concatenation: _concatenation,
    tfl.mean: _mean,
    tfl.gather_nd: _gather_nd,
    tfl.batch_matmul: _batch_matmul,
}
# GELU is not among them: it waits for quantization, which may make a table of it.
_ABSENT: dict[Op, Rewrite] = {
    tfl.relu_n1_to_1: lambda node: tfl.minimum(tfl.maximum(node.x, -1.0), 1.0),
    tfl.sign: functions.sign,
    tfl.pow: functions.power,
    tfl.atan2: functions.atan2,
    tfl.bitwise_and: integers.and_by_bits,
    tfl.bitwise_xor: integers.xor_by_and,
    tfl.reduce_any: lambda node: tfl.logical_not(tfl.reduce_all(tfl.logical_not(node.x), **node.attrs)),
    tfl.reduce_prod: lambda node: reductions.by_halving(node, tfl.mul),
    tfl.topk: reductions.topk_by_picking,
    tfl.scatter_nd: movement.scatter_by_comparing,
    **dict.fromkeys((tfl.segment_max, tfl.segment_min, tfl.segment_prod), movement.segments_by_comparing),
}
