"""The observers and fake quantizers of a model that is prepared for quantization, and not yet converted."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.pytorch.ao.grid import Grid


def fake_quantizers_of(module: torch.nn.Module) -> list[tuple[str, Any]]:
    return _instances(module, "fake_quantize", "FakeQuantize")


def freeze_observers(module: torch.nn.Module) -> None:
    """Each fake quantizer rounds with the scale that it has now, and no observer looks at its input."""
    for path, one in fake_quantizers_of(module):
        if not one.fake_quant_enabled.item():
            vars(one)["forward"] = _unchanged
            continue
        if _is_observing(one) and not one.activation_post_process.min_val.isfinite().any():
            raise ConversionError(f"{path} has seen no data, and has no scale. Train or calibrate the model first.")
        observer = one.activation_post_process
        limits = observer.quant_min, observer.quant_max
        if one.is_per_channel:
            vars(one)["forward"] = functools.partial(_per_channel, one, *limits)
        else:
            vars(one)["forward"] = functools.partial(_per_tensor, one.scale.item(), int(one.zero_point.item()), *limits)
    for _, one in _instances(module, "observer", "ObserverBase"):
        vars(one)["forward"] = _unchanged


def observer_notices(module: torch.nn.Module) -> list[str]:
    if not any(_is_observing(one) for _, one in fake_quantizers_of(module)):
        return []
    return [
        "The model's observers are on, so its scales move with every call. The file keeps the present ones. "
        "To fix them in PyTorch too, call model.apply(torch.ao.quantization.disable_observer)."
    ]


def _instances(module: torch.nn.Module, source: str, name: str) -> list[tuple[str, Any]]:
    kind = getattr(sys.modules.get(f"torch.ao.quantization.{source}"), name, ())
    return [(path, one) for path, one in module.named_modules() if isinstance(one, kind)]


def _is_observing(quantizer: Any) -> bool:
    has_range = hasattr(quantizer.activation_post_process, "min_val")
    return has_range and bool(quantizer.observer_enabled.item() and quantizer.fake_quant_enabled.item())


def _unchanged(x: Tensor) -> Tensor:
    return x


def _per_channel(quantizer: Any, low: int, high: int, x: Tensor) -> Tensor:
    scale, zero_point = quantizer.scale, quantizer.zero_point
    return torch.fake_quantize_per_channel_affine(x, scale, zero_point, quantizer.ch_axis, low, high)


def _per_tensor(scale: float, zero_point: int, low: int, high: int, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return x
    dtype = torch.qint8 if low < 0 else torch.quint8
    limits = torch.iinfo(dtype)
    if low < limits.min or high > limits.max:
        return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, low, high)
    # The kernels saturate only at the ends of the dtype.
    x = x.clamp(min=(low - zero_point) * scale) if low > limits.min else x
    x = x.clamp(max=(high - zero_point) * scale) if high < limits.max else x
    return Grid(scale, zero_point, dtype).rounded(x)
