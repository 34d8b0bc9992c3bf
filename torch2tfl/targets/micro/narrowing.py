"""int64 as int32 throughout. TFLite Micro cannot even cast from int64, so inputs, outputs and state change too."""

from dataclasses import replace
from typing import Any

import torch

from torch2tfl.ops import tfl
from torch2tfl.ops.builder import Builder
from torch2tfl.ops.graph import Constant, Graph, Value
from torch2tfl.targets.wrapping import origin_in_int32

_NARROW, _WIDE = torch.iinfo(torch.int32), torch.iinfo(torch.int64)


def narrow(graph: Graph) -> Graph:
    """A graph with a constant that does not fit is left as it is, since its numbers need the range."""
    graphs = [graph, *(inner for node in graph.walk() for inner in node.subgraphs().values())]
    values = [x for node in graph.walk() for x in (*node.inputs, *node.outputs)]
    values += [x for one in graphs for x in (*one.inputs, *one.outputs, *one.state)]
    wide = {x for x in values if x and x.dtype == torch.int64}
    constants = [x for x in wide if isinstance(x, Constant)]
    if not wide or not all(map(_fits, constants)):
        return graph
    return _narrowed(graph, {x: _saturated(x) for x in constants})


def _fits(x: Constant) -> bool:
    """The ends of int64 stand for "beyond all others", as those of int32 will."""
    numbers = x.tensor()
    return bool(((numbers.int() == numbers) | (numbers == _WIDE.min) | (numbers == _WIDE.max)).all())


def _saturated(x: Constant) -> Constant:
    return Constant.of(x.tensor().clamp(_NARROW.min, _NARROW.max).int(), x.name)


def _narrowed(graph: Graph, constants: dict[Any, Any]) -> Graph:
    new: dict[Any, Any] = constants | {x: _like(x) for x in graph.inputs}
    with Builder() as builder:
        for node in graph.nodes:
            builder.origin = origin_in_int32(node)
            inputs, results = [new.get(x, x) for x in node.inputs], list(map(_like, node.outputs))
            attrs = node.attrs | {name: _narrowed(inner, constants) for name, inner in node.subgraphs().items()}
            attrs |= {"dtype": torch.int32} if attrs.get("dtype") == torch.int64 else {}
            idle = node.op is tfl.cast and inputs[0].dtype == results[0].dtype
            new.update(
                zip(node.outputs, inputs if idle else builder.emit(node.op, inputs, attrs, results), strict=True)
            )
    inputs, outputs, state = ([new.get(x, x) for x in some] for some in (graph.inputs, graph.outputs, graph.state))
    return replace(graph, inputs=inputs, nodes=builder.nodes, outputs=outputs, state=state)


def _like(x: Value) -> Value:
    return Value(x.shape, torch.int32 if x.dtype == torch.int64 else x.dtype)
