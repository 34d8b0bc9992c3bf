"""The tables of a `.tflite` file. The constants' bytes follow them, written one at a time."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import flatbuffers
import numpy as np
import tflite
from sympy import Symbol

from torch2tfl.ir import Constant, Graph, Origin, Value
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.ir.sizes import static, typical
from torch2tfl.serialize.buffers import Slot, append_buffers, fits_flatbuffer
from torch2tfl.serialize.state import setup_of, with_variables
from torch2tfl.serialize.steps import Step, refuse_overlong, steps_of, with_distinct_outputs

SCHEMA_VERSION = 3
LAST_ONE_BYTE_CODE = 127
BLOCKWISE = 2  # in the union QuantizationDetails
OUTSIDE = {"buffer_location": b"outside flatbuffers"}


@dataclass(frozen=True)
class NamedGraph:
    """A signature's graph, with the names of its inputs and outputs."""

    graph: Graph
    inputs: Sequence[str]
    outputs: Sequence[str]


def write(file: BinaryIO, signatures: Mapping[str, NamedGraph], metadata: Mapping[str, bytes]) -> list[list[Origin]]:
    """`file` is empty, and open for reading and writing. Returns the origin of each operator of each subgraph."""
    writer = _Writer()
    tables, origins = writer.model(signatures, metadata), [writer.origins[table] for table in writer.subgraphs]
    if not fits_flatbuffer(tables, writer.slots.values()):
        large = _Writer(outside=True)
        large_tables = large.model(signatures, {**metadata, **OUTSIDE})
        # The runtime looks for metadata only within the flatbuffer, so that goes first.
        distinct = append_buffers(file, large_tables, sorted(large.slots.values(), key=lambda slot: slot.outside))
        kept = {slot.index for slot in distinct}
        if not fits_flatbuffer(tables, [slot for slot in writer.slots.values() if slot.index in kept]):
            return origins
        file.truncate(0)  # equal constants made it small enough after all
    append_buffers(file, tables, writer.slots.values())
    return origins


class _Writer:
    def __init__(self, outside: bool = False) -> None:
        self.builder, self.outside = flatbuffers.Builder(), outside
        self.slots: dict[Hashable, Slot] = {}
        self.codes: dict[tuple[int, int], int] = {}
        self.subgraphs: list[int] = []
        self.origins: dict[int, list[Origin]] = {}  # by a subgraph's table
        self.vectors: dict[Hashable, int] = {}
        self.setup = Graph([], [], [])  # one for all signatures, as the runtime runs each such graph once
        self.setup_index: int | None = None

    def model(self, signatures: Mapping[str, NamedGraph], metadata: Mapping[str, bytes]) -> bytearray:
        self.subgraphs = [0] * len(signatures)
        self.setup = setup_of([signature.graph for signature in signatures.values()])
        definitions = [self.signature(i, key, signature) for i, (key, signature) in enumerate(signatures.items())]
        records = [self.table("Metadata", Name=key, Buffer=self.slot(key, x).index) for key, x in metadata.items()]
        nothing = self.builder.CreateByteVector(b"")
        for slot in self.slots.values():
            slot.outside = self.outside and isinstance(slot.contents, Constant)
            fields = {"Offset": 1, "Size": 1} if slot.outside else {"Data": nothing}  # a 0 would be left out
            slot.buffer_table = self.table("Buffer", **fields)
        codes = [
            self.table("OperatorCode", DeprecatedBuiltinCode=min(code, LAST_ONE_BYTE_CODE), BuiltinCode=code, Version=v)
            for code, v in self.codes
        ]
        root = self.table(
            "Model",
            Version=SCHEMA_VERSION,
            Description="torch2tfl",
            OperatorCodes=self.tables(codes),
            Subgraphs=self.tables(self.subgraphs),
            Buffers=self.tables([self.table("Buffer"), *(slot.buffer_table for slot in self.slots.values())]),
            Metadata=self.tables(records),
            SignatureDefs=self.tables(definitions),
        )
        self.builder.Finish(root, file_identifier=b"TFL3")
        return self.builder.Output()

    def signature(self, position: int, key: str, signature: NamedGraph) -> int:
        graph = with_variables(with_distinct_outputs(signature.graph, may_pass_inputs=False), self.setup)
        boundary = zip((*graph.inputs, *graph.outputs), (*signature.inputs, *signature.outputs), strict=True)
        self.subgraphs[position], index = self.subgraph(graph, key, {id(value): name for value, name in boundary})

        def named(values: list[Value], names: Sequence[str]) -> int:
            pairs = zip(values, names, strict=True)
            return self.tables([self.table("TensorMap", Name=name, TensorIndex=index(value)) for value, name in pairs])

        inputs, outputs = named(graph.inputs, signature.inputs), named(graph.outputs, signature.outputs)
        return self.table("SignatureDef", Inputs=inputs, Outputs=outputs, SignatureKey=key, SubgraphIndex=position)

    def nested(self, graph: Graph, name: str) -> int:
        if graph is self.setup and self.setup_index:
            return self.setup_index
        table, _ = self.subgraph(with_distinct_outputs(graph, may_pass_inputs=True), name, {})
        self.subgraphs.append(table)
        self.setup_index = len(self.subgraphs) - 1 if graph is self.setup else self.setup_index
        return len(self.subgraphs) - 1

    def subgraph(self, graph: Graph, name: str, names: dict[int, str]) -> tuple[int, Callable[[Value], int]]:
        positions: dict[Hashable, int] = {}
        tensors: list[int] = []
        taken = Counter(names.values())

        def index(value: Value | None, label: str = "input") -> int:
            if value is None:
                return -1
            if value.key not in positions:
                if id(value) not in names:
                    label = (value.name or "constant") if isinstance(value, Constant) else label
                    taken[label] += 1
                    label = label if taken[label] == 1 else f"{label};{taken[label]}"
                tensors.append(self.tensor(value, names.get(id(value), label), graph.examples, index))
                positions[value.key] = len(tensors) - 1
            return positions[value.key]

        inputs = self.ints([index(value) for value in graph.inputs])
        steps = steps_of(graph)  # they own constants that `positions` knows by id
        operators = self.tables([self.operator(step, index) for step in steps])
        outputs = self.ints([index(value) for value in graph.outputs])
        tables = {"Tensors": self.tables(tensors), "Inputs": inputs, "Outputs": outputs, "Operators": operators}
        table = self.table("SubGraph", Name=name, **tables)
        self.origins[table] = [step.node.origin for step in steps]
        return table, index

    def operator(self, step: Step, index: Callable[..., int]) -> int:
        node, op = step.node, step.node.op
        assert op.code is not None
        refuse_overlong(step)
        label = f"{node.origin.module}/{op.name.strip('_')}".lstrip("/")
        fields = {
            "OpcodeIndex": self.codes.setdefault((op.code, op.version_in_file(node)), len(self.codes)),
            "Inputs": self.ints([index(value) for value in step.operands]),
            "Outputs": self.ints([index(value, label) for value in node.outputs]),
        }
        if op.options:
            kind, options = op.options(node)
            options = {k: self.nested(v, label) if isinstance(v, Graph) else v for k, v in options.items()}
            fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, kind)
            fields["BuiltinOptions"] = self.table(kind, **options)
        return self.table("Operator", **fields)

    def tensor(self, value: Value, name: str, examples: Mapping[Symbol, int], index: Callable[..., int]) -> int:
        kind = getattr(tflite.TensorType, (value.encoding.dtype if value.encoding else dtype_name(value.dtype)).upper())
        shape = [size if static(size) else max(typical(size, examples), 1) for size in value.shape]
        fields = {"Name": name, "Type": kind, "Shape": self.ints(shape), "HasRank": True}
        if not static(*value.shape):
            fields["ShapeSignature"] = self.ints([size if static(size) else -1 for size in value.shape])
        if value.encoding:
            fields["Quantization"] = self.quantization(value, index)
        if not (isinstance(value, Constant) and value.numel()):
            return self.table("Tensor", **fields)
        slot = self.slot(value.key, value)
        slot.tensor_tables.append(self.table("Tensor", Buffer=slot.index, **fields))
        return slot.tensor_tables[-1]

    def quantization(self, value: Value, index: Callable[..., int]) -> int:
        encoding = value.encoding
        assert encoding
        if isinstance(encoding.scale, Constant):
            # BlockwiseQuantization, which the schema package lacks: scales, zero points (none) and block size.
            numbers = [index(encoding.scale), -1, value.shape[1] // encoding.scale.shape[1]]
            self.builder.StartObject(len(numbers))
            for field, number in enumerate(numbers):
                self.builder.PrependInt32Slot(field, number, 0)
            return self.table("QuantizationParameters", DetailsType=BLOCKWISE, Details=self.builder.EndObject())
        scale = np.asarray(encoding.scale, np.float32).ravel()
        return self.table(
            "QuantizationParameters",
            Scale=self.shared(scale),
            ZeroPoint=self.shared(np.full(len(scale), encoding.zero_point, np.int64)),
            QuantizedDimension=encoding.axis,
        )

    def shared(self, numbers: np.ndarray) -> int:
        key = (numbers.dtype, numbers.tobytes())
        if key not in self.vectors:
            self.vectors[key] = self.builder.CreateNumpyVector(numbers)
        return self.vectors[key]

    def slot(self, key: Hashable, contents: Constant | bytes) -> Slot:
        return self.slots.setdefault(key, Slot(len(self.slots) + 1, contents))

    def table(self, kind: str, **fields: object) -> int:
        fields = {k: self.builder.CreateString(v) if isinstance(v, str) else v for k, v in fields.items()}
        getattr(tflite, f"{kind}Start")(self.builder)
        for field, value in fields.items():
            getattr(tflite, f"{kind}Add{field}")(self.builder, value)
        return getattr(tflite, f"{kind}End")(self.builder)

    def tables(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()

    def ints(self, numbers: Sequence[int]) -> int:
        key = tuple(numbers)
        if key not in self.vectors:
            self.vectors[key] = self.builder.CreateNumpyVector(np.array(numbers, dtype=np.int32))
        return self.vectors[key]
