"""Making the results of nested graphs safe for IF and WHILE, which point them at memory of their own.

Many kernels work a result out while the file is prepared, if it needs only constants and shapes. IF then loses that
result, and frees memory twice. WHILE copies results back one by one, so one that is another's input is overwritten.
"""

from torch2tfl.ir import Graph, Origin, Value, current_builder, with_outputs
from torch2tfl.ops import tfl


def with_own_results(graph: Graph) -> Graph:
    for node in graph.nodes:
        for name, inner in node.subgraphs().items():
            node.attrs = node.attrs | {name: _copied(with_own_results(inner), node.origin, name == "body")}
    return graph


def _copied(graph: Graph, origin: Origin, may_pass_on: bool) -> Graph:
    """With `may_pass_on`, an input may be the result at its own position, which costs the loop nothing."""
    late = set(graph.inputs)
    for node in graph.nodes:
        if node.op.random or (node.op is not tfl.shape and not late.isdisjoint(node.inputs)):
            late.update(node.outputs)

    def own(position: int, y: Value) -> Value:
        current_builder().origin = origin
        return y if (may_pass_on and y is graph.inputs[position]) or (y.node and y in late) else tfl.copy(y)

    return with_outputs(graph, own, verbatim=True)
