"""State as the file's variables, which the first call sets to their first values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch2tfl.ops import variables
from torch2tfl.ops.declare import Op
from torch2tfl.ops.graph import Graph, Node, Origin, Value

RESOURCE: Any = "resource"  # the dtype of a variable's handle


def with_variables(graph: Graph) -> Graph:
    if not graph.state:
        return graph
    count = len(graph.state)

    def handles() -> list[Node]:
        return [_node(variables.var_handle, [], [Value((), RESOURCE)], name=first.name) for first in graph.state]

    def assigned(opened: list[Node], values: Sequence[Value]) -> list[Node]:
        return [_node(variables.assign_variable, [h.out, x], []) for h, x in zip(opened, values, strict=True)]

    setup, opened = handles(), handles()
    once = _node(variables.call_once, [], [], body=Graph([], setup + assigned(setup, graph.state), []))
    reads = [_node(variables.read_variable, [h.out], [x]) for h, x in zip(opened, graph.inputs[-count:], strict=True)]
    nodes = [once, *opened, *reads, *graph.nodes, *assigned(opened, graph.outputs[-count:])]
    return replace(graph, inputs=graph.inputs[:-count], nodes=nodes, outputs=graph.outputs[:-count], state=[])


def _node(op: Op, inputs: list[Value], outputs: list[Value], **attrs: Any) -> Node:
    node = Node(op, inputs, attrs, Origin("state"))
    node.outputs = outputs
    return node
