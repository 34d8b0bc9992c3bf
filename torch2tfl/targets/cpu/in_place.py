"""Keeping the builtin kernels that work in place from overwriting a tensor that is still needed.

The runtime lets a RESHAPE share its input's memory, and some kernels write their result over an input. Before that it
counts the readers of the input, and of the first tensor in that memory, but not of those between.
"""

from collections import Counter
from collections.abc import Sequence

from torch2tfl.ir import Graph, Node, Value, current_builder, transform
from torch2tfl.ir.sizes import numel, same
from torch2tfl.ops import tfl

_IN_PLACE = (tfl.add, tfl.sub, tfl.mul, tfl.div, tfl.softmax, tfl.dynamic_update_slice)


def without_overwrites(graph: Graph) -> Graph:
    """Such a kernel gets a copy of its input."""
    readers = Counter((*graph.outputs, *(x for node in graph.nodes for x in node.inputs)))
    exposed = set[Value]()  # reshapes of a tensor whose other readers the runtime would overlook
    for node in graph.nodes:
        shared = node.op is tfl.reshape and readers[node.x] > 1 and node.x.made_by(tfl.reshape, *_IN_PLACE)
        if shared or (node.op is tfl.reshape and node.x in exposed):
            exposed.add(node.out)

    def visit(node: Node, inputs: list[Value]) -> Sequence[Value]:
        for position, x in enumerate(node.inputs if node.op in _IN_PLACE else ()):
            if x in exposed and readers[x] == 1 and _may_hold(x, node.out):
                inputs[position] = _copy(inputs[position])
        return current_builder().copy(node, inputs, without_overwrites)

    return transform(graph, visit, verbatim=True) if exposed or any(node.op.graphs for node in graph.nodes) else graph


def _may_hold(x: Value, result: Value) -> bool:
    sizes = numel(x.shape), numel(result.shape)
    return same(*sizes) or not isinstance(sizes[1], int)


def _copy(x: Value) -> Value:
    if (x.dtype.is_floating_point or x.encoding) and 0 < x.ndim <= tfl.strided_slice.max_rank:
        return tfl.strided_slice(x, begin=[0] * x.ndim, end=list(x.shape), strides=[1] * x.ndim)  # XNNPACK has no CAST
    return tfl.copy(x, encoding=x.encoding)
