"""State as the file's variables, which the first call sets to their first values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch2tfl.ops import variables
from torch2tfl.ops.declare import Op
from torch2tfl.ops.graph import Constant, Graph, Node, Origin, Value

RESOURCE: Any = "resource"  # the dtype of a variable's handle


def setup_of(graphs: Sequence[Graph]) -> Graph:
    """The graph that gives every variable its first value. State of one name is one variable."""
    firsts = list({first.name: first for graph in graphs for first in graph.state}.values())
    opened = _handles(firsts)
    return Graph([], opened + _assigned(opened, firsts), [])


def with_variables(graph: Graph, setup: Graph) -> Graph:
    if not graph.state:
        return graph
    count = len(graph.state)
    once, opened = _node(variables.call_once, [], [], body=setup), _handles(graph.state)
    reads = [_node(variables.read_variable, [h.out], [x]) for h, x in zip(opened, graph.inputs[-count:], strict=True)]
    pairs = zip(_assigned(opened, graph.outputs[-count:]), reads, strict=True)
    writes = [write for write, read in pairs if write.inputs[1] is not read.out]
    nodes = [once, *opened, *reads, *graph.nodes, *writes]
    return replace(graph, inputs=graph.inputs[:-count], nodes=nodes, outputs=graph.outputs[:-count], state=[])


def _handles(firsts: Sequence[Constant]) -> list[Node]:
    return [_node(variables.var_handle, [], [Value((), RESOURCE)], name=first.name) for first in firsts]


def _assigned(opened: list[Node], values: Sequence[Value]) -> list[Node]:
    return [_node(variables.assign_variable, [h.out, x], []) for h, x in zip(opened, values, strict=True)]


def _node(op: Op, inputs: list[Value], outputs: list[Value], **attrs: Any) -> Node:
    node = Node(op, inputs, attrs, Origin("state"))
    node.outputs = outputs
    return node
