"""Quantized operators in the forms that 2.14 has kernels for. No weight is rounded again."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch

from torch2tfl.ops import quantized, tfl
from torch2tfl.ops.graph import Constant, Encoding, Graph, Node, Value
from torch2tfl.ops.parts import mapped
from torch2tfl.ops.shaping import casted
from torch2tfl.ops.sizes import Size, numel
from torch2tfl.targets.sweeping import added, swept

# With one scale, the kernel for floats and 8-bit weights has an older version.
_ONE_SCALE = copy.copy(tfl.fully_connected)
_ONE_SCALE.integer = tfl.fully_connected.integer and replace(tfl.fully_connected.integer, hybrid=9)


def with_old_kernels(graph: Graph) -> Graph:
    unscaled: dict[int, tuple[Constant, Constant]] = {}  # keeps tied weights one tensor
    return swept(graph, lambda node: _replacement(node, unscaled))


def _replacement(node: Node, unscaled: dict[int, tuple[Constant, Constant]]) -> Value | None:
    def split(weights: Constant) -> tuple[Constant, Constant]:
        return unscaled.setdefault(id(weights), _split(weights))

    if node.op is quantized.embedding_lookup and _holds(node.table, "int8"):
        table, scales = split(node.table)
        rows = added(tfl.gather, [table, node.index], _like(table, node.out.shape), axis=0)
        return tfl.mul(_floats(rows), tfl.gather(tfl.reshape(scales, shape=[scales.numel(), 1]), node.index, axis=0))
    if node.op is tfl.fully_connected and not node.x.encoding and _holds(node.filter, "int8"):
        filter, scales = split(node.filter)
        sums = added(_ONE_SCALE, [node.x, filter, None], _like(node.out))
        if node.bias is None:
            return tfl.mul(sums, scales, activation=node.activation)
        return tfl.add(tfl.mul(sums, scales), node.bias, activation=node.activation)
    if node.op is quantized.quantize and node.x.encoding and _holds(node.out, "int16") and not _holds(node.x, "int16"):
        return added(quantized.quantize, [_floats(node.x)], _like(node.out))
    if not (node.inputs and _holds(node.inputs[0], "int16")):
        return None
    if node.op in (tfl.fully_connected, tfl.conv_2d):
        return _int16_layer(node)
    if node.op is tfl.dynamic_update_slice:
        updated = node.again(*(casted(x, torch.int32) for x in node.inputs))
        return added(tfl.cast, [updated], _like(node.out), dtype=torch.int16)
    if node.op is tfl.gelu:
        return added(quantized.quantize, [node.again(_floats(node.x))], _like(node.out))
    return None


def _int16_layer(node: Node) -> Value:
    """Sums in int32 came with later versions, and FULLY_CONNECTED is right only for a matrix."""
    bias = node.bias and _stored(node.bias, torch.int64, replace(node.bias.encoding, dtype="int64"))
    if node.op is tfl.conv_2d or node.x.ndim == 2:
        return added(node.op, [node.x, node.filter, bias], _like(node.out), **node.attrs)
    matrix, result = (_like(x, [numel(x.shape[:-1]), x.shape[-1]]) for x in (node.x, node.out))
    added(tfl.reshape, [node.x], matrix, shape=list(matrix.shape))
    added(node.op, [matrix, node.filter, bias], result, **node.attrs)
    return added(tfl.reshape, [result], _like(node.out), shape=list(node.out.shape))


def _holds(value: Value | None, dtype: str) -> bool:
    return bool(value and value.encoding and value.encoding.dtype == dtype)


def _split(weights: Constant) -> tuple[Constant, Constant]:
    """The same integers with a scale of 1, and the scale of each row."""
    scales = torch.as_tensor(weights.encoding.scale, dtype=torch.float32).expand(weights.shape[0]).contiguous()
    return _stored(weights, torch.int8, Encoding("int8", 1.0)), Constant.of(scales, f"{weights.name}.scales")


def _stored(value: Constant, dtype: torch.dtype, encoding: Encoding) -> Constant:
    result = mapped(lambda x: x, None, dtype, value)
    result.encoding = encoding
    return result


def _floats(x: Value) -> Value:
    return added(quantized.dequantize, [x], Value(x.shape, torch.float32))


def _like(value: Value, shape: Sequence[Size] | None = None) -> Value:
    result = Value(value.shape if shape is None else shape, value.dtype)
    result.encoding = value.encoding
    return result
