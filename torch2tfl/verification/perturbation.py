"""Rounding errors made on purpose, to show which of PyTorch's own results hang on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

JITTER = 1e-5  # well above float32 rounding, which adds up over a layer's sums, and far below any real fault
_NORMS = {"instance_norm", "group_norm", "layer_norm", "native_group_norm", "native_layer_norm"}


class Jitter(TorchFunctionMode):
    """Errs one way for the number n, and the opposite way for -n.

    As a mode, it errs within the model where moving its weights and inputs would not show the rounding: a norm of equal
    values magnifies the error of their mean, and the phase of a negative real number is either pi or -pi.
    """

    def __init__(self, number: int, size: float = JITTER) -> None:
        super().__init__()
        self._generator, self._size = torch.Generator().manual_seed(abs(number)), size if number > 0 else -size

    def moved(self, x: Tensor, evenly: bool = False) -> Tensor:
        """Round numbers carry no rounding error, and code relies on that: floor(3.0) is 3."""
        if not x.is_floating_point() or x.layout != torch.strided:
            return x
        noise = self._noise(x).sign() * JITTER if evenly else self._noise(x)
        return x * (1 + noise * ((x * 256).frac() != 0))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if first is not None and name in _NORMS:
            args = (self.moved(first, evenly=True), *args[1:])
        elif first is not None and name == "angle" and first.is_complex():
            args = (torch.complex(first.real, self._off_the_cut(first.imag, first.real)), *args[1:])
        elif name in ("atan2", "arctan2") and len(args) == 2 and args[0].is_floating_point():
            args = (self._off_the_cut(*torch.broadcast_tensors(*args)), args[1])
        result = func(*args, **(kwargs or {}))
        return self.moved(result, evenly=True) if name == "mean" and isinstance(result, Tensor) else result

    def _off_the_cut(self, imaginary: Tensor, real: Tensor) -> Tensor:
        reach = torch.hypot(imaginary, real.to(imaginary.dtype)).nan_to_num(0, 0, 0).square().mean().sqrt()
        on_it = (imaginary.abs() < JITTER * reach) & (real < 0)
        return torch.where(on_it, self._noise(imaginary).sign() * (imaginary.abs() + 1e-30), imaginary)

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator) * self._size
