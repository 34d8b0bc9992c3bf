"""Convert PyTorch models to `.tflite` files. The public names are imported on first use, as torch is slow to load."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch2tfl.api import check, convert, verify
    from torch2tfl.decomps import register_decomp
    from torch2tfl.errors import ConversionError
    from torch2tfl.model import load
    from torch2tfl.options import Quantization, Task

__all__ = ["ConversionError", "Quantization", "Task", "check", "convert", "load", "register_decomp", "verify"]

_HOMES = dict.fromkeys(("check", "convert", "verify"), "api") | {"load": "model", "register_decomp": "decomps"}
_HOMES |= {"ConversionError": "errors", "Quantization": "options", "Task": "options"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name == "decomps":
        return importlib.import_module(f"{__name__}.decomps")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
