"""Rewrites that hold only within a proved range of values."""

import torch

from torch2tfl.ops import tfl
from torch2tfl.ops.bounds import bounds, limits, within
from torch2tfl.ops.declare import OPS, Layout, constant
from torch2tfl.ops.graph import Constant, Node, Value
from torch2tfl.ops.shaping import casted, computed_in, expanded
from torch2tfl.passes.rewriting import plain, rewrite, uniform

_INT32 = limits(torch.int32)
_ON_INTEGERS = [
    op
    for op in OPS.values()
    if "int32" in op.dtypes and op.layout is not Layout.FIXED and op not in (tfl.cast, tfl.broadcast_to)
]


@rewrite(tfl.less, tfl.less_equal, tfl.greater, tfl.greater_equal)
def decided_comparison(node: Node) -> Value | None:
    """This drops the wrap-around of indices that are never negative, and masks that let everything pass."""
    if node.x.dtype.is_floating_point:
        return None
    answers = {node.op.kernel(x, y) for x in bounds(node.x) for y in bounds(node.y)}
    return expanded(constant(answers.pop(), torch.bool), node.out.shape) if len(answers) == 1 else None


@rewrite(tfl.maximum, tfl.minimum)
def idle_clamp(node: Node) -> Value | None:
    if node.x.dtype.is_floating_point:
        return None
    x, y = bounds(node.x), bounds(node.y)
    return expanded(node.x, node.out.shape) if (x[0] >= y[1] if node.op is tfl.maximum else x[1] <= y[0]) else None


@rewrite(tfl.div)
def reciprocal_root(node: Node) -> Value | None:
    """1 / sqrt(x) is RSQRT where x is positive, as a variance plus an epsilon is."""
    root = node.y.made_only_for_this_by(tfl.sqrt)
    if root and plain(node) and uniform(node.x) == 1 and bounds(root.x)[0] > 0:
        return expanded(tfl.rsqrt(root.x), node.out.shape)
    return None


@rewrite(*_ON_INTEGERS, tfl.reshape, tfl.transpose, tfl.gather, tfl.topk, tfl.arg_max, tfl.arg_min)
def in_int32(node: Node) -> list[Value] | None:
    """Keep index arithmetic in int32 while it fits: several int64 kernels are missing, and are slow to work round."""
    operands = [node.inputs[position] for position in node.op.data(node.inputs)]
    if not operands or operands[0].dtype != torch.int64 or all(isinstance(x, Constant) for x in operands):
        return None
    if not all(within(bounds(x), _INT32) for x in (*operands, *node.outputs)):
        return None
    if node.op is tfl.floor_mod and bounds(node.x)[0] == _INT32[0] and bounds(node.y)[0] < 0:
        return None  # the least int32 modulo -1 traps in the processor
    return computed_in(node, torch.int32)


@rewrite(tfl.gather, tfl.gather_nd)
def int32_index(node: Node) -> Value | None:
    widened = node.index.made_by(tfl.cast)
    if widened and widened.x.dtype == torch.int32:
        return node.again(index=widened.x)
    if isinstance(node.index, Constant) and node.index.dtype == torch.int64 and within(bounds(node.index), _INT32):
        return node.again(index=casted(node.index, torch.int32))
    return None
