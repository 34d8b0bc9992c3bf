"""Building the quantized graph that a plan describes, with QUANTIZE or DEQUANTIZE wherever two encodings meet."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from torch2tfl.ir import Builder, Constant, Encoding, Graph, Node, Role, Scale, Type, Value, current_builder, mapped
from torch2tfl.ir.sizes import numel
from torch2tfl.ops import tfl
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.ops.shaping import activated, casted
from torch2tfl.options import FLOAT, Mode
from torch2tfl.quantize.layers import weights_of
from torch2tfl.quantize.plan import Choice, Plan
from torch2tfl.quantize.prequantized import encoding_chosen_by
from torch2tfl.quantize.ranges import rounded
from torch2tfl.quantize.weights import integer_bias, rows_are_alike, scale_of

FINEST = 1 / 250  # of a result's scale, to what it is computed from: kernels refuse to multiply by 256 or more
SMALLEST_HALVED = 1024  # elements of a constant other than weights
Encodings = Sequence[Encoding | None]  # None for floats, and for what never was float


class Activations(Protocol):
    masks: dict[Value, float]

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
    kernels: QuantizedKernels
    boundary: str = "float32"
    carried: str = "float32"
    float_outputs: bool = False  # the boundary is that of the inputs alone


def emit(graph: Graph, recipe: Recipe) -> Graph:
    def at_boundary(value: Value) -> Encoding | None:
        if value.dtype != torch.float32 or recipe.boundary == "float32":
            return None
        own = recipe.activations.encoding(value, recipe.boundary.removeprefix("u"))
        while moved := value.made_by(tfl.reshape, tfl.transpose):  # a softmax keeps its whole range through these
            value = moved.x
        fixed = value.node and value.node in recipe.plan and _fixed(value.node, own.dtype)
        own = fixed or own
        return replace(own, dtype="uint8", zero_point=own.zero_point + 128) if recipe.boundary == "uint8" else own

    inputs, outputs = (len(values) - len(graph.state) for values in (graph.inputs, graph.outputs))
    state = _carried(recipe, recipe.carried, graph.state, graph.inputs[inputs:], graph.outputs[outputs:])
    tables = {node.x for node, choice in recipe.plan.items() if choice.mode.integer and node.op is tfl.gather}
    emitter = _Emitter(recipe, tables, {})
    takes = map(at_boundary, graph.inputs[:inputs])
    returns = (None if recipe.float_outputs else at_boundary(y) for y in graph.outputs[:outputs])
    result = emitter.graph(graph, [*takes, *state], [*returns, *state])
    return replace(result, state=list(map(emitter.constant, graph.state, state)))


class _Emitter:
    """For one graph. `tables` are the weights that can have only one scale; `constants` is shared between graphs."""

    def __init__(self, recipe: Recipe, tables: set[Value], constants: dict[Hashable, Constant]) -> None:
        self.recipe, self.tables, self.constants = recipe, tables, constants
        self.made: dict[Value, Value] = {}  # each old value in the encoding that its operator gives it

    def graph(self, graph: Graph, takes: Encodings, returns: Encodings) -> Graph:
        def visit(node: Node, _: object) -> Sequence[Value]:
            results = self.node(node, self.recipe.plan.get(node, Choice(FLOAT)).mode)
            self.made.update(zip(node.outputs, results, strict=True))
            return results

        inputs = [Value(*type) for type in map(_type, graph.inputs, takes)]
        self.made.update(zip(graph.inputs, inputs, strict=True))
        with Builder() as builder:
            builder.inline(graph, inputs, visit)
            return builder.finish(graph, inputs, list(map(self.get, graph.outputs, returns)))

    def node(self, node: Node, mode: Mode) -> Sequence[Value]:
        if node.op is tfl.fake_quantize:
            return [self.get(node.x, encoding_chosen_by(node))]
        if node.op is tfl.shape:
            return _again(node, [self.made.get(node.x, node.x)])
        if node.op.graphs:
            return self.control(node, mode.activations)
        if mode.integer:
            return self.integer(node, mode)
        weights = weights_of(node)
        if mode.weights == "float16":
            return _again(node, [self.halved(x, x is weights) for x in node.inputs])
        if not (mode.bits and weights):
            return _again(node, list(map(self.get, node.inputs)))
        filter = self.recipe.filters.filter(node, weights, mode.bits)
        if node.op is tfl.gather:
            ids = tfl.reshape(casted(self.get(node.index), torch.int32), shape=[numel(node.index.shape)])
            return [tfl.reshape(tfl.embedding_lookup(ids, filter), shape=list(node.out.shape))]
        x, bias = self.get(node.x), self.recipe.filters.bias(node, filter)
        if mode.blockwise:  # the builtin kernel ignores a fused activation
            return [activated(node.again(x=x, filter=filter, bias=bias, activation="NONE"), node.activation)]
        return _again(node, _of_layer(node, x, filter if mode.dynamic else tfl.dequantize(filter), bias))

    def integer(self, node: Node, mode: Mode) -> Sequence[Value]:
        kernel, dtype = self.recipe.kernels.of(node), mode.activations
        assert kernel and mode.bits
        activations, filters, weights = self.recipe.activations, self.recipe.filters, weights_of(node)
        result = _fixed(node, dtype)
        if weights and node.op.is_layer:
            prefers_one = node.op is tfl.fully_connected and not self.recipe.kernels.per_channel_dense
            one_scale = weights in self.tables or (prefers_one and rows_are_alike(node, weights))
            x, filter = self.any(node.x, dtype), filters.filter(node, weights, mode.bits, one_scale)
            inputs = _of_layer(node, x, *integer_bias(node, filters.bias(node, filter), filter, x))
        elif weights and dtype == "int8":
            inputs = [filters.filter(node, weights, 8, one_scale=True), self.get(node.index)]
            result = inputs[0].encoding
        elif kernel.scale in (Scale.KEPT, Scale.PICKED):
            first, *others = node.data
            result = activations.encoding(node.out, dtype) if others else self.any(first, dtype).encoding
            inputs = [self.get(x, result) for x in node.inputs]
        else:
            inputs = [self.any(x, dtype) for x in node.inputs]
        if result is None and node.out.dtype == torch.float32:
            result = activations.encoding(node.out, dtype)
            scales = [float(torch.as_tensor(scale_of(x)).max()) for x in inputs[:2]]
            least = FINEST * {Scale.SUM: max(scales), Scale.PRODUCT: math.prod(scales)}.get(kernel.scale, 0)
            result = replace(result, scale=float(np.float32(max(result.step, least))))
        return _again(node, inputs, [result] * len(node.outputs))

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
        return _again(node, inputs, returns, **graphs)

    def halved(self, value: Value | None, is_weights: bool) -> Value | None:
        if not isinstance(value, Constant) or value.dtype != torch.float32:
            return self.get(value)
        if not is_weights and (value.numel() < SMALLEST_HALVED or not _suits_half(value)):
            return value
        half = mapped(torch.Tensor.half, "halved", torch.float16, value)
        return tfl.dequantize(self.constants.setdefault(value, half))

    def any(self, value: Value, dtype: str) -> Value:
        """The value in some encoding of this dtype: the one it was made in, if that will do."""
        made = self.made.get(value, value)
        if made.encoding and made.encoding.dtype == dtype:
            return made
        return self.get(value, self.recipe.activations.encoding(value, dtype))

    def get(self, value: Value | None, encoding: Encoding | None = None) -> Any:
        """The value in this encoding, or in float. The builder shares a conversion between its readers."""
        if value is None or isinstance(value, Constant):
            return value and self.constant(value, encoding)
        made = self.made[value]
        if value.dtype != torch.float32 or made.encoding == encoding:
            return made
        if (depth := self.recipe.activations.masks.get(value)) and not made.encoding:
            made = tfl.maximum(made, -100 * depth)  # the builtin QUANTIZE overflows on infinity
        return tfl.quantize(made, encoding=encoding) if encoding else tfl.dequantize(made)

    def constant(self, value: Constant, encoding: Encoding | None) -> Constant:
        if encoding is None or value.dtype != torch.float32:
            return value
        if (key := (value, encoding)) not in self.constants:
            self.constants[key] = mapped(lambda x: rounded(x, encoding), encoding, encoding, value)
        return self.constants[key]


def _again(node: Node, inputs: Sequence[Value | None], encodings: Encodings = (), **graphs: Graph) -> Sequence[Value]:
    types = list(map(_type, node.outputs, encodings or [None] * len(node.outputs)))
    return current_builder().emit(node.op, inputs, node.attrs | graphs, types)


def _of_layer(node: Node, x: Value, filter: Value, bias: Value | None) -> list[Any]:
    """Its inputs, in the declaration's order."""
    return [{Role.DATA: x, Role.WEIGHTS: filter, Role.BIAS: bias}[role] for role in node.op.roles]


def _type(like: Value, encoding: Encoding | None) -> Type:
    return like.type.encoded(encoding if like.dtype == torch.float32 else None)


def _fixed(node: Node, dtype: str) -> Encoding | None:
    if not node.op.integer or node.op.integer.scale is not Scale.FIXED:
        return None
    return Encoding(dtype, 2.0**-15) if dtype == "int16" else Encoding(dtype, *node.op.integer.fixed)


def _carried(recipe: Recipe, dtype: str, *stations: Sequence[Value]) -> Encodings:
    """An encoding for each position, which holds at all the stations that a carried value passes."""
    covering, integer = recipe.activations.covering, dtype != "float32"
    carried = map(list, zip(*stations, strict=True))
    return [covering(values, dtype) if integer and values[0].dtype == torch.float32 else None for values in carried]


def _suits_half(value: Constant) -> bool:
    """Tables of positions or frequencies may need every bit, and weights do not: those have small magnitudes."""
    return 1e-3 < value.peak() < 64
