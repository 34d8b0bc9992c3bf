"""Logic on zeros and ones in float, as the classic delegate has bool only between a comparison and its one reader."""

from collections.abc import Callable, Sequence

import torch

from torch2tfl.ir import Graph, Node, Op, Value, constant, current_builder, transform
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted
from torch2tfl.transforms import RuleSet

COMPARISONS = (tfl.equal, tfl.not_equal, tfl.less, tfl.less_equal, tfl.greater, tfl.greater_equal)
_ARITHMETIC: dict[Op, Callable[..., Value]] = {
    tfl.logical_and: tfl.minimum,
    tfl.logical_or: tfl.maximum,
    tfl.logical_not: lambda x: tfl.sub(1.0, x),
    tfl.reduce_any: tfl.reduce_max,
    tfl.reduce_all: tfl.reduce_min,
}


def in_floats(graph: Graph) -> Graph:
    """Each truth becomes a comparison of its number with a half. Most of these then have no reader."""
    numbers: dict[Value, Value] = {}

    def number(x: Value) -> Value:
        if x not in numbers and x.made_by(*COMPARISONS):
            return tfl.select(x, constant(1.0, torch.float32), 0.0)
        return numbers.get(x) or casted(x, torch.float32)

    def truth(x: Value) -> Value:
        result = tfl.greater(x, 0.5)
        numbers[result] = x
        return result

    rules = RuleSet()

    @rules.rule()
    def rewrite(node: Node) -> Value | None:
        if node.op in _ARITHMETIC:
            same = len(node.inputs) == 2 and node.x is node.y
            return node.x if same else truth(_ARITHMETIC[node.op](*map(number, node.inputs), **node.attrs))
        if node.op is tfl.cast and node.dtype == torch.bool != node.x.dtype:
            return tfl.not_equal(casted(node.x, torch.float32), 0.0)
        if node.op is tfl.cast and node.x.made_by(*COMPARISONS) and node.dtype == torch.float32:
            return number(node.x)
        data = node.op.data(node.inputs)
        if not data or node.inputs[data[0]].dtype != torch.bool:
            return None
        if not (node.op.moves or node.op in (tfl.select, *COMPARISONS)):
            return None
        result = node.again(*(number(x) if position in data else x for position, x in enumerate(node.inputs)))
        return result if node.op in COMPARISONS else truth(result)

    return rules(graph) if any(node.out.dtype == torch.bool for node in graph.walk()) else graph


def with_own_comparisons(graph: Graph) -> Graph:
    """A comparison for each SELECT."""
    taken = set[Value]()

    def visit(node: Node, inputs: list[Value]) -> Sequence[Value]:
        builder = current_builder()
        if node.op is tfl.select and (test := inputs[0].made_by(*COMPARISONS)):
            if test.out in taken:
                builder.origin = test.origin
                inputs[0], builder.origin = test.again(), node.origin
            taken.add(test.out)
        return builder.copy(node, inputs)

    return transform(graph, visit, verbatim=True)
