"""Reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import axes_of, axis_of
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.ir.sizes import Size, is_one, numel, static
from torch2tfl.ops import tfl

Dims = int | Sequence[int] | None


def _reduce(op: Any, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    axes = axes_of(dims, x.ndim)
    y = op(x, axes=axes) if axes else x
    return y if keepdim else y.view([size for axis, size in enumerate(x.shape) if axis not in axes])


def _accumulator(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


@register_decomp(aten.sum)
def sum_(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce(tfl.sum, _accumulator(x, dtype), dims, keepdim)


@register_decomp(aten.sum_to_size.default)
def sum_to_size(x: Tensor, shape: Sequence[Size]) -> Tensor:
    if static(*x.shape, *shape):
        return NotImplemented
    extra = x.ndim - len(shape)
    axes = [a for a, size in enumerate(x.shape) if a < extra or (is_one(shape[a - extra]) and not is_one(size))]
    return x.sum(axes, keepdim=True).view(shape) if axes else x


@register_decomp(aten.prod)
def prod(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce(tfl.reduce_prod, _accumulator(x, dtype), dims, keepdim)


@register_decomp(aten.mean)
def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce(tfl.mean, x.to(dtype or x.dtype), dims, keepdim)


@register_decomp(aten.amax, aten.max.default)
def amax(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduce(tfl.reduce_max, x, dims, keepdim)


@register_decomp(aten.amin, aten.min.default)
def amin(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduce(tfl.reduce_min, x, dims, keepdim)


def _truth(op: Any) -> Callable[..., Tensor]:
    def rule(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        result = x.bool() if dims == [] else _reduce(op, x.bool(), dims, keepdim)
        return result.to(torch.uint8) if x.dtype == torch.uint8 else result

    return rule


def _position(op: Any) -> Callable[..., Tensor]:
    def rule(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if x.is_floating_point():  # in PyTorch NaN wins, while the kernel may skip it
            x = x.masked_fill(x.isnan(), torch.inf if op is tfl.arg_max else -torch.inf)
        axes = axes_of(dim, x.ndim)
        found = op(x.flatten(), axis=0) if dim is None or not x.ndim else op(x, axis=axis_of(dim, x.ndim))
        return found.long().view([1 if a in axes else n for a, n in enumerate(x.shape) if keepdim or a not in axes])

    return rule


register_decomp(aten.any, aten._is_any_true)(_truth(tfl.reduce_any))
register_decomp(aten.all, aten._is_all_true)(_truth(tfl.reduce_all))
register_decomp(aten.argmax)(_position(tfl.arg_max))
register_decomp(aten.argmin)(_position(tfl.arg_min))


@register_decomp(aten.max.dim)
def max_dim(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amax(dim, keepdim), x.argmax(dim, keepdim)


@register_decomp(aten.min.dim)
def min_dim(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), x.argmin(dim, keepdim)


@register_decomp(aten.var_mean.correction)
def var_mean(x: Tensor, dims: Dims = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """In two passes, which keeps its precision far from zero."""
    count = numel([x.shape[axis] for axis in axes_of(dims, x.ndim)])
    centre = mean(x, dims, keepdim=True)
    freedom = (torch.scalar_tensor(count) - (1 if correction is None else correction)).clamp(min=0)
    variance = mean((x - centre).square(), dims, keepdim)
    if correction != 0:  # with no freedom, the quotient is an infinity that a kernel would clamp
        variance = variance * (count / freedom) if static(count) else variance * count / freedom
    return variance, centre.view(variance.shape)


@register_decomp(aten.var.correction)
def var(x: Tensor, dims: Dims = None, **options: Any) -> Tensor:
    return var_mean(x, dims, **options)[0]


@register_decomp(aten.cumsum)
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = _accumulator(x, dtype)
    return tfl.cumsum(x, axis=axis_of(dim, x.ndim)) if x.ndim else x
