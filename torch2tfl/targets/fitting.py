"""Meeting the builtin kernels' limits, as the operators declare them."""

from typing import Any

from torch2tfl.errors import Problem
from torch2tfl.ops.builder import rebuild
from torch2tfl.ops.graph import Graph, Node
from torch2tfl.targets import dtypes, ranks


def fit(graph: Graph) -> Graph:
    return rebuild(graph, _fitted) if any(map(_obstacle, graph.walk())) else graph


def obstacles(graph: Graph) -> list[Problem]:
    """What no kernel takes."""
    return [node.origin.problem(hint) for node in graph.walk() if (hint := _obstacle(node))]


def _fitted(node: Node) -> Any:
    return dtypes.fitted(node) or ranks.fitted(node)


def _obstacle(node: Node) -> str | None:
    return dtypes.obstacle(node) or ranks.obstacle(node)
