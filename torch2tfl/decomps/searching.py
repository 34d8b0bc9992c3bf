"""Finding values among sorted ones, and the histograms that follow from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import Operand, promote
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.scattering import scattered
from torch2tfl.decomps.sorting import ranked
from torch2tfl.decomps.tracing import regions
from torch2tfl.ir.sizes import numel, static

FEW = 16  # Comparing with each of so many is quicker than a search.


def _search(sequence: Tensor, x: Tensor, right: bool) -> Tensor:
    """How many of the sequence come before each value, along the last axis of both. NaN comes after all."""
    length, is_after = sequence.shape[-1], torch.gt if right else torch.ge
    if static(length) and length <= FEW:
        return length - is_after(sequence[..., None, :], x[..., None]).sum(-1, dtype=torch.int32)

    def halve(span: Any, count: Tensor) -> list[Any]:
        """The answer is from `count` to `count + span`."""
        trial = (count + (span + 1) // 2).clamp(max=length)
        return [span // 2, torch.where(is_after(sequence.gather(-1, trial - 1), x), count, trial)]

    span, count = length, torch.zeros_like(x, dtype=torch.int32)
    if not static(length):
        return regions.loop(lambda span, _: span > 0, halve, [torch.scalar_tensor(span, dtype=torch.int32), count])[1]
    while span:
        span, count = halve(span, count)
    return count


@register_decomp(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    sequence: Tensor,
    x: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    sequence, x = promote(sequence if sorter is None else sequence.gather(-1, sorter), x)
    count = _search(sequence, x.flatten() if sequence.ndim == 1 else x, right or side == "right").view(x.shape)
    return count if out_int32 else count.long()


@register_decomp(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Operand, boundaries: Tensor, **options: Any) -> Tensor:
    return searchsorted(boundaries, x, **options)


@register_decomp(aten.isin)
def isin(x: Operand, wanted: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    x, wanted = promote(x, wanted)
    count = numel(wanted.shape)
    if static(count) and count <= FEW:
        found = (x.flatten()[:, None] == wanted.flatten()).any(1)
    else:
        ordered = ranked(wanted.flatten())[0]
        at = _search(ordered, x.flatten(), right=False)
        found = (at < count) & (torch.cat([ordered, ordered.new_zeros(1)]).index_select(0, at) == x.flatten())
    return (~found if invert else found).view(x.shape)


def _widened(low: Tensor, high: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    extra = (low == high) * margin
    return low - extra, high + extra


def _binned(bins: Tensor, is_inside: Tensor, weights: Tensor, count: int) -> Tensor:
    """What lies outside goes to a further bin, which is dropped."""
    return scattered(torch.where(is_inside, bins, count), weights, count + 1)[:count]


@register_decomp(aten.histc.default)
def histc(x: Tensor, count: int = 100, least: float = 0, most: float = 0) -> Tensor:
    x = x.flatten()
    low, high = _widened(x.amin(), x.amax(), 1.0) if least == most else promote(least, most, x)[:2]
    bins = ((x - low) * count / (high - low)).int().clamp(max=count - 1)  # the last includes its upper edge
    return _binned(bins, (x >= low) & (x <= high), torch.ones_like(bins), count).to(x.dtype)


def _edges(x: Tensor, count: int, bounds: Sequence[float] | None) -> Tensor:
    """As `linspace`, which works from both ends so that these are exact."""
    low, high = promote(*bounds, x)[:2] if bounds else (x.amin(), x.amax())
    low, high = _widened(low, high, 0.5)
    steps, width = torch.arange(count + 1), (high - low) / count
    return torch.where(steps < (count + 1) // 2, low + steps * width, high - (count - steps) * width)


@register_decomp(aten._histogramdd_bin_edges.default)
def bin_edges(x: Tensor, counts: Sequence[int], *, range: Any = None, **_: Any) -> list[Tensor]:
    return [_edges(x[..., i], count, range and range[2 * i : 2 * i + 2]) for i, count in enumerate(counts)]


@register_decomp(aten._histogramdd_from_bin_tensors.default, aten._histogramdd_from_bin_cts.default)
def histogramdd(
    x: Tensor, edges: Sequence[Any], *, weight: Tensor | None = None, density: bool = False, **options: Any
) -> Tensor:
    edges = edges if isinstance(edges[0], Tensor) else bin_edges(x, edges, **options)
    columns, shape = x.reshape(-1, len(edges)).unbind(1), [own.shape[0] - 1 for own in edges]
    cell, is_inside, volume = torch.zeros((), dtype=torch.int32), torch.ones((), dtype=torch.bool), torch.ones(())
    for column, own, count in zip(columns, edges, shape, strict=True):
        cell = cell * count + (_search(own, column, right=True) - 1).clamp(max=count - 1)
        is_inside = is_inside & (column >= own[0]) & (column <= own[-1])
        volume = volume[..., None] * own.diff()
    weights = torch.ones_like(columns[0]) if weight is None else weight.flatten()
    totals = _binned(cell, is_inside, weights, numel(shape)).view(shape)
    return totals / totals.sum() / volume if density else totals


@register_decomp(aten.histogram.bins_tensor, aten.histogram.bin_ct)
def histogram(x: Tensor, edges: Any = 100, *, range: Any = None, **options: Any) -> tuple[Tensor, Tensor]:
    edges = edges if isinstance(edges, Tensor) else _edges(x, edges, range)
    return histogramdd(x[..., None], [edges], **options), edges
