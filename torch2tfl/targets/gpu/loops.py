"""Unrolling the loops whose number of steps is constant, as no GPU runtime has WHILE."""

from collections.abc import Sequence

from torch2tfl.ops import tfl
from torch2tfl.ops.builder import current_builder, rebuild
from torch2tfl.ops.graph import Constant, Graph, Node, Value

MOST_NODES = 2**14  # of one unrolled loop
MOST_WEIGHTS = 2**28  # elements, over all its steps: the GPU keeps a copy for each


def unrolled(graph: Graph) -> Graph:
    return rebuild(graph, _unrolled) if any(node.op is tfl.while_ for node in graph.walk()) else graph


def _unrolled(node: Node) -> Sequence[Value] | None:
    """An attempt that is given up leaves nodes that nothing reads, and those are pruned."""
    inner = [*node.body.walk(), *node.condition.walk()] if node.op is tfl.while_ else []
    if not inner or any(one.op is tfl.define for one in inner):
        return None
    weights = sum(x.numel() for one in inner for x in one.inputs if isinstance(x, Constant))
    nodes, values = current_builder().nodes, node.inputs
    limit = len(nodes) + MOST_NODES
    for _ in range(min(MOST_NODES, MOST_WEIGHTS // max(weights, 1))):
        (going,) = _inlined(node.condition, values)
        if not isinstance(going, Constant) or len(nodes) > limit:
            return None
        if not going.tensor().item():
            return values
        values = _inlined(node.body, values)
    return None


def _inlined(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    builder, new = current_builder(), dict(zip(map(id, graph.inputs), inputs, strict=True))
    outer = builder.origin
    for node in graph.nodes:
        builder.origin = node.origin
        results = builder.emit(node.op, [new.get(id(x), x) for x in node.inputs], node.attrs, node.outputs)
        new.update(zip(map(id, node.outputs), results, strict=True))
    builder.origin = outer
    return [new.get(id(value), value) for value in graph.outputs]
