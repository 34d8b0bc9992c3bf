"""Handing freed slabs back to the system.

glibc cannot reuse a freed slab once a small object sits in its alignment gap, and keeps such holes resident.
"""

import ctypes
import sys

EVERY = 2**22  # elements read: seldom enough to cost no time
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_since = 0


def note_reading(elements: int) -> None:
    global _since
    _since += elements
    if _trim and _since >= EVERY:
        _since = 0
        _trim(0)
