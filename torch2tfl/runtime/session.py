"""The LiteRT interpreter."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.runtime.entries import Entry

RESOLVERS = {"xnnpack": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}


class Session:
    """One interpreter, and so one copy of the file's state. `kernels` is a key of `RESOLVERS`."""

    def __init__(self, path: Path, threads: int | None = None, kernels: str = "xnnpack", **options: Any) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        options["experimental_op_resolver_type"] = OpResolverType[RESOLVERS[kernels]]
        # By default as many threads as PyTorch has been given, if it is in use.
        threads = threads or (sys.modules["torch"].get_num_threads() if "torch" in sys.modules else os.cpu_count())
        with _as_refusal("load"), _without_info_lines():
            self._interpreter = Interpreter(model_path=str(path), num_threads=threads, **options)
        self._runners: dict[str | None, Any] = {}

    def run(self, entry: Entry, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        first = entry.key not in self._runners
        with _as_refusal("run"), _without_info_lines() if first else contextlib.nullcontext():
            if first:
                self._runners[entry.key] = entry.key and self._interpreter.get_signature_runner(entry.key)
            if runner := self._runners[entry.key]:
                return runner(**inputs)
            for port in entry.inputs:
                self._interpreter.resize_tensor_input(port.index, inputs[port.name].shape)
            self._interpreter.allocate_tensors()
            for port in entry.inputs:
                self._interpreter.set_tensor(port.index, inputs[port.name])
            self._interpreter.invoke()
            return {port.name: self._interpreter.get_tensor(port.index) for port in entry.outputs}

    def partitions(self) -> list[tuple[list[int], list[int]]]:
        """The input and output tensors of each part of the first subgraph that XNNPACK has taken."""
        with _as_refusal("prepare"), _without_info_lines():
            self._interpreter.allocate_tensors()
            nodes = [node for node in self._interpreter._get_ops_details() if node["op_name"] == "DELEGATE"]
        return [(node["inputs"].tolist(), node["outputs"].tolist()) for node in nodes]


@contextlib.contextmanager
def _as_refusal(verb: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ConversionError(f"LiteRT cannot {verb} the file: {' '.join(str(error).split())}") from error


@contextlib.contextmanager
def _without_info_lines() -> Iterator[None]:
    """LiteRT announces its delegate on the process's standard error, and has no switch for that."""
    with tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            held.seek(0)
            os.write(2, re.sub(rb"INFO: .*\n", b"", held.read()))
