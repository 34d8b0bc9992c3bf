"""int64 as int32, inputs and outputs too. What is known to need 64 bits keeps them, and so do state and loops."""

from dataclasses import replace
from typing import Any

import torch

from torch2tfl.errors import Problem
from torch2tfl.ops import tfl
from torch2tfl.ops.builder import Builder, current_builder, rebuild
from torch2tfl.ops.graph import Constant, Graph, Node, Origin, Value
from torch2tfl.ops.shaping import casted
from torch2tfl.passes.bounds import bounds, limits, within

INT32 = limits(torch.int32)
HASHING = 2**16  # a factor this large is there to fill 64 bits
_GROWING = (tfl.add, tfl.sub, tfl.mul, tfl.sum, tfl.cumsum, tfl.reduce_prod, tfl.cast)
_LOOKUPS = (tfl.gather, tfl.gather_nd, tfl.batch_gather, tfl.scatter_nd)


class _Unproved(Origin):
    """Of a node that is now in int32, though its result may not fit. Later rewrites hand an origin on."""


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


def doubts(graph: Graph) -> list[Problem]:
    """Where narrowing may change a result. An index is exempt, since no axis is longer than int32 can count."""
    hint = "This is int64 in PyTorch and int32 in the file, so results beyond 2**31 go wrong. Keep them below that."
    counted, found = set(map(id, graph.outputs)), []
    for node in reversed(graph.nodes):
        if any(id(y) in counted for y in node.outputs):
            counted.update(id(x) for x in node.inputs if node.op not in _LOOKUPS or x is not node.index)
            found += [one.origin for one in Graph([], [node], []).walk() if isinstance(one.origin, _Unproved)]
    return list(dict.fromkeys(origin.problem(hint) for origin in reversed(found)))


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
    unproved = wide and node.op in _GROWING and not within(bounds(node.out), INT32)
    if unproved and _needs_64_bits(node):
        return None
    builder = current_builder()
    origin = builder.origin
    builder.origin = _Unproved(origin.module, origin.problem) if unproved else origin
    results = casted(inputs[0], torch.int32 if wide else node.dtype) if node.op is tfl.cast else node.again(*inputs)
    builder.origin = origin
    pairs = zip(results if isinstance(results, tuple) else [results], node.outputs, strict=True)
    return [casted(result, like.dtype) for result, like in pairs]


def _needs_64_bits(node: Node) -> bool:
    low, high = bounds(node.out)
    scaling = node.x.made_by(tfl.mul) if node.op is tfl.cast else node if node.op is tfl.mul else None
    factors = [x for x in (scaling.inputs if scaling else []) if isinstance(x, Constant)]
    return low > INT32[1] or high < INT32[0] or any(max(map(abs, bounds(x))) >= HASHING for x in factors)
