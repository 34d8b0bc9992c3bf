"""Convert PyTorch models to `.tflite` files. The public names are imported on first use, as torch is slow to load."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch2tfl.api import check, convert, verify
    from torch2tfl.decomps import register_decomp
    from torch2tfl.errors import ConversionError
    from torch2tfl.model import load
    from torch2tfl.quantize import Quantization

__all__ = ["ConversionError", "Quantization", "check", "convert", "load", "register_decomp", "verify"]

_HOMES = {
    "ConversionError": "errors",
    "Quantization": "quantize",
    "check": "api",
    "convert": "api",
    "load": "model",
    "register_decomp": "decomps",
    "verify": "api",
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name == "decomps":
            return importlib.import_module(f"{__name__}.decomps")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `verify` would otherwise hide the function of that name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return list(__all__)


sys.modules[__name__].__class__ = _Package
