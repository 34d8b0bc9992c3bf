"""Writing at positions that a tensor gives. Where several values meet without a reduction, the last one stays."""

from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.indexing import Indices, along, cropped, is_mask, locate, positions, unexpanded, wrapped
from torch2tfl.decomps.operands import Operand, as_tensor, axis_of, replaced
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.sorting import ranked
from torch2tfl.decomps.tracing import regions
from torch2tfl.ir.sizes import Size, greatest, is_one, numel, same, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import inverse

LARGEST_TABLE = 2**18  # of comparisons, between every index and every position
_COMBINE: dict[str, Any] = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}
_SEGMENTS = {"prod": tfl.segment_prod, "amax": tfl.segment_max, "amin": tfl.segment_min}


def scattered(index: Tensor, rows: Tensor, length: Size) -> Tensor:
    """For each position up to `length`, the sum of the rows whose index it is."""
    if any(same(size, 0) for size in rows.shape):
        return rows.new_zeros(length, *rows.shape[1:])
    sums = tfl.scatter_nd(index.int()[:, None], rows, shape=[greatest(length, 1), *rows.shape[1:]])
    return cropped(sums, [length, *rows.shape[1:]])


def tally(index: Tensor, length: Size) -> Tensor:
    """How often each position up to `length` occurs in a vector."""
    return scattered(index, torch.ones_like(index, dtype=torch.int32), length)


def _overwritten(x: Tensor, axis: int, index: Tensor, new: Tensor) -> Tensor:
    length, count = x.shape[axis], index.shape[0]
    if is_one(count):
        begin = tfl.pad(index, before=[axis], after=[x.ndim - 1 - axis])
        return tfl.dynamic_update_slice(x, new.expand(replaced(x.shape, axis, 1)), begin)
    if is_one(unexpanded(new).shape[axis]):
        return torch.where(along(tally(index, length) > 0, axis, x.ndim), unexpanded(new), x)
    writers = positions(count) + length
    if static(length, count) and length * count <= LARGEST_TABLE:  # a segment kernel makes the graph's tensors dynamic
        last = torch.where(positions(length)[:, None] == index, writers, 0).amax(1)
    else:
        last = tfl.segment_max(writers, index, count=length)
    both = torch.cat([x, new.expand(replaced(x.shape, axis, count))], axis)
    return tfl.gather(both, last.maximum(positions(length)), axis=axis)


def _reduced_rows(index: Tensor, rows: Tensor, length: Size, reduction: str) -> Tensor:
    """As `scattered`, for any reduction. A position that no row goes to holds anything."""
    if reduction in ("sum", "mean"):
        return scattered(index, rows, length)
    if rows.dtype != torch.int64:
        return _SEGMENTS[reduction](rows, index, count=length)
    # The segment kernels have no int64.
    result = rows.new_ones(length, *rows.shape[1:])
    if reduction == "prod":

        def multiply(step: Tensor, product: Tensor) -> list[Tensor]:
            at = index.index_select(0, step)
            return [_overwritten(product, 0, at, product.index_select(0, at) * rows.index_select(0, step))]

        return regions.repeat(index.shape[0], multiply, [result])[0]
    width = numel(rows.shape[1:])
    values, order = ranked(rows.flatten(), descending=reduction == "amin")
    targets = (index[:, None] * width + positions(width)).flatten().index_select(0, order)
    return _overwritten(result.flatten(), 0, targets, values).view(result.shape)


def written(
    x: Tensor, axis: int, index: Tensor, new: Tensor, reduction: str | None = None, include_self: bool = True
) -> Tensor:
    """`x`, with slice i of `new` put at `index[i]` along the axis. `new` has the rank of `x`, and may broadcast."""
    index, new, length = index.int(), new.to(x.dtype), x.shape[axis]
    if same(index.shape[0], 0) or same(numel(x.shape), 0):
        return x
    if reduction is None:
        return _overwritten(x, axis, index, new)
    rows = new.expand(replaced(x.shape, axis, index.shape[0])).movedim(axis, 0)
    result = _reduced_rows(index, rows, length, reduction).movedim(0, axis)
    if include_self:
        result = _COMBINE.get(reduction, torch.add)(x, result)
        if reduction == "sum":
            return result
    count = along(tally(index, length), axis, x.ndim)
    if reduction == "mean":
        divisor = (count + 1 if include_self else count.clamp(min=1)).to(x.dtype)
        result = result / divisor if x.is_floating_point() else result // divisor
    return torch.where(count > 0, result, x)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x.view([*[1] * (rank - x.ndim), *x.shape[max(x.ndim - rank, 0) :]])


@register_decomp(aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
def index_put(x: Tensor, indices: Indices, new: Tensor, accumulate: bool = False, *_: Any) -> Tensor:
    new = new.to(x.dtype)
    (axis, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if is_mask(mask) and not others:
        new = _with_rank(new, x.ndim - mask.ndim + 1)
        if is_one(new.shape[axis]):  # the same for every hit, so their number does not matter
            new = new.view([*new.shape[:axis], *[1] * mask.ndim, *new.shape[axis + 1 :]])
            mask = mask.bool().view([*mask.shape, *[1] * (x.ndim - axis - mask.ndim)])
            return torch.where(mask, x + new if accumulate else new, x)
    found = locate(x, indices)
    axis, shape = found.axis, found.index.shape
    new = _with_rank(new, found.merged.ndim - 1 + len(shape))
    before, own, after = new.shape[:axis], new.shape[axis : axis + len(shape)], new.shape[axis + len(shape) :]
    shape = own if all(map(is_one, own)) else shape
    new = new.expand([*before, *shape, *after]).reshape([*before, numel(shape), *after])
    result = written(found.merged, axis, found.index.flatten(), new, "sum" if accumulate else None)
    return result.view([x.shape[axis] for axis in found.order]).permute(inverse(found.order))


@register_decomp(aten.put.default)
def put(x: Tensor, index: Tensor, new: Tensor, accumulate: bool = False) -> Tensor:
    return index_put(x.flatten(), [index.flatten()], new.flatten(), accumulate).view(x.shape)


@register_decomp(aten.index_reduce.default, aten.index_copy.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, new: Tensor, reduction: str | None = None, *, include_self: bool = True
) -> Tensor:
    rank = max(x.ndim, 1)
    result = written(_with_rank(x, rank), dim % rank, index.flatten(), _with_rank(new, rank), reduction, include_self)
    return result.view(x.shape)


@register_decomp(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, new: Tensor, *, alpha: Any = 1) -> Tensor:
    return index_reduce(x, dim, index, new if alpha == 1 else new * as_tensor(alpha, x.dtype), "sum")


@register_decomp(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return index_reduce(x, dim, wrapped(index, x.shape[dim] if x.ndim else 1), as_tensor(value, x.dtype))


@register_decomp(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, new: Operand, reduction: str | None, *, include_self: bool = True
) -> Tensor:
    if same(numel(index.shape), 0):
        return x
    shape, new = x.shape, as_tensor(new, x.dtype)
    x, index = torch.atleast_1d(x, index)
    axis, source = axis_of(dim, x.ndim), unexpanded(index)
    new = cropped(new, index.shape) if new.ndim else _with_rank(new, x.ndim)
    others = [other for other in range(x.ndim) if other != axis]
    if all(is_one(source.shape[other]) and same(index.shape[other], x.shape[other]) for other in others):
        vector = source.flatten().expand(index.shape[axis])  # whole slices move together
        return written(x, axis, vector, new, reduction, include_self).view(shape)
    terms = [along(positions(index.shape[a]) * numel(x.shape[a + 1 :]), a, x.ndim) for a in others]
    flat = index.int() * numel(x.shape[axis + 1 :]) + sum(terms[1:], terms[0])
    return written(x.flatten(), 0, flat.flatten(), new.flatten(), reduction, include_self).view(shape)


@register_decomp(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(x: Tensor, dim: int, index: Tensor, new: Operand, *, reduce: str = "") -> Tensor:
    return scatter_reduce(x, dim, index, new, {"add": "sum", "multiply": "prod"}.get(reduce))


@register_decomp(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, new: Tensor) -> Tensor:
    return scatter_reduce(x, dim, index, new, "sum")


@register_decomp(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    hits, width = unexpanded(mask), 1
    if x.ndim and is_one(hits.shape[-1]) and static(x.shape[-1]) and x.shape[-1]:  # whole rows, as image tokens are
        hits, width = hits.expand(*x.shape[:-1], 1), x.shape[-1]
    else:
        hits = mask
    count = numel(source.shape) // width
    rows = torch.cat([x.new_zeros(1, width), source.flatten()[: count * width].view(count, width)])
    taken = tfl.gather(rows, hits.flatten().cumsum(0, dtype=torch.int32), axis=0)
    return torch.where(hits, taken.view(x.shape), x)
