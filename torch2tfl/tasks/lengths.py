"""The one size of a text or audio file that may be dynamic."""

from collections.abc import Mapping
from typing import Any

from torch2tfl.errors import ConversionError
from torch2tfl.ir.lazy import torch
from torch2tfl.tasks.base import Given


def dynamic_length(given: Given, name: str, least: int, most: int) -> Any:
    """A `Dim` if the user made the length of the input dynamic, and else None. Its bounds are theirs, or these."""
    shapes = given.dynamic_shapes or ()
    specs = [spec for spec in (shapes.values() if isinstance(shapes, Mapping) else shapes) if spec]
    axes = [pair for spec in specs for pair in (spec.items() if isinstance(spec, Mapping) else enumerate(spec))]
    dims = [(axis, dim) for axis, dim in axes if not isinstance(dim, int | None) and dim != torch.export.Dim.STATIC]
    if not dims:
        return None
    if any(axis == 0 for axis, _ in dims):
        raise ConversionError("a file for a task takes one sample at a time: give 1 for the batch")
    low, high = (getattr(dims[0][1], bound, None) for bound in ("min", "max"))
    most = high if isinstance(high, int) and high < 2**31 else most
    return torch.export.Dim(name, min=min(max(low or 0, least), most - 1), max=most)
