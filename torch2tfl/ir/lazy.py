"""`torch`, imported on first use, so that the operators' declared facts can be read without loading it."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Symbol", "Tensor", "torch"]


class _Torch:
    def __getattr__(self, name: str) -> Any:
        attribute = getattr(importlib.import_module("torch"), name)
        setattr(self, name, attribute)
        return attribute


if TYPE_CHECKING:
    import torch
    from sympy import Symbol
    from torch import Tensor
else:
    torch, Symbol, Tensor = _Torch(), Any, Any  # the last two serve only in annotations
