"""Showing on a terminal how far a long job has come, and keeping what others print off standard output."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from torch2tfl.results import progress_text


@contextlib.contextmanager
def working() -> Iterator[Callable[[str, int, int], None]]:
    """Keeps what the model's code prints off standard output, and yields a function that shows the current stage."""
    with contextlib.ExitStack() as stack:
        # Native code and child processes write to the descriptor, past sys.stdout.
        original = os.dup(1)
        stack.callback(os.close, original)
        stack.callback(os.dup2, original, 1)
        stack.callback(sys.stdout.flush)
        os.dup2(2, 1)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        if not sys.stderr.isatty():
            yield lambda *_: None
            return
        from rich.console import Console
        from rich.text import Text

        terminal = Console(file=sys.stderr)
        # No spinner while the model loads: its code may print, prompt, or draw a download's progress bar.
        terminal.print("loading the model", style="dim")
        status = terminal.status("", spinner="line" if terminal.options.ascii_only else "dots")
        stack.callback(status.stop)

        def show(label: str, done: int, total: int) -> None:
            status.update(Text(progress_text(label, done, total)))
            status.start()

        yield show
