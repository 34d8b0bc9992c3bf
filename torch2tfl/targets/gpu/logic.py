"""Logic on zeros and ones in float, as the classic delegate has bool only between a comparison and its one reader."""

from collections.abc import Callable
from dataclasses import replace

import torch

from torch2tfl.ops import tfl
from torch2tfl.ops.builder import rebuild
from torch2tfl.ops.declare import Op, constant
from torch2tfl.ops.graph import Graph, Node, Value
from torch2tfl.ops.shaping import casted
from torch2tfl.targets.gpu.rules import COMPARISONS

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

    return rebuild(graph, rewrite) if any(node.out.dtype == torch.bool for node in graph.walk()) else graph


def with_own_comparisons(graph: Graph) -> Graph:
    """A comparison for each SELECT. This changes the nodes, and any later sweep would undo it."""
    tests = {node.out: node for node in graph.nodes if node.op in COMPARISONS}
    nodes, taken = [], set[Value]()
    for node in graph.nodes:
        if node.op is tfl.select and (test := tests.get(node.condition)):
            if test.out in taken:
                nodes.append(Node(test.op, test.inputs, test.attrs, test.origin))
                node.inputs[0] = Value(test.out.shape, torch.bool, nodes[-1])
                nodes[-1].outputs = [node.condition]
            taken.add(test.out)
        nodes.append(node)
    return replace(graph, nodes=nodes)
