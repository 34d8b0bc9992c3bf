"""Finding values among sorted ones, and the histograms that follow from it."""

from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import Operand, promote
from torch2tfl.decomps.registry import register_decomp
from torch2tfl.decomps.scattering import scattered
from torch2tfl.decomps.sorting import ranked
from torch2tfl.decomps.tracing import regions
from torch2tfl.ops.sizes import numel, static

aten = torch.ops.aten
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


def _binned(x: Tensor, bins: Tensor, count: int, low: Tensor, high: Tensor, weights: Tensor) -> Tensor:
    """The last bin includes its upper edge. What lies outside goes to a further one, which is dropped."""
    return scattered(torch.where((x >= low) & (x <= high), bins.clamp(max=count - 1), count), weights, count + 1)[
        :count
    ]


@register_decomp(aten.histc.default)
def histc(x: Tensor, count: int = 100, least: float = 0, most: float = 0) -> Tensor:
    x = x.flatten()
    low, high = _widened(x.amin(), x.amax(), 1.0) if least == most else promote(least, most, x)[:2]
    bins = ((x - low) * count / (high - low)).int()
    return _binned(x, bins, count, low, high, torch.ones_like(x, dtype=torch.int32)).to(x.dtype)


@register_decomp(aten.histogram.bins_tensor, aten.histogram.bin_ct)
def histogram(
    x: Tensor, edges: Any = 100, *, range: Any = None, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    x = x.flatten()
    if not isinstance(edges, Tensor):
        low, high = _widened(*(promote(*range, x)[:2] if range else (x.amin(), x.amax())), 0.5)
        steps, width = torch.arange(edges + 1), (high - low) / edges
        edges = torch.where(steps < (edges + 1) // 2, low + steps * width, high - (edges - steps) * width)
    weights = torch.ones_like(x) if weight is None else weight.flatten()
    totals = _binned(x, _search(edges, x, right=True) - 1, edges.shape[0] - 1, edges[0], edges[-1], weights)
    return totals / totals.sum() / (edges[1:] - edges[:-1]) if density else totals, edges
