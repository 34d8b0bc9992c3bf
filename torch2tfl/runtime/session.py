"""The LiteRT interpreter in a worker process, where a crash is a refusal and not the end of the user's program."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat import temporary
from torch2tfl.runtime.entries import Entry
from torch2tfl.runtime.local_session import LocalSession, default_threads
from torch2tfl.runtime.worker import Isolated

IN_FLOAT16, FORCED, COMPILED = "float16", "forced float16", "compiled"  # the kernels of `float16/`


class Session:
    """Its arguments and methods are those of `LocalSession`. `kernels` may also be one of those above."""

    def __init__(self, path: Path, threads: int | None = None, kernels: str = "xnnpack", **options: Any) -> None:
        self._isolated = Isolated(_open, path.absolute(), threads or default_threads(), kernels, options)
        temporary.before_removal(path, self._isolated.release)

    def run(self, entry: Entry, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._isolated.call("run", entry, dict(inputs))

    def run_again(self, entry: Entry, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._isolated.call("run_again", entry, dict(inputs))

    def seconds_per_call(self, entry: Entry) -> float | None:
        return self._isolated.call("seconds_per_call", entry)

    def tensor(self, index: int, subgraph: int) -> np.ndarray | None:
        return self._isolated.call("tensor", index, subgraph)

    def tensors(self, indices: Sequence[int], subgraph: int) -> list[np.ndarray | None]:
        return self._isolated.call("tensors", indices, subgraph)

    def kill(self, reason: str) -> None:
        """From any thread. A call under way raises with this reason."""
        self._isolated.kill(reason)

    def close(self) -> None:
        """Optional. It raises if the interpreter crashes on being freed, as after a write out of bounds."""
        self._isolated.close()


def _open(path: Path, threads: int, kernels: str, options: dict[str, Any]) -> object:
    if kernels in (FORCED, COMPILED):
        from torch2tfl.runtime.float16.compiled_session import CompiledSession

        if options:
            raise ConversionError("LiteRT's CompiledModel does not show its tensors")
        return CompiledSession(path, threads, kernels == FORCED)
    if kernels == IN_FLOAT16:  # the only object that brings torch into a worker
        from torch2tfl.runtime.float16.session import Float16Session

        return Float16Session(path, threads, keep="experimental_preserve_all_tensors" in options)
    return LocalSession(path, threads, kernels, **options)
