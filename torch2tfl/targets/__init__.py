"""Meeting the kernels' limits, as the operators declare them, and refusing what cannot meet them."""

from typing import Any

from torch2tfl.errors import cannot_convert
from torch2tfl.ops.builder import rebuild
from torch2tfl.ops.graph import Graph, Node
from torch2tfl.targets import dtypes, ranks
from torch2tfl.targets.overwrites import without_overwrites
from torch2tfl.targets.subgraphs import with_own_results

__all__ = ["fit", "without_overwrites"]


def fit(graph: Graph, name: str) -> Graph:
    """`name` is the model's, for the error."""
    if any(map(_obstacle, graph.walk())):
        graph = rebuild(graph, _fitted)
        if problems := [node.origin.problem(hint) for node in graph.walk() if (hint := _obstacle(node))]:
            raise cannot_convert(name, problems)
    return with_own_results(graph)


def _fitted(node: Node) -> Any:
    return dtypes.fitted(node) or ranks.fitted(node)


def _obstacle(node: Node) -> str | None:
    return dtypes.obstacle(node) or ranks.obstacle(node)
