"""A line of text that shows how far a long step has come."""

import contextlib
import sys
from collections.abc import Callable, Iterator

WIDTH = 24


def bar(label: str, done: int, total: int) -> str:
    """Without a total, the count alone; without either, the label."""
    if not total:
        return f"{label} {done}" if done else label
    return f"{label} [{'#' * (WIDTH * done // total):{WIDTH}}] {done}/{total}"


@contextlib.contextmanager
def on_terminal(wanted: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that shows one line in place of the last, if standard error is a terminal."""

    def show(text: str) -> None:
        if wanted and sys.stderr and sys.stderr.isatty():
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")
