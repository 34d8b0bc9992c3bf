"""Timing a file in a worker process, as a damaged one can crash the interpreter or never return."""

import itertools
import threading
from pathlib import Path

from torch2tfl.fileformat import temporary
from torch2tfl.inspection.timing_process import Figures, Stopwatch
from torch2tfl.results.description import Timing
from torch2tfl.runtime import Crashed, Isolated

PATIENCE, MOST_PATIENCE = 30.0, 900.0  # seconds; the first grows with the file and its work


def timings(path: Path, macs: dict[str, int]) -> dict[str, Timing]:
    """By signature."""
    seconds = min(PATIENCE + 2 * (len(macs) - 1) + path.stat().st_size / 1e7 + sum(macs.values()) / 5e8, MOST_PATIENCE)
    found: dict[str, Figures] = {name: {"median_ms": None, "runs": 0, "outside_xnnpack": None} for name in macs}
    failure = None
    with temporary.folder() as folder:
        try:
            _measure(Isolated(Stopwatch, path.absolute(), folder / "copy.tflite"), found, seconds)
        except Crashed as error:
            failure = error.summary
    for figures in found.values():
        figures.setdefault("error", failure if None in figures.values() else None)
    return {name: Timing(**figures) for name, figures in found.items()}


def _measure(stopwatch: Isolated, found: dict[str, Figures], seconds: float) -> None:
    """Each figure is noted at once, as the next step may be the worker's last."""
    timer = threading.Timer(seconds, stopwatch.kill, [f"the interpreter was stopped after {seconds:.0f} seconds"])
    try:
        timer.start()
        for step, name in itertools.product(("latency", "delegation"), found):
            found[name] |= stopwatch.call(step, name)
    finally:
        timer.cancel()
        stopwatch.kill("its memory is limited, so the worker serves nobody else")
