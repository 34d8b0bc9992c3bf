"""Operators that read or write at positions given by a tensor. An index out of range fails the call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tflite import BuiltinOperator as Code

from torch2tfl.ops.declare import op
from torch2tfl.ops.dtypes import BOOL, NUMBER
from torch2tfl.ops.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor


@op(
    Code.GATHER,
    result=lambda node: (node.x.shape[: node.axis] + node.index.shape + node.x.shape[node.axis + 1 :], node.x.dtype),
    dtypes=NUMBER | BOOL,
    indices=("index",),
    moves=True,
    options=lambda node: ("GatherOptions", {"Axis": node.axis}),
    version=lambda node: 3 if node.x.dtype == torch.bool else 1,
)
def gather(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    """The index is int32 or int64, and never negative."""
    return x.index_select(axis, index.flatten()).reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


@op(
    Code.GATHER_ND,
    result=lambda node: (node.index.shape[:-1] + node.x.shape[node.index.shape[-1] :], node.x.dtype),
    dtypes=NUMBER,
    indices=("index",),
    moves=True,
)
def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    return x[index.long().unbind(-1)]


@op(
    Code.SCATTER_ND,
    result=lambda node: (node.shape, node.updates.dtype),
    dtypes=NUMBER,
    indices=("index",),
    operands=lambda node: [node.index, node.updates, node.shape],
)
def scatter_nd(index: Tensor, updates: Tensor, *, shape: list[int]) -> Tensor:
    """Starts from zeros, and adds updates at equal positions. The index is int32."""
    return updates.new_zeros(shape).index_put_(index.long().unbind(-1), updates, accumulate=True)


@op(
    Code.DYNAMIC_UPDATE_SLICE,
    dtypes=NUMBER | BOOL,
    indices=("begin",),
    moves=True,
)
def dynamic_update_slice(x: Tensor, update: Tensor, begin: Tensor) -> Tensor:
    """`begin` is int32, with an entry for each axis. It is clamped so that the update fits."""
    window = result = x.clone()
    for axis, (start, length) in enumerate(zip(begin.tolist(), update.shape, strict=True)):
        window = window.narrow(axis, min(max(start, 0), x.shape[axis] - length), length)
    window.copy_(update)
    return result


@op(
    Code.WHERE,
    result=lambda node: ((node.rows, node.mask.ndim), torch.int64),
    dtypes=BOOL,
)
def where(mask: Tensor, *, rows: int) -> Tensor:
    """The positions of the true elements. `rows` is their number, which the kernel finds out for itself."""
    return mask.nonzero()
