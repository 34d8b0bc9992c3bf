"""Calls of PyTorch's operators: their arguments by name, and making one that export does not see."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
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


def map_arguments(
    function: Callable[[Any], Any], args: Any, kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Of an operator, whose lists hold no lists. That makes it much faster than `tree_map`."""

    def apply(x: Any) -> Any:
        return list(map(function, x)) if isinstance(x, (list, tuple)) else function(x)

    return list(map(apply, args)), {name: apply(x) for name, x in kwargs.items()}
