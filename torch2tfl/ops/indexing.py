"""Operators that read or write at positions given by a tensor. An index out of range fails the call."""

from __future__ import annotations

from tflite import BuiltinOperator as Code

from torch2tfl.ir import op
from torch2tfl.ir.declaration import Declare, Index
from torch2tfl.ir.dtypes import BOOL, FLOAT, INT32, NUMBER
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.ops.movement import moving


@moving(
    Code.GATHER,
    (2, 4),
    result=lambda node: (node.x.shape[: node.axis] + node.index.shape + node.x.shape[node.axis + 1 :], node.x.dtype),
    options=lambda node: ("GatherOptions", {"Axis": node.axis}),
    version=lambda node: 3 if node.x.dtype == torch.bool else 1,
)
def gather(x: Tensor, index: Index, *, axis: int) -> Tensor:
    """The index is int32 or int64, and never negative."""
    return x.index_select(axis, index.flatten()).reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


@moving(
    Code.GATHER,
    (5, 5),
    result=lambda node: (node.index.shape + node.x.shape[node.batch_dims + 1 :], node.x.dtype),
    options=lambda node: ("GatherOptions", {"Axis": node.batch_dims, "BatchDims": node.batch_dims}),
    version=lambda node: 5,
)
def batch_gather(x: Tensor, index: Index, *, batch_dims: int) -> Tensor:
    """The first `batch_dims` axes of both are the same. The index has one more, and reads along the next of `x`."""
    batch = torch.meshgrid([torch.arange(size) for size in index.shape], indexing="ij")[:batch_dims]
    return x[(*batch, index.long())]


@moving(
    Code.GATHER_ND,
    (1, 3),
    result=lambda node: (node.index.shape[:-1] + node.x.shape[node.index.shape[-1] :], node.x.dtype),
    dtypes=NUMBER,
)
def gather_nd(x: Tensor, index: Index) -> Tensor:
    return x[index.long().unbind(-1)]


@op(
    Code.SCATTER_ND,
    result=lambda node: (node.shape, node.updates.dtype),
    dtypes=NUMBER,
    operands=("index", "updates", "shape"),
)
def scatter_nd(index: Index, updates: Tensor, *, shape: list[int]) -> Tensor:
    """Starts from zeros, and adds updates at equal positions. The index is int32. An empty result crashes it."""
    return updates.new_zeros(shape).index_put_(index.long().unbind(-1), updates, accumulate=True)


def _segments(code: int) -> Declare:
    return op(
        code,
        result=lambda node: ((node.count, *node.x.shape[1:]), node.x.dtype),
        dtypes=FLOAT | INT32,
        operands=("x", "index", "count"),
    )


def _by_segment(x: Tensor, index: Tensor, count: int, reduction: str) -> Tensor:
    limits = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype)
    start = x.new_full((count, *x.shape[1:]), {"amax": limits.min, "amin": limits.max, "prod": 1}[reduction])
    return start.scatter_reduce_(0, index.long().view(-1, *[1] * (x.ndim - 1)).expand_as(x), x, reduction)


@_segments(Code.UNSORTED_SEGMENT_MAX)
def segment_max(x: Tensor, index: Index, *, count: int) -> Tensor:
    """Row i goes to row `index[i]`, an int32. A row that gets none holds the lowest finite number."""
    return _by_segment(x, index, count, "amax")


@_segments(Code.UNSORTED_SEGMENT_MIN)
def segment_min(x: Tensor, index: Index, *, count: int) -> Tensor:
    return _by_segment(x, index, count, "amin")


@_segments(Code.UNSORTED_SEGMENT_PROD)
def segment_prod(x: Tensor, index: Index, *, count: int) -> Tensor:
    return _by_segment(x, index, count, "prod")


@moving(Code.DYNAMIC_UPDATE_SLICE, (1, 4))
def dynamic_update_slice(x: Tensor, update: Tensor, begin: Index) -> Tensor:
    """`begin` is int32, with an entry for each axis. It is clamped so that the update fits."""
    window = result = x.clone()
    for axis, (start, length) in enumerate(zip(begin.tolist(), update.shape, strict=True)):
        window = window.narrow(axis, min(max(start, 0), x.shape[axis] - length), length)
    window.copy_(update)
    return result


@op(Code.WHERE, result=lambda node: ((node.rows, node.mask.ndim), torch.int64), dtypes=BOOL)
def where(mask: Tensor, *, rows: int) -> Tensor:
    """The positions of the true elements. `rows` is their number, which the kernel finds out for itself."""
    return mask.nonzero()
