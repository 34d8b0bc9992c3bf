"""Fitting a graph to TFLite Micro's kernels."""

import copy
import functools
import math
from dataclasses import replace
from typing import Any

import tflite
import torch

from torch2tfl.ops import tfl
from torch2tfl.ops.builder import rebuild
from torch2tfl.ops.declare import Op, Scale
from torch2tfl.ops.dtypes import name_of
from torch2tfl.ops.graph import Graph, Node, Value
from torch2tfl.ops.shaping import casted, reshaped, transposed
from torch2tfl.ops.sizes import static
from torch2tfl.targets import ranks
from torch2tfl.targets.micro.finishing import TABULATED, finish
from torch2tfl.targets.micro.integers import in_other_terms
from torch2tfl.targets.micro.kernels import HIGHEST_RANK, KERNELS, MOST_PARTS, Kernel
from torch2tfl.targets.micro.limits import MICRO
from torch2tfl.targets.micro.narrowing import narrow
from torch2tfl.targets.micro.scheduling import schedule
from torch2tfl.targets.micro.substitutes import SUBSTITUTES, flat_index
from torch2tfl.targets.target import Target
from torch2tfl.targets.wrapping import doubts

_BY_CODE = {getattr(tflite.BuiltinOperator, name): kernel for name, kernel in KERNELS.items()}


def adapt(graph: Graph) -> Graph:
    graph = rebuild(narrow(graph), _fitted)
    for node in graph.walk():
        node.op = _as_micro_has_it(node.op)
    return graph


def _fitted(node: Node) -> Any:
    op, kernel = node.op, _BY_CODE.get(node.op.code)
    if not all(static(*x.shape) for x in (*node.inputs, *node.outputs) if x):  # it will be refused
        return None
    if not node.inputs or op.graphs or any(x and (x.dtype == torch.int64 or 0 in x.shape) for x in node.inputs):
        return None
    if op in SUBSTITUTES:
        return SUBSTITUTES[op](node)
    if op in _REWRITES and (result := _REWRITES[op](node)):
        return result
    dtype = name_of(node.inputs[op.data(node.inputs)[0]].dtype)
    if kernel and kernel.dtypes and dtype not in kernel.dtypes and (result := in_other_terms(node)):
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
    return ranks.fitted(node, limit)


def _cast(node: Node) -> Value | None:
    if node.dtype != torch.bool:
        return None
    return tfl.not_equal(casted(node.x, torch.int32) if node.x.dtype.itemsize < 4 else node.x, 0)


def _concatenation(node: Node) -> Value | None:
    if len(node.parts) <= MOST_PARTS:
        return None
    groups = [node.parts[at : at + MOST_PARTS] for at in range(0, len(node.parts), MOST_PARTS)]
    return node.again(*(node.again(*group) if len(group) > 1 else group[0] for group in groups))


def _mean(node: Node) -> Value | None:
    if len(node.axes) <= 4:
        return None
    return reshaped(tfl.mean(tfl.mean(node.x, axes=node.axes[:4]), axes=node.axes[4:]), node.out.shape)


def _gather_nd(node: Node) -> Value | None:
    depth = node.index.shape[-1]
    if depth <= 5 and max(node.x.ndim, node.index.ndim, node.out.ndim) <= HIGHEST_RANK:
        return None
    rows = reshaped(node.x, (math.prod(node.x.shape[:depth]), math.prod(node.x.shape[depth:])))
    return reshaped(tfl.gather(rows, flat_index(node.index, node.x.shape), axis=0), node.out.shape)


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


@functools.cache
def _as_micro_has_it(op: Op) -> Op:
    """A declaration with the role of Micro's integer kernels, for the quantizer to go by."""
    role, kernel = op.integer, _BY_CODE.get(op.code)
    if role and op is tfl.relu6:  # it does not rescale
        role = replace(role, scale=Scale.PICKED)
    elif role and (op.name in TABULATED or (kernel and kernel.dtypes and "int16" not in kernel.dtypes)):
        role = replace(role, int16=None)
    if role == op.integer:
        return op
    op = copy.copy(op)
    op.integer = role
    return op


_REWRITES = {
    tfl.cast: _cast,
    tfl.concatenation: _concatenation,
    tfl.mean: _mean,
    tfl.gather_nd: _gather_nd,
    tfl.batch_matmul: _batch_matmul,
}

TARGET = Target((MICRO,), adapt, finish, schedule, doubts, xnnpack=False, in_place=False, mixes=False)
