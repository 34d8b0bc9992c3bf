"""Keeping IF from failing over the way that it does not take.

IF prepares both of its graphs with the shapes at hand, although a way may hold only for the sizes that lead to it. But
the runtime prepares a graph only as far as the first operator whose result's shape it cannot foresee.
"""

from dataclasses import replace

from torch2tfl.ir import Builder, Graph, Origin, Value
from torch2tfl.ir.sizes import static
from torch2tfl.ops import tfl


def with_barriers(graph: Graph) -> Graph:
    for node in graph.walk():
        if node.op is tfl.if_:
            node.attrs = node.attrs | {name: _guarded(way, node.origin) for name, way in node.subgraphs().items()}
    return graph


def _guarded(way: Graph, origin: Origin) -> Graph:
    read = {x for node in way.nodes if node.op is not tfl.copy for x in node.inputs}
    dynamic = [x for x in way.inputs if x in read and not static(*x.shape)]
    if not dynamic:
        return way
    with Builder(origin=origin, verbatim=True) as builder:
        passed: dict[Value, Value] = {x: tfl.barrier(x, tfl.copy(tfl.shape(x)), encoding=x.encoding) for x in dynamic}
        outputs = builder.inline(way, [passed.get(x, x) for x in way.inputs])
    return replace(way, nodes=builder.nodes, outputs=outputs)
