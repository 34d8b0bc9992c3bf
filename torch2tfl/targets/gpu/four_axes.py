"""Every operator on exactly four axes.

The GPU holds a tensor as batch, height, width and channels, and has no more. Of fewer axes it takes the first for the
batch in some operators and not in others, and then computes wrong numbers. Reshapes in a row become one.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch2tfl.ir import Constant, Layout, Node, Value, constant
from torch2tfl.ir.sizes import is_one, numel, same
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import joined, reshaped, transposed, with_rank
from torch2tfl.transforms import RuleSet, ranks
from torch2tfl.transforms.ranks import merged_reshapes

RANK = 4
Groups = Sequence[Sequence[int]]  # for each new axis, the old ones that it stands for

RULES = RuleSet()


RULES.rule(tfl.reshape)(merged_reshapes)


@RULES.rule(tfl.transpose)
def transpose_on_four(node: Node) -> Value | None:
    x, perm = node.x, list(node.perm)
    if (spare := RANK - x.ndim) > 0:
        return reshaped(transposed(with_rank(x, RANK), [*range(spare), *(a + spare for a in perm)]), node.out.shape)
    if not spare:
        return None
    units = (axis for axis in range(x.ndim) if is_one(x.shape[axis]))
    followers = (axis for axis in range(1, x.ndim) if perm.index(axis) == perm.index(axis - 1) + 1)
    if (axis := next(units, next(followers, None))) is None:
        return ranks.within_rank(node, RANK)
    fewer = _grouped(x, _merging(x.ndim, max(axis, 1)))
    return reshaped(transposed(fewer, [a - (a > axis) for a in perm if a != axis]), node.out.shape)


@RULES.rule(tfl.dynamic_update_slice)
def update_on_four(node: Node) -> Value | None:
    if node.x.ndim >= RANK:
        return None
    begin = joined([constant([0] * (RANK - node.x.ndim), torch.int32), node.begin], 0)
    return reshaped(node.again(with_rank(node.x, RANK), with_rank(node.update, RANK), begin), node.out.shape)


@RULES.rule()
def on_four(node: Node) -> Any:
    operands = _operands(node)
    rank = max((x.ndim for x in operands), default=RANK)
    if "keep_dims" in node.attrs and not node.keep_dims:
        return reshaped(node.again(keep_dims=True), node.out.shape)
    if rank == RANK:
        if all(x.ndim == (0 if _is_number(node, x) else RANK) for x in operands):
            return None
        return _regrouped(node, [[axis] for axis in range(RANK)])
    if rank < RANK:
        return _regrouped(node, [[]] * (RANK - rank) + [[axis] for axis in range(rank)])
    for axis in range(1, rank):
        if _alike(node, rank, axis - 1, axis):
            return _regrouped(node, _merging(rank, axis))
    return ranks.within_rank(node, RANK)


def _operands(node: Node) -> list[Value]:
    """The inputs that have the axes which the operator works on."""
    if node.op is tfl.gather:
        table = isinstance(node.x, Constant) and node.x.ndim <= RANK  # quantization knows it by its shape
        return [] if table else [node.x]
    if node.op is tfl.topk or node.op.layout is Layout.LAST_AXIS:
        return [node.x]
    if node.op is tfl.batch_matmul or node.op.layout is Layout.ELEMENTWISE:
        return node.inputs
    return [] if node.op.layout is Layout.FIXED else node.inputs if node.op.variadic else [node.x]


def _is_number(node: Node, x: Value) -> bool:
    """A constant of one element is best given without axes."""
    broadcasts = node.op.layout is Layout.ELEMENTWISE and node.op.broadcasts
    return broadcasts and isinstance(x, Constant) and x.numel() == 1


def _merging(rank: int, second: int) -> Groups:
    return [[axis - 1, axis] if axis == second else [axis] for axis in range(rank) if axis != second - 1]


def _grouped(x: Value, groups: Groups) -> Value:
    shape = (1,) * (sum(map(len, groups)) - x.ndim) + x.shape
    return reshaped(x, [numel([shape[axis] for axis in group]) for group in groups])


def _works_on(node: Node, axis: int) -> bool:
    if node.op.per_axis:
        idle = {name: node.x.shape[axis] if entry is None else entry for name, entry in node.op.per_axis.items()}
        return not all(same(node.attrs[name][axis], entry) for name, entry in idle.items())
    if "axes" in node.attrs or "axis" in node.attrs:
        return axis in node.attrs.get("axes", [node.attrs.get("axis")])
    return axis >= node.x.ndim - (2 if node.op is tfl.batch_matmul else 1)


def _alike(node: Node, rank: int, first: int, second: int) -> bool:
    """Whether the operator does the same with these two neighbours as one axis."""
    if node.op.layout is Layout.ELEMENTWISE:
        shapes = [(1,) * (rank - x.ndim) + x.shape for x in node.inputs]
        units = [[is_one(shape[axis]) for shape in shapes] for axis in (first, second)]
        return units[0] == units[1] or any(map(all, units))
    idle = [axis for axis in (first, second) if not _works_on(node, axis)]
    if not idle:
        return "axes" in node.attrs
    return len(idle) == 2 or is_one(node.inputs[0].shape[idle[0]])


def _regrouped(node: Node, groups: Groups) -> list[Value]:
    operands = _operands(node)
    inputs = [
        (reshaped(x, ()) if _is_number(node, x) else _grouped(x, groups)) if position < len(operands) else x
        for position, x in enumerate(node.inputs)
    ]
    attrs: dict[str, Any] = {}
    if node.op.per_axis or "axes" in node.attrs or "axis" in node.attrs:
        worked = [next((axis for axis in group if _works_on(node, axis)), None) for group in groups]
        places = [place for place, axis in enumerate(worked) if axis is not None]
        attrs = {name: places if name == "axes" else places[0] for name in node.attrs.keys() & {"axes", "axis"}}
        for name, entry in node.op.per_axis.items():
            idle = [size if entry is None else entry for size in inputs[0].shape]
            attrs[name] = [idle[i] if axis is None else node.attrs[name][axis] for i, axis in enumerate(worked)]
    results = node.again(*inputs, **attrs)
    pairs = zip(results if isinstance(results, tuple) else [results], node.outputs, strict=True)
    return [reshaped(result, like.shape) for result, like in pairs]
