"""Sorting, and the statistics of order. Everything is stable: among equals, the lower index comes first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.indexing import positions
from torch2tfl.decomps.operands import as_tensor, axis_of
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.ir.sizes import Size
from torch2tfl.ops import tfl

Pair = tuple[Tensor, Tensor]


def _mirrored(x: Tensor) -> Tensor:
    """Reverses the order of values, and undoes itself. The lowest integer has no negative."""
    return -x if x.is_floating_point() else ~x


def ranked(x: Tensor, count: Size | None = None, descending: bool = False) -> Pair:
    """The first `count` values in order along the last axis, or all of them, and their int32 positions."""
    values, order = tfl.topk(x if descending else _mirrored(x), k=x.shape[-1] if count is None else count)
    return values if descending else _mirrored(values), order


def _along(x: Tensor, dim: int, keepdim: bool, function: Callable[[Tensor], Pair]) -> Pair:
    """Apply a function that gives values and positions along the last axis."""
    values, order = function(torch.atleast_1d(x).movedim(dim, -1))
    values, order = (y.movedim(-1, dim) if keepdim and x.ndim else y.squeeze(-1) for y in (values, order))
    return values, order.long()


@register_decomp(aten.topk.default)
def topk(x: Tensor, k: Size, dim: int = -1, largest: bool = True, *_: Any) -> Pair:
    return _along(x, dim, True, lambda rows: ranked(rows, k if x.ndim else 1, largest))


@register_decomp(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Pair:
    return _along(x, dim, True, lambda rows: ranked(rows, None, descending))


@register_decomp(aten.kthvalue.default)
def kthvalue(x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> Pair:
    def last(rows: Tensor) -> Pair:
        values, order = ranked(rows, k)
        return values.narrow(-1, k - 1, 1), order.narrow(-1, k - 1, 1)

    return _along(x, dim, keepdim, last)


@register_decomp(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    return kthvalue(x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim)


def _ranked_numbers(rows: Tensor) -> Pair:
    """The order with NaN last, which the kernel does not see to, and the last place in it that holds a number."""
    missing = rows.isnan()
    count = (~missing).sum(-1, keepdim=True, dtype=torch.int32)
    order = ranked(rows.masked_fill(missing, torch.inf))[1]
    return order.gather(-1, ranked(missing.gather(-1, order))[1]), (count - 1).clamp(min=0)


@register_decomp(aten.nanmedian.dim)
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    def middle(rows: Tensor) -> Pair:
        order, last = _ranked_numbers(rows)
        at = order.gather(-1, last // 2)
        return rows.gather(-1, at), at

    return _along(x, dim, keepdim, middle) if x.is_floating_point() else median(x, dim, keepdim)


register_decomp(aten.median.default)(lambda x: median(x.flatten(), 0)[0])
register_decomp(aten.nanmedian.default)(lambda x: nanmedian(x.flatten(), 0)[0])


def run_starts(x: Tensor, axis: int) -> Tensor:
    """Whether each element is the first along the axis, or differs from the one before it."""
    at = positions(x.shape[axis])
    first = (at == 0).view([x.shape[axis], *[1] * (x.ndim - 1 - axis)])
    return first | (x != tfl.gather(x, (at - 1).clamp(min=0), axis=axis))


@register_decomp(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    def commonest(rows: Tensor) -> Pair:
        (values, order), at = ranked(rows), positions(rows.shape[-1])
        start = torch.where(run_starts(values, rows.ndim - 1), at, 0).cummax(-1).values
        end = (at - start).argmax(-1, keepdim=True)
        return values.gather(-1, end), order.gather(-1, end)

    return _along(x, dim, keepdim, commonest)


def _rank_to_round(q: Tensor, last: Tensor) -> Tensor:
    """PyTorch multiplies in float64. Where float32 rounds that to a whole or a half, step back to its side."""

    def halves(x: Tensor) -> Pair:
        high = x * 4097 - (x * 4097 - x)
        return high, x - high

    rank, (a, b), (c, d) = q * last, halves(q), halves(last)
    error = a * c - rank + a * d + b * c + b * d  # Dekker's exact product
    return rank + error.sign() * (rank * 2 == (rank * 2).floor()) / 4


def _quantile(skips_nan: bool) -> Callable[..., Tensor]:
    def rule(
        x: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
    ) -> Tensor:
        q, axes = as_tensor(q, x.dtype), range(x.ndim) if dim is None else [axis_of(dim, x.ndim)]
        rows = x.flatten() if dim is None or not x.ndim else x.movedim(dim, -1)
        if skips_nan:
            order, last = _ranked_numbers(rows)
            values, last = rows.gather(-1, order), last.float()
        else:
            values, last = ranked(rows)[0], as_tensor(rows.shape[-1] - 1, torch.float32)
        rank = q.flatten() * last if interpolation == "linear" else _rank_to_round(q.flatten(), last)

        def at(place: Tensor) -> Tensor:
            return values.gather(-1, place.int().expand(*values.shape[:-1], -1))

        if rounding := {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}.get(interpolation):
            result = at(rounding(rank))
        else:
            low, high = at(rank.floor()), at(rank.ceil())
            result = low + (high - low) * (rank - rank.floor() if interpolation == "linear" else 0.5)
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
        return result.movedim(-1, 0).reshape([*q.shape, *kept])

    return rule


register_decomp(aten.quantile)(_quantile(skips_nan=False))
register_decomp(aten.nanquantile)(_quantile(skips_nan=True))
