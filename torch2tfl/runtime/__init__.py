"""Running a file in LiteRT. It loads without torch.

The names are imported on first use, so that a worker process, which needs few of them, is ready in half the time.
"""

from typing import TYPE_CHECKING

from torch2tfl.overheads import on_first_use

if TYPE_CHECKING:
    from torch2tfl.runtime.entries import Entry, Port, entries_of
    from torch2tfl.runtime.local_session import LocalSession, default_threads
    from torch2tfl.runtime.model_file import ModelFile
    from torch2tfl.runtime.runner import Runner
    from torch2tfl.runtime.session import Session
    from torch2tfl.runtime.worker import Crashed, Isolated, start_worker
else:
    __getattr__ = on_first_use(
        __name__,
        entries=["Entry", "Port", "entries_of"],
        local_session=["LocalSession", "default_threads"],
        model_file=["ModelFile"],
        runner=["Runner"],
        session=["Session"],
        worker=["Crashed", "Isolated", "start_worker"],
    )
