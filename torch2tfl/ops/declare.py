"""`@op`: everything about one LiteRT operator, in one place."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tflite import ActivationFunctionType

from torch2tfl.ops.builder import current_builder
from torch2tfl.ops.dtypes import FLOAT
from torch2tfl.ops.graph import Constant, Node, Value
from torch2tfl.ops.lazy import torch
from torch2tfl.ops.sizes import Size, broadcast_shapes, is_symbolic

NAMESPACE = "torch2tfl"
OPS: dict[str, Op] = {}

Type = tuple[Sequence[Size], Any]  # shape and dtype
Options = tuple[str, dict[str, Any]]  # a table of the schema, and its fields

_SCHEMA_TYPES = {
    "Tensor": "Tensor",
    "Tensor | None": "Tensor?",
    "list[Tensor]": "Tensor[]",
    "int": "SymInt",
    "list[int]": "SymInt[]",
    "float": "float",
    "bool": "bool",
    "str": "str",
    "torch.dtype": "ScalarType",
}


class Layout(enum.Enum):
    """How an operator treats the axes of its inputs."""

    FIXED = enum.auto()  # each axis has a meaning of its own
    ELEMENTWISE = enum.auto()  # inputs broadcast, and any order of axes will do
    AXES = enum.auto()  # any order will do, if the attributes `axis` and `axes`, and those in `per_axis`, follow
    LAST_AXIS = enum.auto()  # any order will do that keeps the last axis of the first input last


class Scale(enum.Enum):
    """How the encoding of an integer kernel's result is tied to those of its data."""

    FREE = enum.auto()
    KEPT = enum.auto()  # all are the same
    PICKED = enum.auto()  # the same, and as elements are only chosen, the data needs no more range than the result
    SUM = enum.auto()  # free, but not far finer than any input's
    PRODUCT = enum.auto()  # free, but not far finer than the product of the inputs'
    FIXED = enum.auto()


@dataclass(frozen=True)
class Integer:
    """An operator's role in quantization: it has integer kernels, of these versions."""

    scale: Scale
    int8: int = 2
    int16: int | None = 3  # None if there is no such kernel
    fixed: tuple[float, int] = (1.0, 0)  # the int8 result's scale and zero point; for int16, 1 / 32768 and 0
    channels: int | None = None  # for a layer with a `filter`, the axis of it that runs over the result's channels
    hybrid: int | None = None  # the version of the kernel that takes floats with an 8-bit filter
    heavy: bool = False  # it is worth converting floats to integers for
    coarse: bool = False  # its small values matter as much as its large ones, so use it only if integers are demanded


def broadcasting(node: Node) -> Type:
    return broadcast_shapes(*(x.shape for x in node.inputs)), node.inputs[-1].dtype


def like_input(node: Node) -> Type:
    return node.inputs[0].shape, node.inputs[0].dtype


@dataclass(eq=False)
class Op:
    """An operator. Calling it on tensors calls its torch custom op; calling it on graph values adds a node.

    The kernel's positional parameters are the tensors, and its keyword-only ones are the attributes.
    """

    kernel: Callable[..., Any]
    code: int | None  # in BuiltinOperator; None if it never reaches a file
    result: Callable[[Node], Type | list[Type]] = like_input
    dtypes: frozenset[str] = FLOAT  # of the data: the inputs that are not in `indices`
    indices: tuple[str, ...] = ()  # inputs with a dtype of their own, such as indices and conditions
    max_rank: int = 8
    layout: Layout = Layout.FIXED
    per_axis: dict[str, Any] = field(default_factory=dict)  # list attributes, and the entry that leaves an axis be
    broadcasts: bool = True  # for elementwise operators
    moves: bool = False  # every element of the result is an element of the data
    operands: Callable[[Node], list[Any]] | None = None  # the inputs in the file; numbers become int32 tensors
    options: Callable[[Node], Options] | None = None
    version: Callable[[Node], int] = lambda node: 1
    random: bool = False
    integer: Integer | None = None

    def __post_init__(self) -> None:
        self.name = self.kernel.__name__
        self.parameters = list(inspect.signature(self.kernel).parameters.values())
        keywords = [p for p in self.parameters if p.kind is p.KEYWORD_ONLY]
        self.tensors = [p.name for p in self.parameters if p.kind is not p.KEYWORD_ONLY]
        self.defaults = {p.name: p.default for p in keywords if p.default is not p.empty}
        self.graphs = [p.name for p in keywords if p.annotation == "Graph"]
        self.variadic = bool(self.tensors) and self.parameters[0].annotation == "list[Tensor]"
        OPS[self.name] = self

    def __call__(self, *args: Any, **attrs: Any) -> Any:
        inputs = list(args[0]) if self.variadic else [*args, *[None] * (len(self.tensors) - len(args))]
        if any(isinstance(x, Value) for x in inputs):
            return self.emit(self._without_numbers(inputs, constant), attrs)
        inputs = self._without_numbers(inputs, lambda number, dtype: torch.scalar_tensor(number, dtype=dtype))
        return self.custom_op(inputs, **attrs) if self.variadic else self.custom_op(*inputs, **attrs)

    def emit(self, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> Any:
        outputs = current_builder().emit(self, inputs, self.defaults | attrs)
        return outputs[0] if len(outputs) == 1 and not self.graphs else tuple(outputs)

    def run(self, tensors: Sequence[Any], attrs: dict[str, Any]) -> Sequence[torch.Tensor]:
        result = self.kernel(list(tensors), **attrs) if self.variadic else self.kernel(*tensors, **attrs)
        return result if isinstance(result, (tuple, list)) else [result]

    def data(self, inputs: Sequence[Any]) -> list[int]:
        """The positions of the inputs that `dtypes` speaks of."""
        return [
            position
            for position, x in enumerate(inputs)
            if x is not None and (self.variadic or self.tensors[position] not in self.indices)
        ]

    def version_in_file(self, node: Node) -> int:
        data = [node.inputs[position] for position in self.data(node.inputs)]
        if not self.integer or not any(x.encoding for x in data):
            return self.version(node)
        kernels = {torch.int8: self.integer.int8, torch.int16: self.integer.int16, torch.float32: self.integer.hybrid}
        return max(self.version(node), kernels[data[0].dtype] or 1)

    @functools.cached_property
    def custom_op(self) -> Any:
        def declaration(parameter: inspect.Parameter) -> str:
            default = repr(parameter.default).replace("'", '"')
            text = f"{_SCHEMA_TYPES[parameter.annotation]} {parameter.name}"
            return text if parameter.default is parameter.empty else f"{text}={default}"

        parts = list(map(declaration, self.parameters))
        if len(parts) > len(self.tensors):
            parts.insert(len(self.tensors), "*")
        returns = self.kernel.__annotations__["return"].replace("tuple[", "(").replace("]", ")")
        library = _library()
        library.define(f"{self.name}({', '.join(parts)}) -> {returns}")
        library.impl(self.name, self.kernel, "CompositeExplicitAutograd")
        return getattr(getattr(torch.ops, NAMESPACE), self.name).default

    def _without_numbers(self, inputs: list[Any], make: Callable[[Any, Any], Any]) -> list[Any]:
        """A number stands for a tensor of rank 0, with the dtype of the data beside it."""
        numbers = [i for i, x in enumerate(inputs) if isinstance(x, (int, float)) or is_symbolic(x)]
        for position in numbers:
            dtype = next(inputs[i].dtype for i in self.data(inputs) if i not in numbers)
            inputs[position] = make(inputs[position], dtype)
        return inputs

    def __repr__(self) -> str:
        return f"tfl.{self.name}"


def op(code: int | None, **facts: Any) -> Callable[[Callable[..., Any]], Op]:
    """Declare an operator. The function computes what the LiteRT kernel does; `facts` are fields of `Op`."""
    return lambda kernel: Op(kernel, code, **facts)


def constant(data: Any, dtype: torch.dtype) -> Constant:
    return Constant.of(torch.tensor(data, dtype=dtype))


def fused(node: Node) -> dict[str, int]:
    return {"FusedActivationFunction": getattr(ActivationFunctionType, node.activation)}


ACTIVATIONS = {"RELU": (0.0, float("inf")), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0)}


def activate(x: torch.Tensor, activation: str) -> torch.Tensor:
    return x if activation == "NONE" else x.clamp(*ACTIVATIONS[activation])


@functools.cache
def _library() -> Any:
    return torch.library.Library(NAMESPACE, "DEF")
