"""Activation functions. Clamps are plain MAXIMUM and MINIMUM here: a later pass finds the RELUs among them."""

from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import as_tensor
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.ops import tfl


@register_decomp(aten.relu)
def relu(x: Tensor) -> Tensor:
    return tfl.relu(x) if x.is_floating_point() else x.clamp(min=0)


@register_decomp(aten.hardtanh)
def hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    if not x.dtype.is_signed:
        low = max(low, 0)
    return x.clamp(as_tensor(low, x.dtype), as_tensor(high, x.dtype))


@register_decomp(aten.leaky_relu)
def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return tfl.leaky_relu(x, alpha=slope) if slope else tfl.relu(x)


@register_decomp(aten._prelu_kernel)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return tfl.prelu(x, slope) if x.ndim else torch.where(x > 0, x, x * slope)


@register_decomp(aten.elu)
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    if alpha == input_scale == 1:
        return tfl.elu(x) * scale
    return (x.relu() + torch.expm1(x.clamp(max=0) * input_scale) * alpha) * scale


@register_decomp(aten.gelu)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return tfl.gelu(x, approximate=approximate == "tanh")


@register_decomp(aten.silu)
def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@register_decomp(aten.hardswish)
def hardswish(x: Tensor) -> Tensor:
    return tfl.hard_swish(x)


@register_decomp(aten.hardsigmoid)
def hardsigmoid(x: Tensor) -> Tensor:
    return tfl.relu6(x + 3) * (1 / 6)


@register_decomp(aten.softplus)
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = x * beta
    smooth = (scaled.relu() + torch.log1p((-scaled.abs()).exp())) / beta
    return smooth if threshold >= 17 else torch.where(scaled > threshold, x, smooth)  # from 17 on, float32 has x itself


def _along(op: Any, x: Tensor, dim: int, dtype: Any) -> Tensor:
    x = x.to(dtype) if isinstance(dtype, torch.dtype) else x
    return op(x.movedim(dim, -1)).movedim(-1, dim) if x.ndim else op(x[None])[0]


@register_decomp(aten.softmax.int, aten._softmax.default)
def softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _along(tfl.softmax, x, dim, dtype)


@register_decomp(aten.log_softmax.int, aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _along(tfl.log_softmax, x, dim, dtype)
