"""Any `.tflite` file as plain data, read without torch and without the interpreter. No weight is touched."""

import contextlib
import functools
import graphlib
import math
import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat import schema, temporary
from torch2tfl.fileformat.flatbuffer import BYTE, NUMBER, Damaged, Flatbuffer, Table
from torch2tfl.fileformat.nesting import MAX_NESTING

MAX_RANK, MAX_ELEMENTS = 32, 1 << 56
_SCALE, _ZERO_POINT = np.dtype("<f4"), np.dtype("<i8")
_NO_SCALES, _NO_ZERO_POINTS = np.empty(0, _SCALE), np.empty(0, _ZERO_POINT)


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` is concrete, and `dynamic` lists the axes that may change. Tensors with one `buffer` share their data."""

    index: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    dynamic: tuple[int, ...] = ()
    scales: np.ndarray = field(default_factory=lambda: _NO_SCALES)
    zero_points: np.ndarray = field(default_factory=lambda: _NO_ZERO_POINTS)
    blockwise: bool = False
    buffer: int = 0
    data: memoryview | None = None  # of a constant; a view of the file
    sparse: bool = False
    variable: bool = False  # a recurrent kernel keeps its state here between calls
    external: bool = False  # weights that lie in another file

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> bool:
        return self.data is not None

    @property
    def quantized(self) -> bool:
        return self.blockwise or bool(self.scales.size)

    @property
    def nbytes(self) -> int:
        """When dense. A string, a handle or a value of an unknown type counts as four bytes."""
        return -(-math.prod(self.shape) * (_bits(self.dtype) or 32) // 8)

    def array(self) -> np.ndarray:
        """A constant's values. If sparse, the stored ones in a row. Of a type that NumPy cannot hold, the bytes."""
        assert self.data is not None
        bits, raw = _bits(self.dtype), np.frombuffer(self.data, np.uint8)
        if not bits or self.dtype.startswith("float8"):
            return raw
        raw = raw[: len(raw) - len(raw) % max(bits // 8, 1) if self.sparse else self.nbytes]
        if bits < 8:
            at_top = raw[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)  # the low bits come first
            values = at_top.ravel().view(self.dtype[:-1] + "8") >> (8 - bits)
        elif self.dtype == "bfloat16":
            values = (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            values = raw.view(self.dtype)
        return values if self.sparse else values[: math.prod(self.shape)].reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Operator:
    """`name` is the schema's, such as CONV_2D, and so are the keys of `options`, such as StrideH."""

    subgraph: int
    index: int
    name: str
    version: int
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any]
    custom_code: str = ""  # of a CUSTOM operator
    calls: tuple[int, ...] = ()  # subgraphs, in the order of the options

    @property
    def label(self) -> str:
        """Tells custom operators apart too."""
        return f"CUSTOM:{self.custom_code}" if self.custom_code else self.name

    def input(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None


@dataclass(frozen=True, eq=False)
class Subgraph:
    name: str
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass(frozen=True, eq=False)
class SignatureDef:
    subgraph: int
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class File:
    size: int
    subgraphs: list[Subgraph]
    signatures: dict[str, SignatureDef]
    metadata: dict[str, memoryview]

    def operators(self) -> Iterator[Operator]:
        for subgraph in self.subgraphs:
            yield from subgraph.operators

    def callees_first(self) -> list[int]:
        """The subgraphs, each after all that it calls."""
        calls = {at: [i for op in graph.operators for i in op.calls] for at, graph in enumerate(self.subgraphs)}
        return list(graphlib.TopologicalSorter(calls).static_order())


def read_file(path: Path) -> File:
    """Every index in the result is valid, every dense constant has its data, and no subgraph calls itself."""
    with reading(path) as reader:
        return reader.file()


@contextlib.contextmanager
def reading(path: Path) -> Iterator["Reader"]:
    """For those who need only a part of the file."""
    if not path.is_file():
        raise ConversionError(f"cannot read {path}: it is not a regular file")
    with path.open("rb") as stream:
        head = stream.read(8)
        if head == b"LITERTLM":
            raise ConversionError(f"{path} is a LiteRT-LM bundle. Open it with `litert-lm unpack` to get its models.")
        if head[4:] != b"TFL3":
            raise ConversionError(f"{path} is not a .tflite file{'' if head else ': it is empty'}")
        data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    temporary.before_removal(path, data.close)
    try:
        yield Reader(memoryview(data))
    except Damaged as error:
        raise ConversionError(f"{path} is truncated or damaged: {error}") from None


class Reader:
    """Reads each part when it is first asked for. The numbers of the fields are the schema's."""

    def __init__(self, data: memoryview) -> None:
        self._flat = Flatbuffer(data)
        self._model = Table(self._flat, self._flat.follow(0))
        self.graphs, self._buffers = self._model.tables(2, "subgraph"), self._model.tables(4, "buffer")
        self._tensor_tables = [graph.tables(0, "tensor") for graph in self.graphs]
        self._tensors: dict[tuple[int, int], Tensor] = {}
        self._stored: dict[tuple[int, int], tuple[int, memoryview]] = {}
        if not self.graphs:
            raise Damaged("it has no subgraph")

    def file(self) -> File:
        codes = [_code(code) for code in self._model.tables(1, "operator code")]
        graphs = [
            Subgraph(
                graph.text(4),
                [self._tensor(at, index) for index in range(len(self._tensor_tables[at]))],
                *self.boundary(at),
                [self._operator(at, i, op, codes) for i, op in enumerate(graph.tables(3, "operator"))],
            )
            for at, graph in enumerate(self.graphs)
        ]
        file = File(len(self._flat.data), graphs, self.signatures(), self.metadata())
        self._check_calls(file)
        return file

    def operator_names(self) -> set[str]:
        """Those that the file declares, without a look at its graphs."""
        return {_code(code)[0] for code in self._model.tables(1, "operator code")}

    def tensors_of_types(self, dtypes: set[str]) -> Iterator[Tensor]:
        for at, tables in enumerate(self._tensor_tables):
            yield from (self._tensor(at, index) for index, table in enumerate(tables) if _dtype(table) in dtypes)

    def boundary(self, subgraph: int) -> tuple[list[Tensor], list[Tensor]]:
        graph = self.graphs[subgraph]
        return self._present(subgraph, graph.integers(1)), self._present(subgraph, graph.integers(2))

    def signatures(self) -> dict[str, SignatureDef]:
        found = {}
        for one in self._model.tables(7, "signature"):
            if (at := one.number(4, "<I")) >= len(self.graphs):
                raise Damaged(f"a signature refers to subgraph {at}, of {len(self.graphs)}")
            sides = (one.tables(side, "port") for side in (0, 1))
            ports = ({port.text(0): self._tensor(at, port.number(1, "<I")) for port in side} for side in sides)
            found[one.text(2)] = SignatureDef(at, *ports)
        return found

    def metadata(self) -> dict[str, memoryview]:
        items = self._model.tables(6, "metadata")
        return {item.text(0): self._buffer(item.number(1, "<I"))[1] or memoryview(b"") for item in items}

    def _buffer(self, index: int) -> tuple[int, memoryview | None]:
        """Its data, after the index of the first buffer seen with those very bytes."""
        if not index:
            return 0, None
        buffer = self._buffers[index]
        offset = buffer.number(1, "<Q")
        span = (offset, buffer.number(2, "<Q")) if offset > 1 else buffer.vector(0, 1)
        if not span[1]:
            return index, None
        if span not in self._stored:
            self._stored[span] = index, self._flat.view(*span)
            self._flat.spend(BYTE * span[1])
        return self._stored[span]

    def _present(self, subgraph: int, indices: tuple[int, ...]) -> list[Tensor]:
        return [self._tensor(subgraph, index) for index in indices if index != -1]

    def _tensor(self, subgraph: int, index: int) -> Tensor:
        if not (x := self._tensors.get((subgraph, index))):
            x = self._tensors[subgraph, index] = self._new_tensor(index, self._tensor_tables[subgraph][index])
        # Whoever goes through the graph may look at the tensor at each use.
        self._flat.spend(NUMBER + len(x.shape) + len(x.name) // 8 + (len(x.scales) + len(x.zero_points)) // 64)
        return x

    def _new_tensor(self, index: int, table: Table) -> Tensor:
        shape, scales, zero_points = table.integers(0), _NO_SCALES, _NO_ZERO_POINTS
        if len(shape) > MAX_RANK:
            raise Damaged(f"tensor {index} has {len(shape)} axes")
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS:
            raise Damaged(f"tensor {index} has the impossible shape {list(shape)}")
        if (numbers := table.table(4)) and numbers.has(2) and len(scales := numbers.array(2, _SCALE)):
            zero_points = numbers.array(3, _ZERO_POINT)
            zero_points = zero_points if len(zero_points) else np.zeros(1, _ZERO_POINT)
        x = Tensor(
            index,
            table.text(3),
            _dtype(table),
            shape,
            tuple(axis for axis, size in enumerate(table.integers(7)[: len(shape)]) if size < 0),
            scales,
            zero_points,
            bool(numbers and numbers.number(4, "<B") in (2, 3)),  # both keep their scales in a tensor
            *self._buffer(table.number(2, "<I")),
            sparse=table.has(6),
            variable=bool(table.number(5, "<B")),
            external=bool(table.number(10, "<I")),
        )
        if x.data is not None and not x.sparse and _bits(x.dtype) and len(x.data) < x.nbytes:
            raise Damaged(f"tensor {index}, {x.dtype}{list(shape)}, needs {x.nbytes} bytes but has {len(x.data)}")
        return x

    def _operator(self, subgraph: int, index: int, table: Table, codes: list[tuple[str, int, str]]) -> Operator:
        if (code := table.number(0, "<I")) >= len(codes):
            raise Damaged(f"it refers to operator code {code}, of {len(codes)}")
        (name, version, custom_code), options = codes[code], schema.read_options(self._flat, table)
        self._flat.spend(len(custom_code))
        inputs = [None if at == -1 else self._tensor(subgraph, at) for at in table.integers(1)]
        outputs, calls = self._present(subgraph, table.integers(2)), schema.called_subgraphs(options)
        if not all(0 <= callee < len(self.graphs) for callee in calls):
            raise Damaged(f"operator {index} ({name}) calls a subgraph that the file does not have")
        return Operator(subgraph, index, name, version, inputs, outputs, options, custom_code, calls)

    def _check_calls(self, file: File) -> None:
        """So that following every call from every signature is bounded too."""
        try:
            order = file.callees_first()
        except graphlib.CycleError as error:
            raise Damaged(f"subgraph {error.args[1][0]} calls itself, directly or through others") from None
        depths, sizes = [0] * len(order), [0] * len(order)
        for at in order:
            graph = file.subgraphs[at]
            callees = [callee for op in graph.operators for callee in op.calls]
            depths[at] = 1 + max((depths[callee] for callee in callees), default=0)
            uses = sum(1 + len(op.inputs) + len(op.outputs) for op in graph.operators)
            parts = (graph.tensors, graph.inputs, graph.outputs)
            sizes[at] = 1 + uses + sum(map(len, parts)) + sum(sizes[callee] for callee in callees)
            if depths[at] > MAX_NESTING:
                raise Damaged(f"its subgraphs call each other more than {MAX_NESTING} deep")
            self._flat.spend(sizes[at])
        self._flat.spend(4 * sum(sizes[one.subgraph] for one in file.signatures.values()))


def _dtype(tensor: Table) -> str:
    return schema.tensor_type_name(tensor.number(1, "<b"))


def _code(code: Table) -> tuple[str, int, str]:
    name = schema.operator_name(max(code.number(0, "<b"), code.number(3, "<i")))
    return name, code.number(2, "<i", 1), code.text(1) if name == "CUSTOM" else ""


@functools.cache
def _bits(dtype: str) -> int:
    """0 if the type has no fixed size."""
    sized = re.match(r"(?:u?int|b?float|complex)(\d+)", dtype)
    return int(sized[1]) if sized else 8 * (dtype == "bool")
