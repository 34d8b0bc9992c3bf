"""A `.tflite` file's signatures, and running them in the LiteRT interpreter."""

import contextlib
import mmap
import os
import re
import struct
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from torch2tfl import metadata
from torch2tfl.errors import ConversionError

_DTYPES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}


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


def read(path: Path) -> tuple[dict[str, Entry], bytes | None]:
    """The file's signatures, and its torch2tfl record if it has one."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            model = tflite.Model.GetRootAs(data)
            return _entries(model), _record(model, data)
        except (struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConversionError(f"the file is damaged ({type(error).__name__}: {error})") from None


def quantized_types(path: Path) -> tuple[set[str], set[str]]:
    """The dtypes of the file's quantized constants, and of its quantized activations."""
    found: tuple[set[str], set[str]] = set(), set()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        model = tflite.Model.GetRootAs(data)
        for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
            for tensor in map(graph.Tensors, range(graph.TensorsLength())):
                if (dtype := _DTYPES.get(tensor.Type())) in ("float16", "int4", "int8", "uint8", "int16"):
                    numbers, buffer = tensor.Quantization(), model.Buffers(tensor.Buffer())
                    if dtype in ("float16", "int4") or (numbers and numbers.ScaleLength()):
                        found[not (buffer.DataLength() or buffer.Size())].add(dtype)
    return found


class Session:
    """One interpreter, and so one copy of the file's state."""

    def __init__(self, path: Path, threads: int) -> None:
        from ai_edge_litert.interpreter import Interpreter

        with _as_refusal("load"), _without_info_lines():
            self._interpreter = Interpreter(model_path=str(path), num_threads=threads)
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


def _entries(model: Any) -> dict[str, Entry]:
    entries = {}
    for signature in map(model.SignatureDefs, range(model.SignatureDefsLength())):
        graph, key = model.Subgraphs(signature.SubgraphIndex()), signature.SignatureKey().decode()
        inputs = map(signature.Inputs, range(signature.InputsLength()))
        outputs = map(signature.Outputs, range(signature.OutputsLength()))
        entries[key] = Entry(
            key,
            _ordered([_port(graph, item.TensorIndex(), item.Name()) for item in inputs], _inputs(graph)),
            _ordered([_port(graph, item.TensorIndex(), item.Name()) for item in outputs], _outputs(graph)),
        )
    if not entries:
        graph = model.Subgraphs(0)
        ports = ([_port(graph, index, None) for index in indices] for indices in (_inputs(graph), _outputs(graph)))
        entries[metadata.DEFAULT_SIGNATURE] = Entry(None, *ports)
    return entries


def _inputs(graph: Any) -> list[int]:
    return list(map(graph.Inputs, range(graph.InputsLength())))


def _outputs(graph: Any) -> list[int]:
    return list(map(graph.Outputs, range(graph.OutputsLength())))


def _port(graph: Any, index: int, name: bytes | None) -> Port:
    tensor = graph.Tensors(index)
    example = tuple(map(tensor.Shape, range(tensor.ShapeLength())))
    declared = tuple(map(tensor.ShapeSignature, range(tensor.ShapeSignatureLength()))) or example
    text = (name or tensor.Name() or b"tensor_%d" % index).decode()
    shape, numbers = tuple(None if n < 0 else n for n in declared), tensor.Quantization()
    is_quantized = numbers and numbers.ScaleLength() == 1 and "int" in _DTYPES[tensor.Type()]
    encoding = (numbers.Scale(0), numbers.ZeroPoint(0)) if is_quantized else ()
    return Port(text, _DTYPES[tensor.Type()], shape, example, index, *encoding)


def _ordered(ports: list[Port], graph_order: list[int]) -> list[Port]:
    """In the graph's order, unless the names are numbered: litert-torch shuffles the graph's."""

    def position(port: Port) -> tuple[int, int]:
        numbered = re.fullmatch(r"(?:args|output)_(\d+)", port.name)
        return (0, int(numbered[1])) if numbered else (1, graph_order.index(port.index))

    return sorted(ports, key=position)


def _record(model: Any, data: mmap.mmap) -> bytes | None:
    for item in map(model.Metadata, range(model.MetadataLength())):
        if item.Name() == metadata.KEY.encode():
            buffer = model.Buffers(item.Buffer())
            if buffer.Offset() > 1:
                return data[buffer.Offset() : buffer.Offset() + buffer.Size()]
            return buffer.DataAsNumpy().tobytes()
    return None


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
