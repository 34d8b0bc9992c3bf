"""The program of the process that `worker.py` starts."""

import contextlib
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from typing import IO, Any

from torch2tfl.fileformat import temporary
from torch2tfl.runtime.worker import GREETING


def serve(parents_files: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Windows, Ctrl-C reaches all processes of a console
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    importlib.import_module("torch2tfl.runtime.session")
    with contextlib.suppress(ImportError):  # it is the answer to the first request that needs it
        importlib.import_module("ai_edge_litert.interpreter")
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    listener = threading.Thread(target=_listen, args=(sys.stdin.buffer, requests, parents_files), daemon=True)
    listener.start()
    held: list[object] = []
    try:
        answers.write(GREETING)
        while True:
            answers.flush()
            pickle.dump(_answer(held, *requests.get()), answers, protocol=5)
    except BrokenPipeError:
        listener.join()


def _answer(held: list[object], verb: str, what: Any = None, args: tuple[Any, ...] = ()) -> tuple[Any, Any]:
    """A result and an exception."""
    try:
        if verb == "call":
            return getattr(held[0], what)(*args), None
        held[:] = [what(*args)] if verb == "make" else []
        return None, None
    except Exception as error:  # raised again in the parent
        traceback.clear_frames(error.__traceback__)  # which hold the interpreter, and so its file
        return None, MemoryError() if isinstance(error, MemoryError) else error


def _listen(stream: IO[bytes], requests: "queue.SimpleQueue[Any]", parents_files: str) -> None:
    """On a thread, so that the parent's end is noticed even while the interpreter is in an endless loop."""
    try:
        while True:
            requests.put(pickle.load(stream))
    except (EOFError, pickle.UnpicklingError):
        # A parent that ends in good order kills its workers first. This one was killed, and left its files.
        temporary.remove_orphans(parents_files)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
