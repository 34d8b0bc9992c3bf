"""Operators whose result has a size that depends on the data. That size may be 0."""

from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.indexing import positions
from torch2tfl.decomps.operands import axis_of, replaced
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.scattering import scattered, tally
from torch2tfl.decomps.sorting import ranked, run_starts
from torch2tfl.decomps.tracing import regions
from torch2tfl.decomps.tracing.symbols import item
from torch2tfl.errors import Unsupported
from torch2tfl.ir.sizes import Size, greatest, is_one, numel, static
from torch2tfl.ops import tfl

Triple = tuple[Tensor, Tensor, Tensor]


@register_decomp(aten.nonzero.default)
def nonzero(x: Tensor) -> Tensor:
    mask, most = x.bool(), numel(x.shape)
    rows = item(mask.flatten().sum(dtype=torch.int32), 0, most if static(most) else None)
    return tfl.where(mask, rows=rows) if x.ndim else torch.zeros(rows, 0, dtype=torch.int64)


@register_decomp(aten.nonzero_static.default)
def nonzero_static(x: Tensor, *, size: Size, fill_value: int = -1) -> Tensor:
    """No tensor on the way has a size that depends on the data."""
    if not x.ndim:
        return torch.zeros(size, 0, dtype=torch.int64)
    # The k-th hit comes after every element up to which there are k hits or fewer.
    seen = x.bool().flatten().cumsum(0, dtype=torch.int32).clamp(max=size)
    flat = tally(seen, size + 1).cumsum(0, dtype=torch.int32)[:size]
    columns = [flat // greatest(numel(x.shape[axis + 1 :]), 1) % greatest(x.shape[axis], 1) for axis in range(x.ndim)]
    return torch.where((flat < numel(x.shape))[:, None], torch.stack(columns, 1).long(), fill_value)


@register_decomp(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return aten.index.Tensor(x.flatten(), [mask.flatten()])


@register_decomp(aten.repeat_interleave.Tensor)
def sources(repeats: Tensor, *, output_size: Size | None = None) -> Tensor:
    total = item(repeats.sum(dtype=torch.int32), 0) if output_size is None else output_size
    return tally(repeats.cumsum(0, dtype=torch.int32), total + 1).cumsum(0, dtype=repeats.dtype)[:total]


@register_decomp(aten.repeat_interleave.self_Tensor, aten.repeat_interleave.self_int)
def repeat_interleave(x: Tensor, repeats: Any, dim: int | None = None, *, output_size: Size | None = None) -> Tensor:
    x, axis = (x.flatten(), 0) if dim is None or not x.ndim else (x, axis_of(dim, x.ndim))
    if isinstance(repeats, Tensor):
        repeats = repeats.int().expand(x.shape[axis]) if is_one(numel(repeats.shape)) else repeats.int()
        return tfl.gather(x, torch.repeat_interleave(repeats, output_size=output_size), axis=axis)
    copies = x.unsqueeze(axis + 1).expand(replaced([-1] * (x.ndim + 1), axis + 1, repeats))
    return copies.flatten(axis, axis + 1)


@register_decomp(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Tensor:
    length = item(torch.cat([x.int() + 1, torch.full([1], minlength, dtype=torch.int32)]).amax(), 0)
    return tally(x, length).long() if weights is None else scattered(x, weights.float(), length)


@register_decomp(aten.segment_reduce.default)
def segment_reduce(
    x: Tensor, reduction: str, *, lengths: Any = None, offsets: Any = None, axis: int = 0, initial: Any = None, **_: Any
) -> Tensor:
    axis = axis_of(axis, x.ndim)
    offsets = torch.constant_pad_nd(lengths.cumsum(-1), [1, 0]) if offsets is None else offsets
    count, at = offsets.shape[-1] - 1, positions(x.shape[axis]).expand(x.shape[: axis + 1])
    # What lies before the first segment or after the last goes to two further ones, which are dropped.
    index = torch.searchsorted(offsets, at, right=True).view([*at.shape, *[1] * (x.ndim - at.ndim)]).expand(x.shape)
    if initial is None:
        initial = {"max": -torch.inf, "min": torch.inf, "prod": 1, "sum": 0, "mean": None}[reduction]
    start = x.new_full(replaced(x.shape, axis, count + 2), initial or 0)
    kind = {"max": "amax", "min": "amin", "mean": "sum"}.get(reduction, reduction)
    result = start.scatter_reduce(axis, index, x, kind).narrow(axis, 1, count)
    sizes = offsets.diff().view([*result.shape[: axis + 1], *[1] * (x.ndim - at.ndim)])
    return result / (sizes if initial is None else sizes.clamp(min=1)) if reduction == "mean" else result


def _lexical_order(rows: Tensor) -> Tensor:
    """One stable sort for each column, from the last to the first."""
    if rows.ndim == 1:
        return ranked(rows)[1]
    columns = rows.flatten(1).t().flip(0)

    def by_column(step: Tensor, order: Tensor) -> list[Tensor]:
        keys = tfl.gather(columns, step, axis=0).index_select(0, order)
        return [order.index_select(0, ranked(keys)[1])]

    return regions.repeat(columns.shape[0], by_column, [positions(rows.shape[0])])[0]


def _distinct(x: Tensor, dim: int | None, sort: bool, with_inverse: bool, with_counts: bool) -> Triple:
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    length = rows.shape[0]
    if sort:
        order = _lexical_order(rows)
        rows = rows.index_select(0, order)
    is_start = run_starts(rows, 0)
    is_start = is_start.flatten(1).any(1) if rows.ndim > 1 else is_start
    starts = is_start.nonzero().flatten()
    run = is_start.cumsum(0, dtype=torch.int32) - 1
    values, counts = rows.index_select(0, starts), tally(run, starts.shape[0]).long()
    inverse = (scattered(order, run, length) if sort else run).long()
    if dim is not None:
        return values.movedim(0, dim), inverse, counts
    nothing = torch.zeros(0, dtype=torch.int64)
    return values, inverse.view(x.shape) if with_inverse else nothing, counts if with_counts else nothing


@register_decomp(aten._unique2.default)
def unique(x: Tensor, is_sorted: bool = True, inverse: bool = False, counts: bool = False) -> Triple:
    return _distinct(x, None, True, inverse, counts)


register_decomp(aten._unique.default)(lambda *args: unique(*args)[:2])


@register_decomp(aten.unique_dim.default)
def unique_dim(x: Tensor, dim: int, *_: bool) -> Triple:
    return _distinct(x, dim, True, True, True)


@register_decomp(aten.unique_consecutive.default)
def unique_consecutive(x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Triple:
    if dim == -1:
        raise Unsupported(f"torch.export records a wrong shape for dim=-1. Write dim={max(x.ndim - 1, 0)}.")
    return _distinct(x, dim, False, inverse, counts)
