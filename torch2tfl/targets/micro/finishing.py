"""The rewrites that need encodings, and so come after quantization."""

import copy
from dataclasses import replace
from typing import Any

import torch

from torch2tfl.ops import quantized, tfl
from torch2tfl.ops.declare import Op
from torch2tfl.ops.graph import Constant, Encoding, Graph, Node, Value
from torch2tfl.ops.shaping import casted
from torch2tfl.ops.sizes import static
from torch2tfl.targets.micro.kernels import SOFTMAX_TOTAL
from torch2tfl.targets.micro.substitutes import gelu
from torch2tfl.targets.sweeping import added, decoded, swept

TABULATED = ("gelu", "exp", "log", "sqrt")  # LiteRT has int8 kernels for them, and TFLite Micro has not
_BYTES = Encoding("uint8", 1.0)
_RELABEL = copy.copy(tfl.reshape)  # gives bytes a scale, or takes it away
_RELABEL.integer = None


def finish(graph: Graph) -> Graph:
    """Layers that an integer graph leaves in float get float weights too: no kernel mixes the two."""
    integer = any(y.encoding for node in graph.walk() for y in node.outputs)
    expanded: dict[Value, Constant] = {}

    def replacement(node: Node) -> Value | None:
        if integer and (weights := _weights_beside_floats(node)):
            node.inputs[node.inputs.index(weights)] = expanded.setdefault(weights, decoded(weights, torch.float32))
        return _replacement(node)

    return swept(graph, replacement)


def _weights_beside_floats(node: Node) -> Constant | None:
    if not node.outputs or node.out.dtype != torch.float32:
        return None
    return next((x for x in node.inputs if isinstance(x, Constant) and x.encoding and x.encoding.dtype == "int8"), None)


def _replacement(node: Node) -> Value | None:
    op, x = node.op, node.inputs[0] if node.inputs else None
    if x is None or not static(*x.shape):
        return None
    if op.name in TABULATED and x.dtype == torch.int8:
        return _looked_up(node)
    if op.name == "gelu" and x.dtype == torch.float32:
        return gelu(node)
    if op is quantized.dequantize and not x.encoding and x.dtype == torch.float32:
        return x
    if op is quantized.quantize and node.out.dtype == torch.uint8 and x.dtype != torch.int8:
        signed = replace(node.out.encoding, dtype="int8", zero_point=node.out.encoding.zero_point - 128)
        return _encoded(op, [_encoded(op, [x], node.out, signed)], node.out, node.out.encoding)
    if op is tfl.softmax and x.dtype == torch.int8 and x.shape[-1:] >= (SOFTMAX_TOTAL,):
        wide = _encoded(op, [x], node.out, Encoding("int16", 2.0**-16, -(2**15)))
        return _encoded(quantized.quantize, [wide], node.out, node.out.encoding)
    if op is tfl.copy and x.dtype == torch.bool:
        return added(tfl.logical_or, [x, x], Value(x.shape, x.dtype))
    if op in (tfl.cast, tfl.copy) and torch.uint8 in (x.dtype, node.out.dtype):
        return _cast_of_bytes(x, node.out.dtype)
    return None


def _looked_up(node: Node) -> Value:
    """An int8 tensor has 256 values, so a function of it is a table."""
    given, wanted = node.x.encoding, node.out.encoding
    real = (torch.arange(-128.0, 128.0) - given.zero_point) * given.scale
    results = node.op.run([real], node.attrs)[0].nan_to_num(nan=-torch.inf) / wanted.scale + wanted.zero_point
    table = Constant.of(results.round().clamp(-128, 127).to(torch.int8), "table")
    table.encoding = wanted
    return _encoded(tfl.gather, [table, tfl.add(tfl.cast(node.x, dtype=torch.int32), 128)], node.out, wanted, axis=0)


def _cast_of_bytes(x: Value, dtype: torch.dtype) -> Value:
    """Only QUANTIZE and DEQUANTIZE take uint8. With a scale of 1, they cast."""
    shape = list(x.shape)
    if x.dtype == torch.uint8:
        x = _encoded(quantized.dequantize, [_encoded(_RELABEL, [x], x, _BYTES, shape=shape)], x, None)
    if dtype != torch.uint8:
        return casted(casted(x, torch.int32), dtype) if dtype == torch.int8 else casted(x, dtype)
    shifted = _encoded(
        tfl.cast, [tfl.sub(casted(x, torch.int32), 128)], x, Encoding("int8", 1.0, -128), dtype=torch.int8
    )
    return _RELABEL(_encoded(quantized.quantize, [shifted], x, _BYTES), shape=shape)


def _encoded(op: Op, inputs: list[Value], like: Value, encoding: Encoding | None, **attrs: Any) -> Value:
    result = Value(like.shape, getattr(torch, encoding.dtype) if encoding else torch.float32)
    result.encoding = encoding
    return added(op, inputs, result, **attrs)
