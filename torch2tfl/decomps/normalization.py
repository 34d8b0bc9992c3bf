"""Normalization layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.registry import aten, register_decomp

Optional = Tensor | None


def _standardized(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    """In two passes, which keeps its precision far from zero."""
    if not dims:
        return torch.zeros_like(x)
    centred = x - x.mean(list(dims), keepdim=True)
    return centred * (centred.square().mean(list(dims), keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Optional, bias: Optional) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Tensor, *vectors: Optional) -> Tensor:
    return _affine(x, *(v if v is None else v.view(-1, *[1] * (x.ndim - 2)) for v in vectors))


def _with_statistics(x: Tensor, weight: Optional, bias: Optional, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    scale = _affine((variance + eps).rsqrt(), weight, None)
    return _by_channel(x, scale, _affine(-mean, scale, bias))


@register_decomp(aten.batch_norm.default)
def batch_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Any,
    variance: Any,
    training: bool,
    _: float,
    eps: float,
    *__: Any,
) -> Tensor:
    if not training:
        return _with_statistics(x, weight, bias, mean, variance, eps)
    if mean is not None:  # it updates its statistics
        return NotImplemented
    return _by_channel(_standardized(x, [0, *range(2, x.ndim)], eps), weight, bias)


@register_decomp(aten.instance_norm.default)
def instance_norm(
    x: Tensor, weight: Optional, bias: Optional, mean: Any, variance: Any, own: bool, _: float, eps: float, *__: Any
) -> Tensor:
    if not own:
        return _with_statistics(x, weight, bias, mean, variance, eps)
    if mean is not None:
        return NotImplemented
    return _by_channel(_standardized(x, range(2, x.ndim), eps), weight, bias)


@register_decomp(aten.layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Optional = None, bias: Optional = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    return _affine(_standardized(x, range(x.ndim - len(shape), x.ndim), eps), weight, bias)


@register_decomp(aten.group_norm.default)
def group_norm(
    x: Tensor, groups: int, weight: Optional = None, bias: Optional = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    grouped = x.unflatten(1, (groups, -1))
    return _by_channel(_standardized(grouped, range(2, grouped.ndim), eps).flatten(1, 2), weight, bias)


@register_decomp(aten.rms_norm.default)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Optional = None, eps: float | None = None) -> Tensor:
    power = x.square().mean(list(range(x.ndim - len(shape), x.ndim)), keepdim=True)
    return _affine(x * (power + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt(), weight, None)
