"""Running products and extremes. The runtime has only a running sum, so these take log2(n) doubling steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch2tfl.decomps.indexing import along, positions
from torch2tfl.decomps.operands import axis_of
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing import regions
from torch2tfl.ir.sizes import static
from torch2tfl.ops import tfl

Combine = Callable[[Tensor, Tensor], Tensor]


def _running(x: Tensor, dim: int, combine: Combine) -> Tensor:
    """After each step, an element has taken in twice as many of those before it."""
    axis = axis_of(dim, x.ndim)
    length = x.shape[axis] if x.ndim else 1
    if static(length):
        for reach in (2**step for step in range(max(length - 1, 0).bit_length())):
            rest = combine(x.narrow(axis, 0, length - reach), x.narrow(axis, reach, length - reach))
            x = torch.cat([x.narrow(axis, 0, reach), rest], axis)
        return x

    def double(reach: Tensor, y: Tensor) -> list[Tensor]:
        earlier = positions(length) - reach
        rest = combine(tfl.gather(y, earlier.clamp(min=0), axis=axis), y)
        return [reach * 2, torch.where(along(earlier >= 0, axis, y.ndim), rest, y)]

    return regions.loop(lambda reach, _: reach < length, double, [torch.ones((), dtype=torch.int32), x])[1]


@register_decomp(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _running(x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)), dim, torch.mul)


def _extreme(combine: Combine) -> Callable[[Tensor, int], tuple[Tensor, Tensor]]:
    def rule(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The last of equal elements wins."""
        if not x.ndim:
            return x, torch.zeros((), dtype=torch.int64)
        values, at = _running(x, dim, combine), along(positions(x.shape[dim]), axis_of(dim, x.ndim), x.ndim)
        return values, _running(torch.where(x == values, at, 0), dim, torch.maximum).long()

    return rule


register_decomp(aten.cummax.default)(_extreme(torch.maximum))
register_decomp(aten.cummin.default)(_extreme(torch.minimum))


@register_decomp(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _running(x, dim, torch.logaddexp)


@register_decomp(aten.diff.default)
def diff(x: Tensor, n: int = 1, dim: int = -1, before: Tensor | None = None, after: Tensor | None = None) -> Tensor:
    if n:
        x = torch.cat([part for part in (before, x, after) if part is not None], dim)
    for _ in range(n):
        later, earlier = aten.slice.Tensor(x, dim, 1, None), aten.slice.Tensor(x, dim, 0, -1)
        x = later != earlier if x.dtype == torch.bool else later - earlier
    return x
