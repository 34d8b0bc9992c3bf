"""Operators that read or write at positions given by a tensor. An index out of range fails the call."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tflite import BuiltinOperator as Code

from torch2tfl.ops.declare import Integer, Op, Scale, op
from torch2tfl.ops.dtypes import BOOL, FLOAT, INT32, NUMBER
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
    integer=Integer(Scale.PICKED, 2, 4),
)
def gather(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    """The index is int32 or int64, and never negative."""
    return x.index_select(axis, index.flatten()).reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


@op(
    Code.GATHER,
    result=lambda node: (node.index.shape + node.x.shape[node.batch_dims + 1 :], node.x.dtype),
    dtypes=NUMBER | BOOL,
    indices=("index",),
    moves=True,
    options=lambda node: ("GatherOptions", {"Axis": node.batch_dims, "BatchDims": node.batch_dims}),
    version=lambda node: 5,
    integer=Integer(Scale.PICKED, 5, 5),
)
def batch_gather(x: Tensor, index: Tensor, *, batch_dims: int) -> Tensor:
    """The first `batch_dims` axes of both are the same. The index has one more, and reads along the next of `x`."""
    batch = torch.meshgrid([torch.arange(size) for size in index.shape], indexing="ij")[:batch_dims]
    return x[(*batch, index.long())]


@op(
    Code.GATHER_ND,
    result=lambda node: (node.index.shape[:-1] + node.x.shape[node.index.shape[-1] :], node.x.dtype),
    dtypes=NUMBER,
    indices=("index",),
    moves=True,
    integer=Integer(Scale.PICKED, 1, 3),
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
    """Starts from zeros, and adds updates at equal positions. The index is int32. An empty result crashes it."""
    return updates.new_zeros(shape).index_put_(index.long().unbind(-1), updates, accumulate=True)


def _segments(code: int) -> Callable[[Any], Op]:
    return op(
        code,
        result=lambda node: ((node.count, *node.x.shape[1:]), node.x.dtype),
        dtypes=FLOAT | INT32,
        indices=("index",),
        operands=lambda node: [node.x, node.index, node.count],
    )


def _by_segment(x: Tensor, index: Tensor, count: int, reduction: str) -> Tensor:
    limits = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype)
    start = x.new_full((count, *x.shape[1:]), {"amax": limits.min, "amin": limits.max, "prod": 1}[reduction])
    return start.scatter_reduce_(0, index.long().view(-1, *[1] * (x.ndim - 1)).expand_as(x), x, reduction)


@_segments(Code.UNSORTED_SEGMENT_MAX)
def segment_max(x: Tensor, index: Tensor, *, count: int) -> Tensor:
    """Row i goes to row `index[i]`, an int32. A row that gets none holds the lowest finite number."""
    return _by_segment(x, index, count, "amax")


@_segments(Code.UNSORTED_SEGMENT_MIN)
def segment_min(x: Tensor, index: Tensor, *, count: int) -> Tensor:
    return _by_segment(x, index, count, "amin")


@_segments(Code.UNSORTED_SEGMENT_PROD)
def segment_prod(x: Tensor, index: Tensor, *, count: int) -> Tensor:
    return _by_segment(x, index, count, "prod")


@op(
    Code.DYNAMIC_UPDATE_SLICE,
    dtypes=NUMBER | BOOL,
    indices=("begin",),
    moves=True,
    integer=Integer(Scale.PICKED, 1, 4),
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
