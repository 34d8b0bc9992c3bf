"""A file in LiteRT's `CompiledModel`, the one client through which Python can force XNNPACK into float16.

That is more precise than a phone. But the graph is rewritten as it is there, and so shows the same faults of XNNPACK.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.options import CpuOptions, Options

from torch2tfl.runtime.entries import Entry
from torch2tfl.runtime.local_session import as_refusal

_INTEGERS, _FORCE_FP16 = 0b11, 0b100  # the delegate's flags


class CompiledSession:
    """It runs as a `LocalSession` does, if the outputs have static shapes."""

    def __init__(self, path: Path, threads: int, forced: bool) -> None:
        cpu = CpuOptions(threads, xnnpack_flags=_INTEGERS | _FORCE_FP16 * forced)
        with as_refusal("load"):
            self._model = CompiledModel.from_file(str(path), options=Options(cpu_options=cpu))
        self._fed: dict[str, dict[str, np.ndarray]] = {}

    def run(self, entry: Entry, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        model, key = self._model, entry.key or next(iter(self._model.get_signature_list()))
        fed = self._fed[key] = {**self._fed.get(key, {}), **inputs}
        with as_refusal("run"):
            for port in entry.inputs:
                if None in port.shape:
                    model.resize_input_tensor_by_name(key, port.name, fed[port.name].shape)
            given = {name: model.create_input_buffer_by_name(key, name) for name in fed}
            taken = {port.name: model.create_output_buffer_by_name(key, port.name) for port in entry.outputs}
            for name, buffer in given.items():
                buffer.write(fed[name])
            model.run_by_name(key, given, taken)
            shapes = {name: buffer.get_tensor_details()["shape"] for name, buffer in taken.items()}
            return {
                name: taken[name].read(math.prod(shapes[name]), np.dtype(port.dtype).type).reshape(shapes[name])
                for name, port in zip(taken, entry.outputs, strict=True)
            }

    run_again = run
