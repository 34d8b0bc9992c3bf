"""Keeping the builtin kernels that work in place from overwriting a tensor that is still needed.

The runtime lets a RESHAPE share its input's memory, and some kernels write their result over an input. Before that it
counts the readers of the input, and of the first tensor in that memory, but not of those between.
"""

from collections import Counter
from dataclasses import replace

from torch2tfl.ops import tfl
from torch2tfl.ops.graph import Graph, Node, Origin, Value
from torch2tfl.ops.sizes import numel, same

_IN_PLACE = (tfl.add, tfl.sub, tfl.mul, tfl.div, tfl.softmax, tfl.dynamic_update_slice)


def without_overwrites(graph: Graph) -> Graph:
    """Such a kernel gets a copy of its input. This changes the nodes, and comes after all else that adds any."""
    readers = Counter(map(id, (*graph.outputs, *(x for node in graph.nodes for x in node.inputs))))
    exposed: set[int] = set()  # reshapes of a tensor whose other readers the runtime would overlook
    nodes = []
    for node in graph.nodes:
        node.attrs = node.attrs | {name: without_overwrites(inner) for name, inner in node.subgraphs().items()}
        if node.op is tfl.reshape:
            if id(node.x) in exposed or (readers[id(node.x)] > 1 and node.x.made_by(tfl.reshape, *_IN_PLACE)):
                exposed.add(id(node.out))
        elif node.op in _IN_PLACE:
            for position, x in enumerate(node.inputs):
                if id(x) in exposed and readers[id(x)] == 1 and _may_hold(x, node.out):
                    nodes.append(_copy(x, node.origin))
                    node.inputs[position] = nodes[-1].out
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _may_hold(x: Value, result: Value) -> bool:
    sizes = numel(x.shape), numel(result.shape)
    return same(*sizes) or not isinstance(sizes[1], int)


def _copy(x: Value, origin: Origin) -> Node:
    if (
        x.dtype.is_floating_point or x.encoding
    ) and 0 < x.ndim <= tfl.strided_slice.max_rank:  # XNNPACK takes this, and no CAST
        node = Node(
            tfl.strided_slice, [x], {"begin": [0] * x.ndim, "end": list(x.shape), "strides": [1] * x.ndim}, origin
        )
    else:
        node = Node(tfl.copy, [x], {}, origin)
    node.outputs = [Value(x.shape, x.dtype, node)]
    node.out.encoding = x.encoding
    return node
