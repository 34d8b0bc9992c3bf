"""Joining, repeating and reordering along axes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch2tfl.decomps.operands import axis_of, promote, replaced
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.views import from_the_start, slice_bounds, window
from torch2tfl.ir.sizes import Size, is_one, same
from torch2tfl.ops import tfl


@register_decomp(aten.cat.default)
def cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    rank = max(x.ndim for x in parts)  # an empty vector may stand beside tensors of any rank
    axis, parts = axis_of(dim, rank), [x for x in promote(*parts) if x.ndim == rank]
    parts = [x for x in parts if not same(x.shape[axis], 0)] or parts[:1]
    return tfl.concatenation(parts, axis=axis) if len(parts) > 1 else parts[0]


@register_decomp(aten.stack.default)
def stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in parts], dim)


@register_decomp(aten.repeat.default)
def repeat(x: Tensor, counts: Sequence[Size]) -> Tensor:
    x = x.view([*[1] * (len(counts) - x.ndim), *x.shape])
    for axis, count in enumerate(counts):
        if not is_one(count):
            copies = x.unsqueeze(axis).expand(replaced([-1] * (x.ndim + 1), axis, count))
            x = copies.flatten(axis, axis + 1)
    return x


@register_decomp(aten.flip.default)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        x = x if is_one(x.shape[dim]) else tfl.reverse(x, axis=axis_of(dim, x.ndim))
    return x


@register_decomp(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if x.ndim and not same(x.shape[dim], 0):
            cut = -shift % x.shape[dim]
            x = torch.cat([aten.slice.Tensor(x, dim, cut, None), aten.slice.Tensor(x, dim, 0, cut)], dim)
    return x


@register_decomp(aten.slice_scatter.default)
def slice_scatter(
    x: Tensor, new: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Tensor:
    axis, new = axis_of(dim, x.ndim), new.to(x.dtype)
    begin, end = slice_bounds(x.shape[axis], start, end)
    if step == 1:
        return torch.cat([window(x, axis, 0, begin), new, window(x, axis, end, x.shape[axis] - end)], axis)
    at = torch.arange(x.shape[axis], dtype=torch.int32)
    written = (at >= begin) & (at < end) & ((at - begin) % step == 0)
    positions_read = torch.where(written, (at - begin) // step + x.shape[axis], at)
    return tfl.gather(torch.cat([x, new], axis), positions_read, axis=axis)


@register_decomp(aten.select_scatter.default)
def select_scatter(x: Tensor, new: Tensor, dim: int, index: Size) -> Tensor:
    """The index is in range, so the bounds need no clamps, and the parts' lengths provably add up."""
    axis, index = axis_of(dim, x.ndim), from_the_start(index, x.shape[dim])
    before, after = window(x, axis, 0, index), window(x, axis, index + 1, x.shape[axis] - index - 1)
    return torch.cat([before, new.to(x.dtype).unsqueeze(axis), after], axis)
