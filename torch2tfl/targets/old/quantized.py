"""Quantized operators in the forms that 2.14 has kernels for. No weight is rounded again."""

import functools
from dataclasses import replace

import torch

from torch2tfl.ir import Constant, Encoding, Graph, Node, Value, mapped
from torch2tfl.ir.sizes import numel
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted
from torch2tfl.transforms import RuleSet
from torch2tfl.transforms.expansions.quantized import through_floats

RULES = RuleSet()


def with_old_kernels(graph: Graph) -> Graph:
    rules, split = RuleSet(RULES), functools.cache(_split)  # the cache keeps tied weights one tensor

    @rules.rule(tfl.embedding_lookup)
    def scale_after_gathering(node: Node) -> Value | None:
        if not _holds(node.table, "int8"):
            return None
        table, scales = split(node.table)
        rows = tfl.dequantize(tfl.gather(table, node.index, axis=0))
        return tfl.mul(rows, tfl.gather(tfl.reshape(scales, shape=[scales.numel(), 1]), node.index, axis=0))

    @rules.rule(tfl.fully_connected, once=True)
    def scale_after_multiplying(node: Node) -> Value | None:
        """The kernel for floats and 8-bit weights takes one scale."""
        if node.x.encoding or not _holds(node.filter, "int8"):
            return None
        filter, scales = split(node.filter)
        sums = tfl.fully_connected(node.x, filter)
        if node.bias is None:
            return tfl.mul(sums, scales, activation=node.activation)
        return tfl.add(tfl.mul(sums, scales), node.bias, activation=node.activation)

    return rules(graph)


@RULES.rule(tfl.quantize)
def widen_through_floats(node: Node) -> Value | None:
    widens = node.x.encoding and _holds(node.out, "int16") and not _holds(node.x, "int16")
    return node.again(tfl.dequantize(node.x)) if widens else None


@RULES.rule(tfl.fully_connected, tfl.conv_2d, once=True)
def int16_layer(node: Node) -> Value | None:
    """Sums in int32 came with later versions, and FULLY_CONNECTED is right only for a matrix."""
    if not _holds(node.x, "int16"):
        return None
    bias = node.bias and mapped(lambda x: x, None, replace(node.bias.encoding, dtype="int64"), node.bias)
    if node.op is tfl.conv_2d or node.x.ndim == 2:
        return node.again(bias=bias)
    matrix = tfl.reshape(node.x, shape=[numel(node.x.shape[:-1]), node.x.shape[-1]])
    return tfl.reshape(node.again(x=matrix, bias=bias), shape=list(node.out.shape))


@RULES.rule(tfl.dynamic_update_slice)
def int16_update_in_int32(node: Node) -> Value | None:
    if not _holds(node.x, "int16"):
        return None
    updated = node.again(*(casted(x, torch.int32) for x in node.inputs), encoding=None)
    return tfl.cast(updated, dtype=torch.int16, encoding=node.out.encoding)


@RULES.rule(tfl.gelu)
def int16_gelu_in_float(node: Node) -> Value | None:
    if not _holds(node.x, "int16"):
        return None
    return through_floats(node)


def _holds(value: Value, dtype: str) -> bool:
    return bool(value.encoding and value.encoding.dtype == dtype)


def _split(weights: Constant) -> tuple[Constant, Constant]:
    """The same integers with a scale of 1, and the scale of each row."""
    assert weights.encoding
    scales = torch.as_tensor(weights.encoding.scale, dtype=torch.float32).expand(weights.shape[0]).contiguous()
    return mapped(lambda x: x, None, Encoding("int8", 1.0), weights), Constant.of(scales, f"{weights.name}.scales")
