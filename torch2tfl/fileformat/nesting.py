"""How deep graphs may nest, and room on Python's stack for following them."""

import contextlib
import sys
from collections.abc import Iterator

MAX_NESTING = 512  # graphs within graphs, with the outermost
_FRAMES = 16  # for each of them, in the stage that takes the most


@contextlib.contextmanager
def room_for_nesting() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 1000 + _FRAMES * MAX_NESTING))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
