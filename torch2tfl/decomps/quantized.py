"""The quantize and dequantize operators of torchao's PT2E flow. Those on weights are folded like any constant."""

from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.registry import register_by_name
from torch2tfl.decomps.tracing.tensor import value_of, wrap
from torch2tfl.errors import Unsupported
from torch2tfl.ops import tfl
from torch2tfl.ops.quantized import fake_quantize

_OFFSETS = {torch.int8: 0, torch.uint8: 128, torch.int16: 0}  # to the signed integers that the kernels take


@register_by_name("quantized_decomposed::quantize_per_tensor")
def quantize(x: Tensor, scale: float, zero_point: int, low: int, high: int, dtype: torch.dtype) -> Tensor:
    if dtype not in _OFFSETS or (dtype == torch.int16 and zero_point):
        raise Unsupported("TFLite's activations are int8, uint8, or int16 with zero point 0. Quantize to one of those.")
    limits = torch.iinfo(dtype)
    if high - low < limits.max - limits.min - 1:  # the kernels saturate only at the ends of the dtype
        x = x.clamp((low - zero_point) * scale, (high - zero_point) * scale)
    snapped = fake_quantize(x, scale=scale, zero_point=zero_point - _OFFSETS[dtype], bits=limits.bits)
    return tfl.cast(tfl.round(tfl.add(tfl.div(snapped, scale), zero_point)), dtype=dtype)


@register_by_name("quantized_decomposed::dequantize_per_tensor")
def dequantize(q: Tensor, scale: float, zero_point: int, *_: Any, **__: Any) -> Tensor:
    """Straight after `quantize` with the same numbers, this is the value that it snapped."""
    value = value_of(q)
    for step in (tfl.cast, tfl.round, tfl.add, tfl.div):
        value = node.x if (node := value.made_by(step)) else value
    node = value.made_by(fake_quantize)
    if node and (node.scale, node.zero_point) == (scale, zero_point - _OFFSETS.get(q.dtype, 0)):
        return wrap(value)
    return (q.float() - zero_point) * scale
