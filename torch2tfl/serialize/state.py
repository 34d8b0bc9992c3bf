"""State as the file's variables, which the first call sets to their first values."""

from collections.abc import Sequence
from dataclasses import replace

from torch2tfl.ir import Builder, Constant, Graph, Origin, Value
from torch2tfl.ops import variables

_STATE = Origin("state")


def setup_of(graphs: Sequence[Graph]) -> Graph:
    """The graph that gives every variable its first value. State of one name is one variable."""
    firsts = list({first.name: first for graph in graphs for first in graph.state}.values())
    with Builder(origin=_STATE, verbatim=True) as builder:
        for handle, first in zip(_handles(firsts), firsts, strict=True):
            variables.assign_variable(handle, first)
    return Graph([], builder.nodes, [])


def with_variables(graph: Graph, setup: Graph) -> Graph:
    if not (count := len(graph.state)):
        return graph
    with Builder(origin=_STATE, verbatim=True) as builder:
        variables.call_once.emit([], {"body": setup})
        handles, inputs = _handles(graph.state), graph.inputs[:-count]
        pairs = zip(handles, graph.inputs[-count:], strict=True)
        reads = [builder.emit(variables.read_variable, [handle], {}, [x.type])[0] for handle, x in pairs]
        outputs = builder.inline(graph, inputs + reads)
        builder.origin = _STATE
        for handle, before, after in zip(handles, reads, outputs[-count:], strict=True):
            if after is not before:
                variables.assign_variable(handle, after)
    return replace(graph, inputs=inputs, nodes=builder.nodes, outputs=outputs[:-count], state=[])


def _handles(firsts: Sequence[Constant]) -> list[Value]:
    return [variables.var_handle.emit([], {"name": first.name}) for first in firsts]
