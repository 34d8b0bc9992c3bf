"""This process's temporary files and folders.

Windows cannot delete a file that is open or mapped, so whoever keeps one so says here how to let go of it.
"""

import atexit
import contextlib
import glob
import os
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

_TOKEN = secrets.token_hex(4)
_releases: dict[Path, list[Callable[[], object]]] = {}  # has a key for each path that is ours
_overdue: set[Path] = set()


def prefix() -> str:
    """How the paths begin that this process, and no other, has in the temporary folder."""
    return os.path.join(tempfile.gettempdir(), f"torch2tfl-{_TOKEN}-{os.getpid()}-")


def new_file(suffix: str) -> Path:
    """It lasts until `remove`, or the end of the process."""
    path = _claim(Path(f"{prefix()}{secrets.token_hex(8)}{suffix}"))
    path.touch(0o600, exist_ok=False)
    return path


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    with owning(Path(f"{prefix()}{secrets.token_hex(8)}")) as path:
        path.mkdir(0o700)
        yield path


@contextlib.contextmanager
def owning(path: Path) -> Iterator[Path]:
    """Whatever is at `path` at the end is removed."""
    try:
        yield _claim(path)
    finally:
        remove(path)


def before_removal(path: Path, release: Callable[[], object]) -> None:
    """`release` closes the file, and may be called again. Nothing is noted for a path that is not temporary."""
    _releases.get(path, []).append(release)


def remove(path: Path) -> None:
    """A file that is still in use is tried again with the next one, and at exit."""
    for one in (path, *_overdue):
        try:
            for release in _releases.get(one, ()):
                release()
            if one in _releases:  # a forked child leaves its parent's files alone
                _delete(one)
        except (BufferError, OSError):
            _overdue.add(one)
        else:
            _overdue.discard(one)
            _releases.pop(one, None)


def remove_orphans(their_prefix: str) -> None:
    """For a process that has ended without the chance."""
    for name in glob.glob(f"{glob.escape(their_prefix)}*"):
        with contextlib.suppress(OSError):
            _delete(Path(name))


@contextlib.contextmanager
def removed_on_sigterm() -> Iterator[None]:
    """The signal still ends the process at once. A program with a handler of its own keeps it."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _terminate(number: int, _: object) -> None:
    for path in list(_releases):
        with contextlib.suppress(OSError):
            _delete(path)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container is spared the signal


def _claim(path: Path) -> Path:
    """Before the file is made, so that there is no moment at which a signal would miss it."""
    _releases[path] = []
    return path


def _delete(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@atexit.register
def _remove_all() -> None:
    for path in list(_releases):
        remove(path)
    if os.name == "posix":  # which can delete what is still mapped
        for path in list(_releases):
            with contextlib.suppress(OSError):
                _delete(path)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_releases.clear)
