"""XNNPACK takes a concatenation of at most five parts. A wider one would cut the delegated graph in two."""

from collections.abc import Hashable

from torch2tfl.ir import Graph, Node, Value, current_builder
from torch2tfl.ops import tfl
from torch2tfl.transforms import RuleSet
from torch2tfl.transforms.expansions.movement import joined_in_groups

WIDEST = 5


def narrow_concatenations(graph: Graph) -> Graph:
    """One that extends an earlier one by a part starts from that result. Any other wide one becomes a tree."""
    earlier: dict[Hashable, Value] = {}
    rules = RuleSet()

    @rules.rule(tfl.concatenation)
    def narrower(node: Node) -> Value | None:
        builder, keys, result = current_builder(), tuple(part.key for part in node.parts), None
        if start := earlier.get((builder, node.axis, keys[:-1])):
            result = node.again(start, node.parts[-1])
        elif len(node.parts) > WIDEST and node.out.dtype.is_floating_point:
            result = joined_in_groups(node.parts, node.axis, WIDEST)
        earlier[builder, node.axis, keys] = result or node.out
        return result

    return rules(graph) if any(node.op is tfl.concatenation and len(node.parts) > 2 for node in graph.walk()) else graph
