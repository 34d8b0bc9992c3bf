"""Rewriting a quantized graph, whose encodings `rebuild` and the operators' own calls would lose."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch2tfl.ops.builder import Builder, current_builder
from torch2tfl.ops.declare import Op
from torch2tfl.ops.graph import Constant, Graph, Node, Value


def swept(graph: Graph, replacement: Callable[[Node], Value | None]) -> Graph:
    """`replacement` gets a copy of each node, which stays, with any change made to it, unless a value is returned."""
    new: dict[Any, Any] = {}
    with Builder() as builder:
        for old in graph.nodes:
            inner = {name: swept(one, replacement) for name, one in old.subgraphs().items()}
            node = Node(old.op, [new.get(x, x) for x in old.inputs], old.attrs | inner, old.origin)
            node.outputs, builder.origin = old.outputs, old.origin
            if result := replacement(node):
                new[old.out] = result
            else:
                builder.append(node)
    return replace(graph, nodes=builder.nodes, outputs=[new.get(y, y) for y in graph.outputs])


def added(op: Op, inputs: Sequence[Value | None], result: Value, **attrs: Any) -> Value:
    """A new node, whose result is given with its encoding."""
    builder = current_builder()
    result.node = Node(op, inputs, op.defaults | attrs, builder.origin)
    result.node.outputs = [result]
    return builder.append(result.node)[0]


def decoded(x: Constant, dtype: torch.dtype) -> Constant:
    """The numbers that a constant's integers stand for. It has one scale, or one for each channel."""
    encoding = x.encoding
    scale = torch.as_tensor(encoding.scale).view([-1 if axis == encoding.axis else 1 for axis in range(x.ndim)])
    return Constant.derived(x.shape, dtype, lambda: ((x.tensor().float() - encoding.zero_point) * scale).to(dtype), [x])
