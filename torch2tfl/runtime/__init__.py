"""Running a file in LiteRT. It loads without torch.

The names are imported on first use, so that a worker process, which needs few of them, is ready in half the time.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch2tfl.runtime.entries import Entry, Port, entries_of
    from torch2tfl.runtime.local_session import LocalSession, default_threads
    from torch2tfl.runtime.model_file import ModelFile
    from torch2tfl.runtime.runner import Runner
    from torch2tfl.runtime.session import Session
    from torch2tfl.runtime.worker import Crashed, Isolated, start_worker
else:
    _NAMES = {
        "entries": ("Entry", "Port", "entries_of"),
        "local_session": ("LocalSession", "default_threads"),
        "model_file": ("ModelFile",),
        "runner": ("Runner",),
        "session": ("Session",),
        "worker": ("Crashed", "Isolated", "start_worker"),
    }

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
