"""A `.tflite` file's signatures, and running them in the LiteRT interpreter."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torch2tfl import metadata
from torch2tfl.errors import ConversionError
from torch2tfl.reader import Reader, Tensor, reading


@dataclass(frozen=True)
class Port:
    """An input or output as the file declares it. `shape` has None on dynamic axes, where `example` has a length."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    example: tuple[int, ...]
    index: int
    scale: float = 0.0  # of quantized integers
    zero_point: int = 0


@dataclass(frozen=True)
class Entry:
    """A signature. `key` is None for the main graph of a file that declares none."""

    key: str | None
    inputs: list[Port]
    outputs: list[Port]
    subgraph: int = 0


def read(path: Path) -> tuple[dict[str, Entry], bytes | None]:
    """The file's signatures, and its torch2tfl record if it has one."""
    with reading(path) as reader:
        record = reader.metadata().get(metadata.KEY)
        return entries_of(reader), None if record is None else bytes(record)


def entries_of(reader: Reader) -> dict[str, Entry]:
    entries = {}
    for key, signature in reader.signatures().items():
        inputs, outputs = reader.boundary(signature.subgraph)
        ports = _ordered(signature.inputs, inputs), _ordered(signature.outputs, outputs)
        entries[key] = Entry(key, *ports, signature.subgraph)
    if not entries:
        inputs, outputs = reader.boundary(0)
        entries[metadata.DEFAULT_SIGNATURE] = Entry(None, [*map(_port, inputs)], [*map(_port, outputs)])
    return entries


def quantized_types(path: Path) -> tuple[set[str], set[str]]:
    """The dtypes of the file's quantized constants, and of its quantized activations."""
    found: tuple[set[str], set[str]] = set(), set()
    with reading(path) as reader:
        for x in reader.tensors_of_types({"float16", "int4", "int8", "uint8", "int16"}):
            if x.dtype in ("float16", "int4") or x.scales.size:
                found[not x.constant].add(x.dtype)
    return found


class Session:
    """One interpreter, and so one copy of the file's state."""

    def __init__(self, path: Path, threads: int, **options: Any) -> None:
        from ai_edge_litert.interpreter import Interpreter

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


def _port(x: Tensor, name: str = "") -> Port:
    shape = tuple(None if axis in x.dynamic else size for axis, size in enumerate(x.shape))
    is_quantized = len(x.scales) == 1 and "int" in x.dtype
    encoding = (float(x.scales[0]), int(x.zero_points[0])) if is_quantized else ()
    return Port(name or x.name or f"tensor_{x.index}", x.dtype, shape, x.shape, x.index, *encoding)


def _ordered(named: Mapping[str, Tensor], graph_order: list[Tensor]) -> list[Port]:
    """In the graph's order, unless the names are numbered: litert-torch shuffles the graph's."""
    places = {x.index: place for place, x in enumerate(dict.fromkeys(graph_order))}

    def position(port: Port) -> tuple[int, int]:
        numbered = re.fullmatch(r"(?:args|output)_(\d{1,9})", port.name)
        return (0, int(numbered[1])) if numbered else (1, places.get(port.index, len(places)))

    return sorted((_port(x, name) for name, x in named.items()), key=position)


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
