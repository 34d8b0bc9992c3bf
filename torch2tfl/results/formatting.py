"""Figures as text, and records as JSON."""

import dataclasses
import math
from typing import Any

BAR_WIDTH = 24


def size_text(count: int) -> str:
    units = ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"))
    return next((f"{count / step:.1f} {unit}" for step, unit in units if count >= step), f"{count} B")


def to_json(value: object) -> Any:
    """A record as JSON can hold it. A field whose default is None is left out while it is None."""
    if dataclasses.is_dataclass(value):
        fields = ((one, getattr(value, one.name)) for one in dataclasses.fields(value))
        return {one.name: to_json(x) for one, x in fields if not (x is None and one.default is None)}
    if isinstance(value, dict):
        return {key: to_json(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def progress_text(label: str, done: int, total: int) -> str:
    """Without a total, the count alone; without either, the label."""
    if not total:
        return f"{label} {done}" if done else label
    return f"{label} [{'#' * (BAR_WIDTH * done // total):{BAR_WIDTH}}] {done}/{total}"
