"""Nested graphs are built as closures, and then given what they use from outside as inputs."""

from dataclasses import replace

from torch2tfl.ir import Constant, Graph, Value, with_inputs


def closed(graphs: list[Graph]) -> tuple[list[Graph], list[Value]]:
    """Give the graphs the values that any of them takes from outside as further inputs."""
    captured: dict[int, Value] = {}
    for graph in graphs:
        own = set(map(id, (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))))
        for value in filter(None, (*(x for node in graph.nodes for x in node.inputs), *graph.outputs)):
            if id(value) not in own and not isinstance(value, Constant):
                captured[id(value)] = value
    outside = list(captured.values())
    return [
        with_inputs(
            replace(graph, inputs=graph.inputs + outside),
            graph.inputs + [Value(*value.type) for value in outside],
            lambda position, x: x,
        )
        for graph in graphs
    ], outside
