"""The half of `timing.py` that runs in the worker process."""

import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.reader import reading
from torch2tfl.inspection.delegation import Delegation
from torch2tfl.runtime import Entry, LocalSession, Port, entries_of

SECONDS, FEWEST_RUNS, MOST_RUNS = 1.0, 3, 200
Figures = dict[str, Any]  # some fields of a `Timing`
_FAILURES = (ConversionError, MemoryError, ImportError, OSError, TypeError, ValueError)


class Stopwatch:
    """It limits its process's memory for good. `scratch` is a path for a copy of the file."""

    def __init__(self, path: Path, scratch: Path) -> None:
        _limit_memory()
        with reading(path) as reader:
            self._entries = entries_of(reader)
            self._delegation = Delegation(reader.file(), path, reader.graphs.start, scratch)
        self._path = path
        self._session: LocalSession | None = None

    def latency(self, signature: str) -> Figures:
        try:
            self._session = self._session or LocalSession(self._path, threads=1)
            return _latency(self._session, self._entries[signature])
        except _FAILURES as error:
            return {"error": "out of memory" if isinstance(error, MemoryError) else str(error)}

    def delegation(self, signature: str) -> Figures:
        self._session = None
        try:
            return {"outside_xnnpack": self._delegation.left_out(self._entries[signature].subgraph)}
        except _FAILURES:
            return {}


def _latency(session: LocalSession, entry: Entry) -> Figures:
    # 1 is a valid mask, length, divisor and index, unless there is only one row to pick.
    try:
        session.run(entry, inputs := {port.name: _values(port, 1) for port in entry.inputs})
    except ConversionError:
        session.run(entry, inputs := {port.name: _values(port, 0) for port in entry.inputs})
    seconds: list[float] = []
    while len(seconds) < FEWEST_RUNS or (len(seconds) < MOST_RUNS and sum(seconds) < SECONDS):
        start = time.perf_counter()
        try:
            session.run(entry, inputs)
        except ConversionError:
            if not seconds:
                raise
            break  # state such as a cache has filled up
        seconds.append(time.perf_counter() - start)
    return {"median_ms": round(1e3 * statistics.median(seconds), 4), "runs": len(seconds)}


def _values(port: Port, integer: int) -> np.ndarray:
    random = np.random.default_rng(0)
    if port.dtype == "string":
        return np.full(port.example, b"a")
    if not hasattr(np, port.dtype):
        raise ConversionError(f"no values can be made for {port.name}, which is of type {port.dtype}")
    if port.dtype.startswith(("float", "complex")):
        return np.asarray(random.random(port.example, np.float32), port.dtype)
    if port.scale and port.dtype in ("int8", "uint8", "int16"):
        return np.asarray(random.integers(0, 128, port.example, np.int8), port.dtype)
    return np.full(port.example, integer, port.dtype)


def _limit_memory() -> None:
    """A small file can ask for any amount. An allocation should fail before the machine runs out."""
    if sys.platform == "linux":
        import resource

        most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or soft > most:
            resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
