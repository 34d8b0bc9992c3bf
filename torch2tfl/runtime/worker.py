"""Objects that live in another process, because LiteRT aborts on some files, and never returns on others.

A worker is a new Python process without torch, which holds one object at a time. It takes a moment to start, so it is
started ahead of need, and kept for the next object. Requests and answers are pickles on its standard input and output.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch2tfl.errors import ConversionError, one_line
from torch2tfl.fileformat import temporary

MOST_IDLE = 2
GREETING = b"torch2tfl worker\n"  # ends whatever Python's start-up files have printed
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from torch2tfl.runtime.worker_process import serve; serve(sys.argv[1])"
)
# Taken now, before a model's folder comes first, where a file might stand in for a module.
_IMPORT_PATH = [os.path.abspath(entry) for entry in sys.path]


class Crashed(ConversionError):
    """The worker is gone, and its object with it."""


class Isolated:
    """`make(*args)` in a worker. `make`, and all arguments and results, must unpickle without torch."""

    def __init__(self, make: Callable[..., object], *args: Any) -> None:
        while True:
            worker = _take()
            try:
                worker.ask("make", make, args)
                break
            except Crashed:
                if worker.requests == 1:  # else it may have died while idle, or of what an earlier file did
                    raise
            except BaseException:
                _give_back(worker)
                raise
        self._worker = worker
        self.release = weakref.finalize(self, _give_back, worker)

    def call(self, method: str, *args: Any) -> Any:
        if not self.release.alive:
            raise ConversionError("the interpreter has been closed")
        return self._worker.ask("call", method, args)

    def close(self) -> None:
        """Unlike `release`, it raises if the worker dies of it: a corrupt heap often shows only when it is freed."""
        try:
            if self.release.alive and not self._worker.death:
                self._worker.ask("drop")
        finally:
            self.release()

    def kill(self, reason: str) -> None:
        """From any thread. A call under way raises with this reason."""
        if self.release.alive:
            self._worker.kill(reason)


def start_worker() -> None:
    """Returns at once. It has a worker get ready while this process does something else."""
    if not _idle:
        with contextlib.suppress(ConversionError):  # it is raised again when the worker is needed
            _idle.append(_Worker())


class _Worker:
    def __init__(self) -> None:
        self.requests, self.death = 0, ""
        self.busy = threading.Lock()
        try:
            self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, temporary.prefix(), *_IMPORT_PATH],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=os.path.abspath(os.sep),  # Windows cannot delete a process's working folder
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # NumPy only carries arrays there
                start_new_session=True,  # Ctrl-C is for this process to handle
            )
        except OSError as error:
            raise ConversionError(f"cannot start a process for the interpreter: {error}") from error
        self._requests: Any = self._process.stdin
        self._answers: Any = self._process.stdout
        _living.add(self)

    def ask(self, *request: Any) -> Any:
        with self.busy:
            if self.death:
                raise Crashed(self.death)
            self.requests += 1
            try:
                while self.requests == 1 and (line := self._answers.readline()) and not line.endswith(GREETING):
                    pass
                pickle.dump(request, self._requests, protocol=5)
                self._requests.flush()
                result, error = pickle.load(self._answers)
            except (EOFError, OSError, pickle.UnpicklingError):
                self.kill(self._cause_of_death())
                raise Crashed(self.death) from None
            except BaseException:  # such as Ctrl-C: the answer would be taken for that of the next request
                self.kill("the interpreter was interrupted")
                raise
        if error:
            raise error
        return result

    def kill(self, reason: str) -> None:
        self.death = self.death or reason
        self._process.kill()
        self._process.wait()

    def discard(self) -> None:
        self.kill("the interpreter has been closed")
        self._close_files()

    def disown(self) -> None:
        """In a forked child, whose copy of the pipe would keep the worker from noticing its parent's end."""
        self.death, self.busy = "the interpreter belongs to the process that this one was forked from", threading.Lock()
        self._process.returncode = 0
        self._close_files()

    def _close_files(self) -> None:
        """Past the buffers, so that no half of a request is sent."""
        _living.discard(self)
        for file in (self._requests.raw, self._answers.raw, self._log):
            file.close()

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 300, 0))
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        said = "" if last_words.startswith("INFO: ") else one_line(last_words)
        return f"the interpreter crashed ({how}){f': {said}' if said else ''}"


_idle: list[_Worker] = []  # without a lock, as the garbage collector may give a worker back at any point
_living: set[_Worker] = set()


def _take() -> _Worker:
    try:
        return _idle.pop()
    except IndexError:
        return _Worker()


def _give_back(worker: _Worker) -> None:
    """Afterwards the worker has no file open."""
    if worker.busy.locked():  # by a thread that is still running at exit
        worker.kill("the interpreter has been closed")
        return
    try:
        worker.ask("drop")
    except Crashed:
        worker.discard()
    else:
        _idle.append(worker) if len(_idle) < MOST_IDLE else worker.discard()


@atexit.register
def _end_all() -> None:
    for worker in list(_living):
        worker.kill("the process is ending") if worker.busy.locked() else worker.discard()


def _disown_all() -> None:
    _idle.clear()
    for worker in list(_living):
        worker.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
