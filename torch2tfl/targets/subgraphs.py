"""Making the results of nested graphs safe for IF and WHILE, which point them at memory of their own.

Many kernels work a result out while the file is prepared, if it needs only constants and shapes. IF then loses that
result, and frees memory twice. WHILE copies results back one by one, so one that is another's input is overwritten.
"""

from dataclasses import replace

from torch2tfl.ops import tfl
from torch2tfl.ops.graph import Graph, Node, Origin, Value


def with_own_results(graph: Graph) -> Graph:
    for node in graph.nodes:
        for name, inner in node.subgraphs().items():
            node.attrs = node.attrs | {name: _copied(with_own_results(inner), node.origin, name == "body")}
    return graph


def _copied(graph: Graph, origin: Origin, may_pass_on: bool) -> Graph:
    """With `may_pass_on`, an input may be the result at its own position, which costs the loop nothing."""
    late = set(map(id, graph.inputs))
    for node in graph.nodes:
        if node.op.random or (node.op is not tfl.shape and not late.isdisjoint(map(id, node.inputs))):
            late.update(map(id, node.outputs))
    nodes, outputs = list(graph.nodes), []
    for position, value in enumerate(graph.outputs):
        passed_on = may_pass_on and value is graph.inputs[position]
        if not passed_on and (value.node is None or id(value) not in late):
            nodes.append(Node(tfl.copy, [value], {}, origin))
            value = Value(value.shape, value.dtype, nodes[-1])
            nodes[-1].outputs = [value]
        outputs.append(value)
    return replace(graph, nodes=nodes, outputs=outputs)
