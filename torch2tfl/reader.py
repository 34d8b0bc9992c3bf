"""Any `.tflite` file as plain data, read without torch and without the interpreter."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tflite


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


_DTYPES = {code: name.lower() for code, name in _names(tflite.TensorType).items()}
_OPERATORS, _OPTIONS = _names(tflite.BuiltinOperator), _names(tflite.BuiltinOptions)


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` is concrete, and `dynamic` lists the axes that may change. Tensors with one `buffer` share their data."""

    index: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    dynamic: tuple[int, ...] = ()
    scales: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    zero_points: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    blockwise: bool = False
    buffer: int = 0
    data: memoryview | None = None  # of a constant; a view of the file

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
        bits = {"int4": 4, "bool": 8, "resource": 32}.get(self.dtype) or 8 * np.dtype(self.dtype).itemsize
        return -(-int(np.prod(self.shape, dtype=object)) * bits // 8)

    def array(self) -> np.ndarray:
        """A constant's values."""
        assert self.data is not None
        return np.frombuffer(self.data[: self.nbytes], self.dtype).reshape(self.shape)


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


@dataclass(frozen=True, eq=False)
class Subgraph:
    name: str
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass(frozen=True, eq=False)
class Signature:
    subgraph: int
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class File:
    size: int
    subgraphs: list[Subgraph]
    signatures: dict[str, Signature]
    metadata: dict[str, memoryview]

    def operators(self) -> Iterator[Operator]:
        for subgraph in self.subgraphs:
            yield from subgraph.operators


def read_file(path: Path) -> File:
    with path.open("rb") as stream:
        data = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    model = tflite.Model.GetRootAs(data)
    buffers = [_buffer(buffer, data) for buffer in _items(model, "Buffers")]
    codes = [
        (_OPERATORS[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())], code.Version())
        for code in _items(model, "OperatorCodes")
    ]
    graphs = [_subgraph(i, graph, buffers, codes) for i, graph in enumerate(_items(model, "Subgraphs"))]
    signatures = {}
    for one in _items(model, "SignatureDefs"):
        tensors = graphs[one.SubgraphIndex()].tensors
        sides = ({x.Name().decode(): tensors[x.TensorIndex()] for x in _items(one, s)} for s in ("Inputs", "Outputs"))
        signatures[one.SignatureKey().decode()] = Signature(one.SubgraphIndex(), *sides)
    metadata = {item.Name().decode(): buffers[item.Buffer()] or memoryview(b"") for item in _items(model, "Metadata")}
    return File(len(data), graphs, signatures, metadata)


def _items(table: Any, name: str) -> list[Any]:
    return list(map(getattr(table, name), range(getattr(table, f"{name}Length")())))


def _buffer(buffer: Any, data: memoryview) -> memoryview | None:
    if buffer.Offset() > 1:
        return data[buffer.Offset() : buffer.Offset() + buffer.Size()]
    return buffer.DataAsNumpy().data if buffer.DataLength() else None


def _subgraph(position: int, graph: Any, buffers: list[memoryview | None], codes: list[tuple[str, int]]) -> Subgraph:
    tensors = [_tensor(i, tensor, buffers) for i, tensor in enumerate(_items(graph, "Tensors"))]
    operators = [
        Operator(
            position,
            i,
            codes[op.OpcodeIndex()][0],
            codes[op.OpcodeIndex()][1],
            [None if at < 0 else tensors[at] for at in _items(op, "Inputs")],
            [tensors[at] for at in _items(op, "Outputs")],
            _options(op),
        )
        for i, op in enumerate(_items(graph, "Operators"))
    ]
    inputs, outputs = ([tensors[at] for at in _items(graph, side)] for side in ("Inputs", "Outputs"))
    return Subgraph((graph.Name() or b"").decode(), tensors, inputs, outputs, operators)


def _tensor(index: int, tensor: Any, buffers: list[memoryview | None]) -> Tensor:
    numbers, encoding = tensor.Quantization(), {}
    if numbers and numbers.ScaleLength():
        encoding = {"scales": numbers.ScaleAsNumpy(), "zero_points": np.atleast_1d(numbers.ZeroPointAsNumpy())}
    return Tensor(
        index,
        (tensor.Name() or b"").decode(),
        _DTYPES[tensor.Type()],
        tuple(_items(tensor, "Shape")),
        tuple(axis for axis, size in enumerate(_items(tensor, "ShapeSignature")) if size < 0),
        blockwise=bool(numbers and numbers.DetailsType() == 2),
        buffer=tensor.Buffer(),
        data=buffers[tensor.Buffer()],
        **encoding,
    )


def _options(op: Any) -> dict[str, Any]:
    if not op.BuiltinOptionsType():
        return {}
    options, table = getattr(tflite, _OPTIONS[op.BuiltinOptionsType()])(), op.BuiltinOptions()
    options.Init(table.Bytes, table.Pos)
    names = [name for name in vars(type(options)) if name[0].isupper() and "Options" not in name]
    names = [n for n in names if n not in ("Init", "GetRootAs") and not n.endswith(("Length", "AsNumpy", "IsNone"))]
    return {n: _items(options, n) if hasattr(options, f"{n}Length") else getattr(options, n)() for n in names}
