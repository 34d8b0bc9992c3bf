"""int64 as int32, inputs and outputs too. What is known to need 64 bits keeps them, and so do state and loops."""

from dataclasses import replace
from typing import Any

import torch

from torch2tfl.ops import tfl
from torch2tfl.ops.bounds import bounds, within
from torch2tfl.ops.builder import Builder, current_builder, rebuild
from torch2tfl.ops.graph import Constant, Graph, Node, Value
from torch2tfl.ops.shaping import casted
from torch2tfl.targets.wrapping import INT32, may_wrap, origin_in_int32

HASHING = 2**16  # a factor this large is there to fill 64 bits


def narrowed(graph: Graph) -> Graph:
    if not any(x and x.dtype == torch.int64 for x in _values(graph)):
        return graph
    given, returned = (len(values) - len(graph.state) for values in (graph.inputs, graph.outputs))
    inputs = [
        Value(x.shape, torch.int32) if x.dtype == torch.int64 and position < given else x
        for position, x in enumerate(graph.inputs)
    ]
    with Builder() as before:
        widened = [casted(new, old.dtype) for new, old in zip(inputs, graph.inputs, strict=True)]
    inner = rebuild(graph, _in_int32, widened)
    with Builder() as after:
        outputs = [_narrow(y) or y for y in inner.outputs[:returned]] + inner.outputs[returned:]
    return replace(inner, inputs=inputs, nodes=before.nodes + inner.nodes + after.nodes, outputs=outputs).pruned()


def _values(graph: Graph) -> list[Value]:
    return [*graph.inputs, *graph.outputs, *(x for node in graph.walk() for x in node.inputs)]


def _narrow(x: Value | None) -> Value | None:
    """The same numbers without int64, if they are at hand."""
    if x is None or x.dtype != torch.int64:
        return x
    if isinstance(x, Constant):
        return casted(x, torch.int32) if not x.numel() or within(bounds(x), INT32) else None
    widening = x.made_by(tfl.cast)
    return widening.x if widening and widening.x.dtype == torch.int32 else None


def _in_int32(node: Node) -> Any:
    if node.op.graphs or node.op in (tfl.define, tfl.where):
        return None
    if not any(x and x.dtype == torch.int64 for x in (*node.inputs, *node.outputs)):
        return None
    inputs: list[Any] = list(map(_narrow, node.inputs))
    wide = node.out.dtype == torch.int64
    if any(old and not new for old, new in zip(node.inputs, inputs, strict=True)):
        return None
    if node.op is tfl.cast and wide and node.x.dtype == torch.int32:
        return None
    if may_wrap(node) and _needs_64_bits(node):
        return None
    builder = current_builder()
    origin, builder.origin = builder.origin, origin_in_int32(node)
    results = casted(inputs[0], torch.int32 if wide else node.dtype) if node.op is tfl.cast else node.again(*inputs)
    builder.origin = origin
    pairs = zip(results if isinstance(results, tuple) else [results], node.outputs, strict=True)
    return [casted(result, like.dtype) for result, like in pairs]


def _needs_64_bits(node: Node) -> bool:
    low, high = bounds(node.out)
    scaling = node.x.made_by(tfl.mul) if node.op is tfl.cast else node if node.op is tfl.mul else None
    factors = [x for x in (scaling.inputs if scaling else []) if isinstance(x, Constant)]
    return low > INT32[1] or high < INT32[0] or any(max(map(abs, bounds(x))) >= HASHING for x in factors)
