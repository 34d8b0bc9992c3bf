"""XNNPACK takes a concatenation of at most five parts. A wider one would cut the delegated graph in two."""

from collections.abc import Hashable

from torch2tfl.ops import tfl
from torch2tfl.ops.builder import current_builder, rebuild
from torch2tfl.ops.graph import Graph, Node, Value

WIDEST = 5


def narrow_concatenations(graph: Graph) -> Graph:
    """One that extends an earlier one by a part starts from that result. Any other wide one becomes a tree."""
    joined: dict[Hashable, Value] = {}

    def narrowed(node: Node) -> Value | None:
        if node.op is not tfl.concatenation:
            return None
        builder, parts = current_builder(), node.parts
        keys = tuple(part.key for part in parts)
        if start := joined.get((builder, node.axis, keys[:-1])):
            parts = [start, parts[-1]]
        while len(parts) > WIDEST and node.out.dtype.is_floating_point:
            groups = [parts[i : i + WIDEST] for i in range(0, len(parts), WIDEST)]
            parts = [node.again(*group) if len(group) > 1 else group[0] for group in groups]
        result = None if parts is node.parts else node.again(*parts)
        joined[builder, node.axis, keys] = result or node.out
        return result

    wide = any(node.op is tfl.concatenation and len(node.parts) > 2 for node in graph.walk())
    return rebuild(graph, narrowed) if wide else graph
