"""The LiteRT interpreter, in this process."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.runtime.entries import Entry

RESOLVERS = {"xnnpack": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}
TIMED_CALLS, TIMED_SECONDS = 3, 0.02  # the least of each


class LocalSession:
    """One interpreter, and so one copy of the file's state. `kernels` is a key of `RESOLVERS`."""

    def __init__(self, path: Path, threads: int | None = None, kernels: str = "xnnpack", **options: Any) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        options["experimental_op_resolver_type"] = OpResolverType[RESOLVERS[kernels]]
        if kernels == "reference":  # they stand for TFLite Micro's, which never overwrite an input
            options["experimental_preserve_all_tensors"] = True
        with as_refusal("load"):
            self._interpreter = Interpreter(model_path=str(path), num_threads=threads or default_threads(), **options)
        self._runners: dict[str, Any] = {}

    def run(self, entry: Entry, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with as_refusal("run"):
            if entry.key:
                if entry.key not in self._runners:
                    self._runners[entry.key] = self._interpreter.get_signature_runner(entry.key)
                return self._runners[entry.key](**inputs)
            for port in entry.inputs:
                self._interpreter.resize_tensor_input(port.index, inputs[port.name].shape)
            self._interpreter.allocate_tensors()
            for port in entry.inputs:
                self._interpreter.set_tensor(port.index, inputs[port.name])
            self._interpreter.invoke()
            return {port.name: self._interpreter.get_tensor(port.index) for port in entry.outputs}

    def run_again(self, entry: Entry, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """After `run`, with only these inputs changed. A signature runner would copy all of them."""
        native = self._interpreter._interpreter
        with as_refusal("run"):
            for port in entry.inputs:
                if port.name in inputs:
                    native.SetTensor(port.index, inputs[port.name], entry.subgraph)
            native.Invoke(entry.subgraph)
            return {port.name: native.GetTensor(port.index, entry.subgraph) for port in entry.outputs}

    def seconds_per_call(self, entry: Entry) -> float | None:
        """After `run`, on the same inputs. It is this thread's CPU time. None if the state allows no more calls."""
        calls, spent, start = 0, 0.0, time.thread_time()
        with contextlib.suppress(RuntimeError):
            while calls < TIMED_CALLS or spent < TIMED_SECONDS:
                self._interpreter._interpreter.Invoke(entry.subgraph)
                calls, spent = calls + 1, time.thread_time() - start
        return spent / calls if calls else None

    def tensor(self, index: int, subgraph: int) -> np.ndarray | None:
        """As the last call left it. An empty tensor has no memory, and gives None."""
        try:
            return self._interpreter.get_tensor(index, subgraph)
        except ValueError:
            return None

    def tensors(self, indices: Sequence[int], subgraph: int) -> list[np.ndarray | None]:
        return [self.tensor(index, subgraph) for index in indices]

    def partitions(self) -> list[tuple[list[int], list[int]]]:
        """The input and output tensors of each part of the first subgraph that XNNPACK has taken."""
        with as_refusal("prepare"):
            self._interpreter.allocate_tensors()
            nodes = [node for node in self._interpreter._get_ops_details() if node["op_name"] == "DELEGATE"]
        return [(node["inputs"].tolist(), node["outputs"].tolist()) for node in nodes]

    def close(self) -> None:
        """Unmaps the file."""
        self._runners, self._interpreter = {}, None


def default_threads() -> int:
    """As many as PyTorch has been given, if it is in use."""
    return sys.modules["torch"].get_num_threads() if "torch" in sys.modules else os.cpu_count() or 1


@contextlib.contextmanager
def as_refusal(verb: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ConversionError(f"LiteRT cannot {verb} the file: {' '.join(str(error).split())}") from error
