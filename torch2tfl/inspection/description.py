"""Working out what `inspect` says of a `.tflite` file. `report/description.py` prints it."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat import metadata, schema
from torch2tfl.fileformat.reader import File, Operator, Subgraph, Tensor, reading
from torch2tfl.inspection.macs import MacCounter
from torch2tfl.inspection.memory import peaks
from torch2tfl.inspection.metadata import metadata_facts
from torch2tfl.inspection.timing import timings
from torch2tfl.options import FP16, MODES
from torch2tfl.results import Verdict, to_json
from torch2tfl.results import description as results
from torch2tfl.results.description import Description, PortFacts, SignatureFacts, TensorFacts, WeightFacts
from torch2tfl.runtime import Entry, Port, entries_of
from torch2tfl.targets import by_tensor_name
from torch2tfl.targets.float16.limits import FLOAT16
from torch2tfl.targets.runtimes import RUNTIMES


def describe(path: Path, *, graph: bool = False, time: bool = False) -> Description:
    with reading(path) as reader:
        file, entries = reader.file(), entries_of(reader)
        notices: list[str] = []
        signatures = _signatures(file, entries, notices)
        described = metadata_facts(file, path, notices)
    weights = sorted(_weights(file), key=lambda weight: -weight.bytes)
    by_dtype: Counter[str] = Counter()
    for weight in weights:
        by_dtype[weight.dtype] += weight.bytes
    modes = Counter(filter(None, map(_quantization_mode, file.operators())))
    if any(x.external for subgraph in file.subgraphs for x in subgraph.tensors):
        notices.append("some weights lie in other files, and are not counted")
    for name, timing in timings(path, {name: one.macs for name, one in signatures.items()}).items() if time else ():
        signatures[name] = replace(signatures[name], timing=timing)
    permits = metadata.permits_float16(file.metadata)
    quantization = results.QuantizationFacts([mode for mode, _ in modes.most_common()], dict(by_dtype), permits)
    operators = dict(Counter(op.label for op in file.operators()).most_common())
    subgraphs = [*map(_subgraph, file.subgraphs)] if graph else None
    verdicts = verdicts_on(file)
    return Description(
        str(path), file.size, signatures, quantization, operators, weights, verdicts, notices, subgraphs, described
    )


def verdicts_on(file: File) -> list[Verdict]:
    runtimes = [*RUNTIMES, *[FLOAT16] * metadata.permits_float16(file.metadata)]
    with np.errstate(all="ignore"):
        return [runtime.verdict(file, by_tensor_name) for runtime in runtimes]


def _signatures(file: File, entries: dict[str, Entry], notices: list[str]) -> dict[str, SignatureFacts]:
    interfaces = {}
    try:
        if record := file.metadata.get(metadata.KEY):
            interfaces = metadata.decode(bytes(record))
    except ConversionError as error:
        notices.append(f"the names of dynamic axes and channels last are not shown, as {error}")
    signatures, tally, peak = {}, MacCounter(file), peaks(file)
    for name, entry in entries.items():
        sides = []
        for side in ("inputs", "outputs"):
            leaves = {x.name: x for x in getattr(interfaces[name], side).tensors} if name in interfaces else {}
            sides.append([_port(port, leaves.get(port.name)) for port in getattr(entry, side)])
        signatures[name] = SignatureFacts(sides[0], sides[1], *tally.count(entry.subgraph), peak[entry.subgraph])
    return signatures


def _port(port: Port, leaf: metadata.Tree | None) -> PortFacts:
    shape: list[int | str | None] = list(port.shape)
    if leaf and len(leaf.shape) == len(shape):
        axes = [leaf.shape[axis] for axis in metadata.TO_LAST] if leaf.channels_last else leaf.shape
        shape = [str(axis) if isinstance(axis, metadata.Axis) else n for axis, n in zip(axes, shape, strict=True)]
    facts = PortFacts(port.name, port.dtype, shape, list(port.example), bool(leaf and leaf.channels_last))
    return replace(facts, scale=port.scale, zero_point=port.zero_point) if port.scale else facts


def _weights(file: File) -> list[WeightFacts]:
    found: dict[int, WeightFacts] = {}
    for subgraph in file.subgraphs:
        for x in subgraph.tensors:
            if x.data is not None and x.buffer not in found:
                found[x.buffer] = WeightFacts(x.name, x.dtype, list(x.shape), len(x.data))
    return list(found.values())


def _quantization_mode(op: Operator) -> str | None:
    """By the names that `--quantize` has, where it has one."""
    inputs, result = [*filter(None, op.inputs)], op.outputs[0] if op.outputs else None
    stored = next((x for x in inputs if x.constant and (x.quantized or x.dtype == "float16")), None)
    on_integers = any(x.quantized and not x.constant for x in inputs)
    if result and result.quantized and result.dtype in ("int4", "int8", "uint8", "int16") and on_integers:
        return next((mode.name for mode in MODES.values() if mode.activations == result.dtype), result.dtype)
    if not stored:
        return None
    if stored.dtype == "float16":
        return FP16.name
    if op.name == "DEQUANTIZE":
        return f"weight-only-{stored.dtype}"
    return f"dynamic-{stored.dtype}" if result and result.dtype == "float32" else None


def _subgraph(graph: Subgraph) -> results.SubgraphFacts:
    operators = [
        results.OperatorFacts(
            op.label,
            op.version,
            [x.index if x else None for x in op.inputs],
            [y.index for y in op.outputs],
            {key: to_json(schema.enumerated(key, value)) for key, value in op.options.items()},
        )
        for op in graph.operators
    ]
    inputs, outputs = ([x.index for x in side] for side in (graph.inputs, graph.outputs))
    return results.SubgraphFacts(graph.name, inputs, outputs, [*map(_tensor, graph.tensors)], operators)


def _tensor(x: Tensor) -> TensorFacts:
    facts = TensorFacts(x.name, x.dtype, [None if a in x.dynamic else n for a, n in enumerate(x.shape)], x.constant)
    if x.blockwise or len(x.scales) > 1:
        return replace(facts, scales="per block" if x.blockwise else "per channel")
    return replace(facts, scale=float(x.scales[0]), zero_point=int(x.zero_points[0])) if x.quantized else facts
