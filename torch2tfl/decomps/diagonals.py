"""Diagonals, triangles and sliding windows: positions that the shapes alone decide."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.indexing import positions
from torch2tfl.decomps.operands import axis_of
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.ir.sizes import Size, greatest, least, numel, same
from torch2tfl.ops import tfl


def _row_and_column(rows: Size, columns: Size) -> tuple[Tensor, Tensor]:
    return positions(rows)[:, None], positions(columns)


def _triangle(is_kept: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, offset: Size = 0) -> Tensor:
        row, column = _row_and_column(*x.shape[-2:])
        return torch.where(is_kept(column, row + offset), x, x.new_zeros(()))

    return rule


register_decomp(aten.tril.default)(_triangle(torch.le))
register_decomp(aten.triu.default)(_triangle(torch.ge))


@register_decomp(aten.eye.default, aten.eye.m)
def eye(rows: Size, columns: Size | None = None, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.eq(*_row_and_column(rows, rows if columns is None else columns)).to(dtype or torch.float32)


@register_decomp(aten.diagonal.default)
def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    rows, columns, top, left = x.shape[first], x.shape[second], max(-offset, 0), max(offset, 0)
    steps = positions(greatest(least(rows - top, columns - left), 0))
    matrices = x.movedim((first, second), (-2, -1)).flatten(-2)
    return tfl.gather(matrices, steps * (columns + 1) + (top * columns + left), axis=x.ndim - 2)


@register_decomp(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, new: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    matrices = x.movedim((first, second), (-2, -1))
    row, column = _row_and_column(*matrices.shape[-2:])
    before = [0] * (new.ndim - 1) + [max(offset, 0)]
    after = [0] * (new.ndim - 1) + [greatest(x.shape[second] - before[-1] - new.shape[-1], 0)]
    by_column = tfl.pad(new.to(x.dtype), before=before, after=after)[..., None, : x.shape[second]]
    return torch.where(column == row + offset, by_column, matrices).movedim((-2, -1), (first, second))


@register_decomp(aten.diag_embed.default)
def diag_embed(x: Tensor, offset: int = 0, first: int = -2, second: int = -1) -> Tensor:
    side = x.shape[-1] + abs(offset)
    matrices = diagonal_scatter(x.new_zeros(*x.shape[:-1], side, side), x, offset, -2, -1)
    return matrices.movedim((-2, -1), (first, second))


@register_decomp(aten.trace.default)
def trace(x: Tensor) -> Tensor:
    return x.diagonal().sum()


@register_decomp(aten.unfold.default)
def unfold(x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    if not x.ndim:
        return x.view(1)[:size]
    axis = axis_of(dim, x.ndim)
    count = (x.shape[axis] - size) // step + 1
    if same(size, step):
        return x.narrow(axis, 0, count * size).unflatten(axis, (count, size)).movedim(axis + 1, -1)
    window, within = _row_and_column(count, size)
    return tfl.gather(x, window * step + within, axis=axis).movedim(axis + 1, -1)


@register_decomp(aten.as_strided_scatter.default)
def as_strided_scatter(x: Tensor, new: Tensor, shape: Sequence[Size], *layout: Any) -> Tensor:
    return x.put(positions(numel(x.shape)).as_strided(shape, *layout), new)


# The tracer gives every result that is not a view a memory of its own.
_VIEWS = """as_strided diagonal expand narrow permute select slice split split_with_sizes squeeze t transpose unbind
unfold unsqueeze"""
for _name in _VIEWS.split():
    _view = getattr(aten, _name)
    register_decomp(getattr(aten, f"{_name}_copy"))(lambda *args, _op=_view, **_: _op(*args))
