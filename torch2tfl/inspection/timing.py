"""Timing a file in a process of its own, as a damaged one can crash the interpreter or never return."""

import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch2tfl.results.description import Timing

PATIENCE, MOST_PATIENCE = 30.0, 900.0  # seconds; the first grows with the file and its work
# With this process's import path, so that no file in the working folder stands in for a module.
_CHILD = (
    "import sys; sys.path[:] = sys.argv[3:]; from torch2tfl.inspection.timing_process import main; main(*sys.argv[1:3])"
)


def timings(path: Path, macs: dict[str, int]) -> dict[str, Timing]:
    """By signature."""
    seconds = min(PATIENCE + 2 * (len(macs) - 1) + path.stat().st_size / 1e7 + sum(macs.values()) / 5e8, MOST_PATIENCE)
    found: dict[str, dict[str, Any]] = {name: {"median_ms": None, "runs": 0, "outside_xnnpack": None} for name in macs}
    with tempfile.TemporaryDirectory(prefix="torch2tfl-") as folder:
        results = Path(folder, "results")
        results.touch()
        failure = _run([sys.executable, "-c", _CHILD, str(path), str(results), *sys.path], seconds)
        for line in results.read_text().split("\n")[:-1]:  # a crash may cut the last short
            name, figures = json.loads(line)
            found[name] |= figures
    for figures in found.values():
        figures.setdefault("error", failure if None in figures.values() else None)
    return {name: Timing(**figures) for name, figures in found.items()}


def _run(command: list[str], seconds: float) -> str | None:
    """Why it failed, if it did."""
    quiet = subprocess.DEVNULL
    try:
        status = subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"the interpreter was stopped after {seconds:.0f} seconds"
    if status:
        return f"the interpreter crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
    return None
