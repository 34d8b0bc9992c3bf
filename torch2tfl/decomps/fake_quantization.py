"""The rounding that quantization-aware training leaves in a model, computed in floats."""

import torch
from torch import Tensor

from torch2tfl.decomps.indexing import along
from torch2tfl.decomps.operands import Operand, as_tensor, axis_of
from torch2tfl.decomps.registry import aten, register_decomp


@register_decomp(aten.fake_quantize_per_tensor_affine_cachemask.default)
def rounded(x: Tensor, scale: Operand, zero_point: Operand, low: int, high: int) -> tuple[Tensor, Tensor]:
    """Also says which elements were in range. PyTorch multiplies by the inverse, which decides ties."""
    scale = as_tensor(scale, torch.float32)
    steps = (x * scale.reciprocal()).round() + zero_point
    return (steps.clamp(low, high) - zero_point) * scale, (steps >= low) & (steps <= high)


@register_decomp(aten.fake_quantize_per_tensor_affine.tensor_qparams)
def per_tensor(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    return rounded(x, scale.view(()), zero_point.view(()), low, high)[0]


@register_decomp(aten.fake_quantize_per_channel_affine.default)
def per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, dim: int, low: int, high: int) -> Tensor:
    scale, zero_point = (along(vector, axis_of(dim, x.ndim), x.ndim) for vector in (scale, zero_point))
    if zero_point.is_floating_point():
        return ((x * scale.reciprocal() + zero_point).round().clamp(low, high) - zero_point) * scale
    return rounded(x, scale, zero_point, low, high)[0]
