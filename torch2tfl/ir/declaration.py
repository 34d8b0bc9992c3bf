"""`@op`: everything about one LiteRT operator, in one place. The declarations themselves are in `ops/`."""

from __future__ import annotations

import enum
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tflite import ActivationFunctionType

from torch2tfl.ir.builder import current_builder
from torch2tfl.ir.dtypes import FLOAT
from torch2tfl.ir.graph import Node
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.ir.sizes import Size, broadcast_shapes, is_symbolic
from torch2tfl.ir.values import Constant, Value

NAMESPACE = "torch2tfl"
OPS: dict[str, Op] = {}


# A kernel's annotations give its operands their roles. A plain `Tensor` is data.
Weights: TypeAlias = "Tensor"
Bias: TypeAlias = "Tensor"
Index: TypeAlias = "Tensor"
Condition: TypeAlias = "Tensor"
Subgraph: TypeAlias = "Callable[[Sequence[Tensor]], list[Tensor]]"  # a nested graph, as the kernel gets it

Result: TypeAlias = "tuple[Sequence[Size], torch.dtype]"
Declare: TypeAlias = "Callable[[Callable[..., Any]], Op]"  # what `op` returns, for a family to share its facts
OptionsTable = tuple[str, dict[str, Any]]  # a table of the schema, and its fields

_SCHEMA_TYPES = {
    **dict.fromkeys(("Tensor", "Weights", "Bias", "Index", "Condition"), "Tensor"),
    "Bias | None": "Tensor?",
    "list[Tensor]": "Tensor[]",
    "int": "SymInt",
    "list[int]": "SymInt[]",
    "float": "float",
    "bool": "bool",
    "str": "str",
    "torch.dtype": "ScalarType",
}


class Role(enum.Enum):
    """What an operand is to its operator. The values are the annotations."""

    DATA = "Tensor"
    WEIGHTS = "Weights"  # a layer's `filter`
    BIAS = "Bias"
    INDEX = "Index"
    CONDITION = "Condition"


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
class IntegerKernel:
    """What the quantizer needs to know of an operator that has integer kernels, and their versions in the file."""

    scale: Scale
    int8: int = 2
    int16: int | None = 3  # None if there is no such kernel
    fixed: tuple[float, int] = (1.0, 0)  # the int8 result's scale and zero point; for int16, 1 / 32768 and 0
    hybrid: tuple[int, int] | None = None  # of the kernel for floats and 8-bit weights: with one scale, and per channel
    heavy: bool = False  # it is worth converting floats to integers for
    coarse: bool = False  # its small values matter as much as its large ones, so use it only if integers are demanded


def broadcasting(node: Node) -> Result:
    return broadcast_shapes(*(x.shape for x in node.inputs)), node.inputs[-1].dtype


def like_input(node: Node) -> Result:
    return node.inputs[0].shape, node.inputs[0].dtype


@dataclass(eq=False)
class Op:
    """An operator. Calling it on tensors calls its torch custom op; calling it on graph values adds a node.

    The kernel's positional parameters are the tensors, and its keyword-only ones are the attributes.
    """

    kernel: Callable[..., Any]
    code: int | None  # in BuiltinOperator; None if it never reaches a file
    result: Callable[[Node], Result | list[Result]] = like_input
    dtypes: frozenset[str] = FLOAT  # of the inputs but for indices and conditions
    channel_axis: int = 0  # the axis of a layer's weights that runs over the result's channels
    max_rank: int = 8
    layout: Layout = Layout.FIXED
    per_axis: dict[str, Any] = field(default_factory=dict)  # list attributes, and the entry that leaves an axis be
    broadcasts: bool = True  # for elementwise operators
    moves: bool = False  # every element of the result is an element of the data
    # The inputs in the file, where numbers become int32 tensors. In a tuple, a string names a parameter.
    operands: Callable[[Node], list[Any]] | tuple[str | Callable[[Node], Any], ...] | None = None
    options: Callable[[Node], OptionsTable] | None = None
    version: Callable[[Node], int] = lambda node: 1
    random: bool = False
    folds: bool = True  # whether it may be evaluated on constants
    integer: IntegerKernel | None = None

    def __post_init__(self) -> None:
        self.name = self.kernel.__name__
        self.parameters = list(inspect.signature(self.kernel).parameters.values())
        keywords = [p for p in self.parameters if p.kind is p.KEYWORD_ONLY]
        self.tensors = [p.name for p in self.parameters if p.kind is not p.KEYWORD_ONLY]
        self.defaults = {p.name: p.default for p in keywords if p.default is not p.empty}
        self.graphs = [p.name for p in keywords if p.annotation == "Subgraph"]
        self.roles = [Role(re.findall(r"[A-Z]\w+", p.annotation)[0]) for p in self.parameters[: len(self.tensors)]]
        self.is_layer = Role.WEIGHTS in self.roles
        self._data = [role not in (Role.INDEX, Role.CONDITION) for role in self.roles]
        self.variadic = bool(self.tensors) and self.parameters[0].annotation == "list[Tensor]"
        OPS[self.name] = self

    def __call__(self, *args: Any, **attrs: Any) -> Any:
        inputs = list(args[0]) if self.variadic else [*args, *[None] * (len(self.tensors) - len(args))]
        if any(isinstance(x, Value) for x in inputs):
            return self.emit(self._without_numbers(inputs, constant), attrs)
        inputs = self._without_numbers(inputs, lambda number, dtype: torch.scalar_tensor(number, dtype=dtype))
        return self.custom_op(inputs, **attrs) if self.variadic else self.custom_op(*inputs, **attrs)

    def emit(self, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> Any:
        """The attribute `encoding` is the result's. Without it, an operator that keeps its data's scale does so."""
        attrs = self.defaults | attrs
        keeps = self.integer and self.integer.scale in (Scale.KEPT, Scale.PICKED)
        first = inputs[self.data(inputs)[0]] if keeps else None
        encoding = attrs.pop("encoding", first and first.encoding)
        outputs = current_builder().emit(self, inputs, attrs, encoding=encoding)
        return outputs[0] if len(outputs) == 1 and not self.graphs else tuple(outputs)

    def run(self, tensors: Sequence[Any], attrs: dict[str, Any]) -> Sequence[torch.Tensor]:
        result = self.kernel(list(tensors), **attrs) if self.variadic else self.kernel(*tensors, **attrs)
        return result if isinstance(result, (tuple, list)) else [result]

    def data(self, inputs: Sequence[object]) -> list[int]:
        """The positions of the inputs that `dtypes` speaks of."""
        return [at for at, x in enumerate(inputs) if x is not None and (self.variadic or self._data[at])]

    def operands_in_file(self, node: Node) -> list[Any]:
        if isinstance(self.operands, tuple):
            return [getattr(node, one) if isinstance(one, str) else one(node) for one in self.operands]
        return self.operands(node) if self.operands else node.inputs

    def position_in_file(self, role: Role) -> int | None:
        """Of the first operand with this role."""
        if role not in self.roles:
            return None
        at = self.roles.index(role)
        return self.operands.index(self.tensors[at]) if isinstance(self.operands, tuple) else at

    def version_in_file(self, node: Node) -> int:
        if not self.integer or not any(x.encoding for x in node.data):
            return self.version(node)
        versions = {torch.int8: self.integer.int8, torch.int16: self.integer.int16}
        if self.integer.hybrid and not node.x.encoding:
            versions[torch.float32] = self.integer.hybrid[not isinstance(node.filter.encoding.scale, float)]
        return max(self.version(node), versions.get(node.data[0].dtype) or 1)

    @functools.cached_property
    def custom_op(self) -> Callable[..., Any]:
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


def op(code: int | None, **facts: Any) -> Declare:
    """Declare an operator. The function computes what the LiteRT kernel does; `facts` are fields of `Op`."""
    return lambda kernel: Op(kernel, code, **facts)


def constant(data: object, dtype: torch.dtype) -> Constant:
    return Constant.of(torch.tensor(data, dtype=dtype))


def fused(node: Node) -> dict[str, int]:
    return {"FusedActivationFunction": getattr(ActivationFunctionType, node.activation)}


ACTIVATIONS = {"RELU": (0.0, float("inf")), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0)}


def activate(x: torch.Tensor, activation: str) -> torch.Tensor:
    return x if activation == "NONE" else x.clamp(*ACTIVATIONS[activation])


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library(NAMESPACE, "DEF")
