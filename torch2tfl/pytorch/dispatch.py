"""Calls of PyTorch's operators: their arguments by name, and making one that export does not see."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were given. Defaults are left out."""
    return {**dict(zip((one.name for one in op._schema.arguments), args, strict=False)), **kwargs}


@contextlib.contextmanager
def outside_export() -> Iterator[None]:
    """Operators compute on real tensors, and no mode sees them."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
