"""The values that a quantized tensor can hold."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch2tfl.ops import tfl

_OFFSETS = {torch.qint8: 0, torch.quint8: 128}  # to the signed integers that the kernels take


@dataclass(frozen=True)
class Grid:
    scale: float
    zero_point: int
    dtype: torch.dtype

    def rounded(self, x: Tensor) -> Tensor:
        if self.dtype in _OFFSETS:
            return tfl.fake_quantize(x, scale=self.scale, zero_point=self.zero_point - _OFFSETS[self.dtype], bits=8)
        limits = torch.iinfo(self.dtype)
        return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero_point, limits.min, limits.max)
