"""Building the quantized graph that a plan describes, with conversions wherever two encodings meet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from torch2tfl.ops import quantized, tfl
from torch2tfl.ops.declare import OPS, Op, Scale, constant
from torch2tfl.ops.graph import Constant, Encoding, Graph, Node, Origin, Value
from torch2tfl.ops.parts import mapped
from torch2tfl.ops.sizes import numel
from torch2tfl.quantize.layers import is_layer, weights_of
from torch2tfl.quantize.options import ACTIVATIONS
from torch2tfl.quantize.plan import FLOAT, WEIGHTS_ONLY, Choice, Plan
from torch2tfl.quantize.ranges import rounded
from torch2tfl.quantize.weights import integer_bias

FINEST = 1 / 250  # of a result's scale, to what it is computed from: kernels refuse to multiply by 256 or more
SMALLEST_HALVED = 1024  # elements of a constant other than weights
Encodings = Sequence[Encoding | None]  # None for floats, and for what never was float


class Activations(Protocol):
    masks: dict[int, float]

    def encoding(self, value: Value, dtype: str) -> Encoding: ...
    def covering(self, values: list[Value], dtype: str) -> Encoding: ...


class Filters(Protocol):
    def filter(self, node: Node, weights: Constant, bits: int, one_scale: bool = False) -> Constant: ...
    def bias(self, node: Node, filter: Constant) -> Value | None: ...


@dataclass(frozen=True)
class Recipe:
    """`boundary` and `carried` are the dtypes of the float inputs and outputs, and of float state."""

    plan: Plan
    activations: Activations
    filters: Filters
    boundary: str = "float32"
    carried: str = "float32"


def emit(graph: Graph, recipe: Recipe) -> Graph:
    def at_boundary(value: Value) -> Encoding | None:
        if value.dtype != torch.float32 or recipe.boundary == "float32":
            return None
        own = recipe.activations.encoding(value, recipe.boundary.removeprefix("u"))
        fixed = value.node and value.node in recipe.plan and _fixed(value.node, own.dtype)
        own = fixed or own
        return replace(own, dtype="uint8", zero_point=own.zero_point + 128) if recipe.boundary == "uint8" else own

    inputs, outputs = (len(values) - len(graph.state) for values in (graph.inputs, graph.outputs))
    state = _carried(recipe, recipe.carried, graph.state, graph.inputs[inputs:], graph.outputs[outputs:])
    tables = {id(node.x) for node, choice in recipe.plan.items() if choice.integer and node.op is tfl.gather}
    emitter = _Emitter(recipe, tables, {})
    result = emitter.graph(
        graph, [*map(at_boundary, graph.inputs[:inputs]), *state], [*map(at_boundary, graph.outputs[:outputs]), *state]
    )
    return replace(result, state=list(map(emitter.constant, graph.state, state)))


class _Emitter:
    """For one graph. `tables` are the weights that can have only one scale; `constants` is shared between graphs."""

    def __init__(self, recipe: Recipe, tables: set[int], constants: dict[Any, Constant]) -> None:
        self.recipe, self.tables, self.constants = recipe, tables, constants
        self.nodes: list[Node] = []
        self.origin = Origin()
        self.forms: dict[int, dict[Encoding | None, Value]] = {}  # of each old value, the first as it was made

    def graph(self, graph: Graph, takes: Encodings, returns: Encodings) -> Graph:
        inputs = list(map(_value, graph.inputs, takes))
        self.forms = {id(old): {new.encoding: new} for old, new in zip(graph.inputs, inputs, strict=True)}
        for node in graph.nodes:
            self.origin = node.origin
            for old, new in zip(node.outputs, self.node(node, self.recipe.plan.get(node, Choice(FLOAT))), strict=True):
                self.forms[id(old)] = {new.encoding: new}
        outputs = list(map(self.get, graph.outputs, returns))
        return replace(graph, inputs=inputs, nodes=self.nodes, outputs=outputs)

    def node(self, node: Node, choice: Choice) -> Sequence[Value]:
        if node.op is quantized.snap:
            return [self.get(node.x, Encoding(f"int{node.bits}", float(np.float32(node.scale)), node.zero_point))]
        if node.op is tfl.shape:
            return self.again(node, [self.made(node.x)])
        if node.op.graphs:
            return self.control(node, ACTIVATIONS.get(choice.mode, "float32"))
        if choice.integer:
            return self.integer(node, ACTIVATIONS[choice.mode])
        weights = weights_of(node)
        if choice.mode == "fp16":
            return self.again(node, [self.halved(x, x is weights) for x in node.inputs])
        if choice.mode == FLOAT or weights is None:
            return self.again(node, list(map(self.get, node.inputs)))
        filter = self.recipe.filters.filter(node, weights, 4 if choice.mode == "dynamic-int4" else 8)
        if node.op is tfl.gather:
            return [self.lookup(node, filter)]
        bias = self.recipe.filters.bias(node, filter)
        if choice.mode == "dynamic-int4" and node.activation != "NONE":  # the builtin kernel ignores a fused one
            plain = self.add(node.op, [self.get(node.x), filter, bias], [_value(node.out, None)], activation="NONE")
            return self.add(OPS[node.activation.lower()], plain, [_value(node.out, None)])
        return self.again(
            node, [self.get(node.x), self.expanded(filter) if choice.mode == WEIGHTS_ONLY else filter, bias]
        )

    def integer(self, node: Node, dtype: str) -> Sequence[Value]:
        assert node.op.integer
        rule, activations, weights = node.op.integer.scale, self.recipe.activations, weights_of(node)
        data = [node.inputs[position] for position in node.op.data(node.inputs)]
        result: Any = _fixed(node, dtype)
        if weights and is_layer(node):
            x, filter = (
                self.any(node.x, dtype),
                self.recipe.filters.filter(node, weights, 8, id(weights) in self.tables),
            )
            inputs = [x, *integer_bias(node, self.recipe.filters.bias(node, filter), filter, x)]
        elif weights and dtype == "int8":
            inputs = [self.recipe.filters.filter(node, weights, 8, one_scale=True), self.get(node.index)]
            result = inputs[0].encoding
        elif rule in (Scale.KEPT, Scale.PICKED):
            result = self.any(data[0], dtype).encoding if len(data) == 1 else activations.encoding(node.out, dtype)
            inputs = [self.get(x, result) for x in node.inputs]
        else:
            inputs = [self.any(x, dtype) for x in node.inputs]
        if result is None and node.out.dtype == torch.float32:
            result = activations.encoding(node.out, dtype)
            scales = [float(torch.as_tensor(x.encoding.scale).max()) for x in inputs[:2]]
            least = FINEST * {Scale.SUM: max(scales), Scale.PRODUCT: math.prod(scales)}.get(rule, 0)
            result = replace(result, scale=float(np.float32(max(result.scale, least))))
        return self.again(node, inputs, [result] * len(node.outputs))

    def control(self, node: Node, dtype: str) -> Sequence[Value]:
        if node.op is tfl.while_:
            takes = returns = _carried(self.recipe, dtype, node.inputs, node.body.inputs, node.body.outputs)
            inputs = list(map(self.get, node.inputs, takes))
        else:
            takes, returns = _carried(self.recipe, dtype, node.inputs[1:]), _carried(self.recipe, dtype, node.outputs)
            inputs = list(map(self.get, node.inputs, [None, *takes]))
        graphs = {
            name: _Emitter(self.recipe, self.tables, self.constants).graph(inner, takes, [None] if test else returns)
            for name, inner in node.subgraphs().items()
            for test in [name == "condition"]
        }
        return self.add(node.op, inputs, list(map(_value, node.outputs, returns)), **(node.attrs | graphs))

    def lookup(self, node: Node, table: Constant) -> Value:
        ids, count = self.get(node.index), numel(node.index.shape)
        if ids.dtype != torch.int32:
            (ids,) = self.add(tfl.cast, [ids], [Value(ids.shape, torch.int32)], dtype=torch.int32)
        (ids,) = self.add(tfl.reshape, [ids], [Value([count], torch.int32)], shape=[count])
        rows = self.add(quantized.embedding_lookup, [ids, table], [Value([count, table.shape[1]], torch.float32)])
        return self.add(tfl.reshape, rows, [_value(node.out, None)], shape=list(node.out.shape))[0]

    def halved(self, value: Any, is_weights: bool) -> Any:
        if not isinstance(value, Constant) or value.dtype != torch.float32:
            return self.get(value)
        if not is_weights and (value.numel() < SMALLEST_HALVED or not _suits_half(value)):
            return value
        half = mapped(torch.Tensor.half, "halved", torch.float16, value)
        return self.expanded(self.constants.setdefault(id(value), half))

    def expanded(self, stored: Constant) -> Value:
        if id(stored) not in self.forms:
            self.forms[id(stored)] = {
                None: self.add(quantized.dequantize, [stored], [Value(stored.shape, torch.float32)])[0]
            }
        return self.forms[id(stored)][None]

    def made(self, value: Value) -> Value:
        return value if isinstance(value, Constant) else next(iter(self.forms[id(value)].values()))

    def any(self, value: Value, dtype: str) -> Value:
        """The value in some encoding of this dtype: the one it was made in, if that will do."""
        made = self.made(value)
        if made.encoding and made.encoding.dtype == dtype:
            return made
        return self.get(value, self.recipe.activations.encoding(value, dtype))

    def get(self, value: Any, encoding: Encoding | None = None) -> Any:
        if value is None or isinstance(value, Constant):
            return value and self.constant(value, encoding)
        forms, made = self.forms[id(value)], self.made(value)
        if value.dtype != torch.float32:
            return made
        if encoding not in forms:
            depth = self.recipe.activations.masks.get(id(value))
            if depth and not made.encoding:  # the builtin QUANTIZE overflows on infinity
                floor = constant(-100 * depth, torch.float32)
                (made,) = self.add(tfl.maximum, [made, floor], [_value(value, None)])
            op = quantized.quantize if encoding else quantized.dequantize
            (forms[encoding],) = self.add(op, [made], [_value(value, encoding)])
        return forms[encoding]

    def constant(self, value: Constant, encoding: Encoding | None) -> Constant:
        if encoding is None or value.dtype != torch.float32:
            return value
        if (key := (id(value), encoding)) not in self.constants:
            dtype = getattr(torch, encoding.dtype)
            self.constants[key] = mapped(lambda x: rounded(x, encoding), encoding, dtype, value)
            self.constants[key].encoding = encoding
        return self.constants[key]

    def again(self, node: Node, inputs: list[Any], encodings: Encodings | None = None) -> Sequence[Value]:
        return self.add(
            node.op, inputs, list(map(_value, node.outputs, encodings or [None] * len(node.outputs))), **node.attrs
        )

    def add(self, op: Op, inputs: Sequence[Any], outputs: list[Value], /, **attrs: Any) -> list[Value]:
        self.nodes.append(Node(op, inputs, attrs, self.origin))
        self.nodes[-1].outputs = outputs
        for value in outputs:
            value.node = self.nodes[-1]
        return outputs


def _value(like: Value, encoding: Encoding | None) -> Value:
    if encoding is None or like.dtype != torch.float32:
        return Value(like.shape, like.dtype)
    value = Value(like.shape, getattr(torch, encoding.dtype))
    value.encoding = encoding
    return value


def _fixed(node: Node, dtype: str) -> Encoding | None:
    if not node.op.integer or node.op.integer.scale is not Scale.FIXED:
        return None
    return Encoding(dtype, 2.0**-15) if dtype == "int16" else Encoding(dtype, *node.op.integer.fixed)


def _carried(recipe: Recipe, dtype: str, *stations: Sequence[Value]) -> Encodings:
    """An encoding for each position, which holds at all the stations that a carried value passes."""
    return [
        recipe.activations.covering(list(values), dtype)
        if values[0].dtype == torch.float32 and dtype != "float32"
        else None
        for values in zip(*stations, strict=True)
    ]


def _suits_half(value: Constant) -> bool:
    """Tables of positions or frequencies may need every bit, and weights do not: those have small magnitudes."""
    return 1e-3 < value.peak() < 64
