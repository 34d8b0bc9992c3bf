"""A file as the document that `inspect --json` prints."""

import collections
import math
from pathlib import Path
from typing import Any

from torch2tfl import metadata, schema
from torch2tfl.console import Document
from torch2tfl.errors import ConversionError
from torch2tfl.inspection.arithmetic import Tally
from torch2tfl.inspection.memory import peaks
from torch2tfl.inspection.rejections import judged
from torch2tfl.inspection.timing import timings
from torch2tfl.reader import File, Operator, Subgraph, Tensor, reading
from torch2tfl.runtime import Entry, Port, entries_of
from torch2tfl.targets.runtimes import RUNTIMES


def describe(path: Path, *, graph: bool = False, time: bool = False) -> Document:
    with reading(path) as reader:
        file, entries = reader.file(), entries_of(reader)
        notices: list[str] = []
        signatures = _signatures(file, entries, notices)
    weights = sorted(_weights(file), key=lambda weight: -weight["bytes"])
    by_dtype: collections.Counter[str] = collections.Counter()
    for weight in weights:
        by_dtype[weight["dtype"]] += weight["bytes"]
    modes = collections.Counter(filter(None, map(_quantization_mode, file.operators())))
    if any(x.external for subgraph in file.subgraphs for x in subgraph.tensors):
        notices.append("some weights lie in other files, and are not counted")
    description: Document = {
        "ok": True,
        "file": str(path),
        "bytes": file.size,
        "signatures": signatures,
        "quantization": {"modes": [mode for mode, _ in modes.most_common()], "weight_bytes": dict(by_dtype)},
        "operators": dict(collections.Counter(op.label for op in file.operators()).most_common()),
        "weights": weights,
        "targets": [judged(runtime, file) for runtime in RUNTIMES],
        "notices": notices,
    }
    if graph:
        description["subgraphs"] = [*map(_subgraph, file.subgraphs)]
    if time:
        for name, timing in timings(path, {name: one["macs"] for name, one in signatures.items()}).items():
            signatures[name]["timing"] = timing
    return description


def _signatures(file: File, entries: dict[str, Entry], notices: list[str]) -> dict[str, Document]:
    interfaces = {}
    try:
        if record := file.metadata.get(metadata.KEY):
            interfaces = metadata.decode(bytes(record))
    except ConversionError as error:
        notices.append(f"the names of dynamic axes and channels last are not shown, as {error}")
    signatures, tally, peak = {}, Tally(file), peaks(file)
    for name, entry in entries.items():
        signature: Document = {}
        for side in ("inputs", "outputs"):
            leaves = {x.name: x for x in getattr(interfaces[name], side).tensors} if name in interfaces else {}
            signature[side] = [_port(port, leaves.get(port.name)) for port in getattr(entry, side)]
        macs, exact = tally.count(entry.subgraph)
        signatures[name] = signature | {"macs": macs, "macs_exact": exact, "peak_bytes": peak[entry.subgraph]}
    return signatures


def _port(port: Port, leaf: metadata.Tree | None) -> Document:
    shape: list[int | str | None] = list(port.shape)
    if leaf and len(leaf.shape) == len(shape):
        axes = [leaf.shape[axis] for axis in metadata.TO_LAST] if leaf.channels_last else leaf.shape
        shape = [str(axis) if isinstance(axis, metadata.Axis) else n for axis, n in zip(axes, shape, strict=True)]
    document: Document = {"name": port.name, "dtype": port.dtype, "shape": shape, "example_shape": list(port.example)}
    document["channels_last"] = bool(leaf and leaf.channels_last)
    return document | ({"scale": _plain(port.scale), "zero_point": port.zero_point} if port.scale else {})


def _weights(file: File) -> list[Document]:
    found: dict[int, Document] = {}
    for subgraph in file.subgraphs:
        for x in subgraph.tensors:
            if x.data is not None and x.buffer not in found:
                found[x.buffer] = {"name": x.name, "dtype": x.dtype, "shape": list(x.shape), "bytes": len(x.data)}
    return list(found.values())


def _quantization_mode(op: Operator) -> str | None:
    """By the names that `--quantize` has, where it has one."""
    inputs, result = [*filter(None, op.inputs)], op.outputs[0] if op.outputs else None
    stored = next((x for x in inputs if x.constant and (x.quantized or x.dtype == "float16")), None)
    on_integers = any(x.quantized and not x.constant for x in inputs)
    if result and result.quantized and result.dtype in ("int4", "int8", "uint8", "int16") and on_integers:
        return "int16x8" if result.dtype == "int16" else result.dtype
    if not stored:
        return None
    if stored.dtype == "float16":
        return "fp16"
    if op.name == "DEQUANTIZE":
        return f"weight-only-{stored.dtype}"
    return f"dynamic-{stored.dtype}" if result and result.dtype == "float32" else None


def _subgraph(graph: Subgraph) -> Document:
    def indices(tensors: list[Any]) -> list[int | None]:
        return [x and x.index for x in tensors]

    operators = [
        {
            "name": op.label,
            "version": op.version,
            "inputs": indices(op.inputs),
            "outputs": indices(op.outputs),
            "options": {key: _plain(schema.enumerated(key, value)) for key, value in op.options.items()},
        }
        for op in graph.operators
    ]
    boundary = {"inputs": indices(graph.inputs), "outputs": indices(graph.outputs)}
    return {"name": graph.name, **boundary, "tensors": [*map(_tensor, graph.tensors)], "operators": operators}


def _tensor(x: Tensor) -> Document:
    shape = [None if axis in x.dynamic else size for axis, size in enumerate(x.shape)]
    document: Document = {"name": x.name, "dtype": x.dtype, "shape": shape, "constant": x.constant}
    if x.blockwise or len(x.scales) > 1:
        document["scales"] = "per block" if x.blockwise else "per channel"
    elif x.quantized:
        document |= {"scale": _plain(float(x.scales[0])), "zero_point": int(x.zero_points[0])}
    return document


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, list):
        return [*map(_plain, value)]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
