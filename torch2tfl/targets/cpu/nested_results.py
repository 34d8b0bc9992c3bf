"""Making the results of nested graphs safe for IF and WHILE, which point them at memory of their own.

Many kernels work a result out while the file is prepared, if it needs only constants and shapes. IF then loses that
result, and frees memory twice. WHILE copies results back one by one, so one that is another's input is overwritten.

IF lends its own memory to the ways while their results have equal shapes. If these differ in a later call, it stops
doing so, and a way goes on writing to memory that has been freed.
"""

from dataclasses import replace

from torch2tfl.ir import Graph, Node, Origin, Value, constant, current_builder, with_outputs
from torch2tfl.ir.lazy import torch
from torch2tfl.ir.sizes import same_shape, static
from torch2tfl.ops import tfl


def with_own_results(graph: Graph) -> Graph:
    for node in graph.nodes:
        if node.op is tfl.if_:
            _keep_unequal(node)
        for name, inner in node.subgraphs().items():
            node.attrs = node.attrs | {name: _copied(with_own_results(inner), node.origin, name == "body")}
    return graph


def _keep_unequal(node: Node) -> None:
    """If the ways' shapes may be equal in some calls only, add a result whose shapes never are."""
    pairs = [(a.shape, b.shape) for a, b in zip(node.then.outputs, node.otherwise.outputs, strict=True)]
    unequal = [(a, b) for a, b in pairs if not same_shape(a, b)]
    if unequal and not any(static(*a, *b) for a, b in unequal):
        for length, (name, way) in enumerate(node.subgraphs().items(), 1):
            node.attrs = node.attrs | {name: replace(way, outputs=[*way.outputs, constant([0] * length, torch.int32)])}
        node.outputs = [*node.outputs, Value([1], torch.int32, node=node)]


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
