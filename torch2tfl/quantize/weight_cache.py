"""Measuring weights once, however many signatures hold them."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from torch2tfl.ir import Constant

T = TypeVar("T")
_KNOWN: ContextVar[dict[Hashable, tuple[Constant, Any]]] = ContextVar("known")


@contextlib.contextmanager
def weight_cache() -> Iterator[None]:
    """For one conversion only, as the module's weights may change before the next."""
    token = _KNOWN.set({})
    try:
        yield
    finally:
        _KNOWN.reset(token)


def cached(what: Hashable, weights: Constant, measure: Callable[[], T]) -> T:
    known = _KNOWN.get({})
    if (key := (what, weights.lineage)) not in known:
        known[key] = weights, measure()  # a lineage holds only while its constant is alive
    return known[key][1]
