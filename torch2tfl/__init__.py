"""Convert PyTorch models to `.tflite` files. The public names are imported on first use, as torch is slow to load."""

import importlib
from typing import TYPE_CHECKING, Any

from torch2tfl.overheads import on_first_use, rare_collections

if TYPE_CHECKING:
    from torch2tfl.api import check, convert, verify
    from torch2tfl.decomps import register_decomp
    from torch2tfl.errors import ConversionError
    from torch2tfl.model import load
    from torch2tfl.options import Quantization, Task

__all__ = ["ConversionError", "Quantization", "Task", "check", "convert", "load", "register_decomp", "verify"]

_find = on_first_use(
    __name__,
    api=["check", "convert", "verify"],
    decomps=["register_decomp"],
    errors=["ConversionError"],
    model=["load"],
    options=["Quantization", "Task"],
)


def __getattr__(name: str) -> Any:
    with rare_collections():
        return importlib.import_module(f"{__name__}.decomps") if name == "decomps" else _find(name)


def __dir__() -> list[str]:
    return list(__all__)
