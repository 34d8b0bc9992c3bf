"""`torch`, imported on first use, so that the operators' declared facts can be read without loading it."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["torch"]


class _Torch:
    def __getattr__(self, name: str) -> Any:
        attribute = getattr(importlib.import_module("torch"), name)
        setattr(self, name, attribute)
        return attribute


if TYPE_CHECKING:
    import torch
else:
    torch = _Torch()
