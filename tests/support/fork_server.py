"""Calling a runtime that may crash, or that needs an environment of its own.

This file is also the server's program. It imports one module of `workers/`, then forks for each call.
"""

import atexit
import functools
import io
import os
import pickle
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


class Failed(Exception):
    """The runtime raised, or died. `log` is what it printed."""

    def __init__(self, reason, log):
        super().__init__(reason)
        self.log = log


def call(python, worker, *args, seconds=900, **variables):
    """The worker's `run(*args)` in a process of its own, and what it printed. A hang ends after `seconds`."""
    server = _server(python, worker, **variables)
    server.stdin.write(_dumps((args, seconds)))
    server.stdin.flush()
    answer, log = _Unpickler(server.stdout).load()
    result, failure = _Unpickler(io.BytesIO(answer)).load()
    if failure is not None:
        raise Failed(failure, log)
    return result, log


@functools.cache
def _server(python, worker, **variables):
    command, pipe = [python, __file__, worker], subprocess.PIPE
    server = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | variables)
    atexit.register(server.communicate)
    return server


class _Pickler(pickle.Pickler):
    """NumPy 1 cannot read NumPy 2's pickles."""

    def persistent_id(self, x):
        return (x.tobytes(), x.dtype.name, x.shape) if isinstance(x, np.ndarray | np.generic) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, parts):
        return np.frombuffer(parts[0], parts[1]).reshape(parts[2]).copy()


def _dumps(value):
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def _in_child(run, args, seconds):
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        if not (child := os.fork()):
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            signal.alarm(seconds)
            try:
                answer.write(_dumps((run(*args), None)))
            except Exception as error:
                answer.write(_dumps((None, str(error))))
            answer.flush()
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        answer.seek(0)
        log.seek(0)
        died = _dumps((None, f"died of signal {-status}"))
        return died if status else answer.read(), log.read().decode(errors="replace")


if __name__ == "__main__":
    del sys.path[0]  # the modules beside this one must not hide the runtime's own
    function = runpy.run_path(str(Path(__file__).with_name("workers") / f"{sys.argv[1]}.py"))["run"]
    while sys.stdin.buffer.peek(1):
        sys.stdout.buffer.write(_dumps(_in_child(function, *_Unpickler(sys.stdin.buffer).load())))
        sys.stdout.buffer.flush()
