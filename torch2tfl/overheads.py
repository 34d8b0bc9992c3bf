"""Keeping two of Python's own costs out of a conversion: importing what it never uses, and collecting garbage."""

import contextlib
import gc
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

YOUNG_OBJECTS = 50_000  # between collections
_BETWEEN_FULL = 1000  # collections of the middle generation, so that one which is nearly due waits


def on_first_use(package: str, **names: Sequence[str]) -> Callable[[str], Any]:
    """A package's `__getattr__`, which offers these names of each of its modules."""
    homes = {name: f"{package}.{module}" for module, some in names.items() for name in some}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name]), name)

    return find


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Importing and exporting make many objects that last, and so set off searches through all of PyTorch's."""
    usual = gc.get_threshold()
    with contextlib.ExitStack() as stack:
        if 0 < usual[0] < YOUNG_OBJECTS:  # else the caller, or another thread, has seen to it
            stack.callback(gc.set_threshold, *usual)
            stack.callback(gc.collect, 0)  # or the next allocation would start one, of whichever generation is due
            gc.set_threshold(YOUNG_OBJECTS, usual[1], max(usual[2], _BETWEEN_FULL))
        yield
