"""TFL graph to TFL graph: the same results, sooner."""

from torch2tfl.ops.graph import Graph


def optimise(graph: Graph) -> Graph:
    return graph
