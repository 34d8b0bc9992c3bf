"""Where arithmetic that was int64 may wrap, once a target has made it int32."""

import torch

from torch2tfl.errors import Problem
from torch2tfl.ops import tfl
from torch2tfl.ops.bounds import bounds, limits, within
from torch2tfl.ops.graph import Graph, Node, Origin

INT32 = limits(torch.int32)
_GROWING = (tfl.add, tfl.sub, tfl.mul, tfl.sum, tfl.cumsum, tfl.reduce_prod, tfl.cast, tfl.scatter_nd, tfl.segment_prod)
_LOOKUPS = {op.code for op in (tfl.gather, tfl.gather_nd, tfl.scatter_nd)}  # by code, as a target may copy an op


class _Unproved(Origin):
    """Of a node that is now in int32, though its result may not fit. Later rewrites hand an origin on."""


def may_wrap(node: Node) -> bool:
    return node.op in _GROWING and node.out.dtype == torch.int64 and not within(bounds(node.out), INT32)


def origin_in_int32(node: Node) -> Origin:
    return _Unproved(node.origin.module, node.origin.problem) if may_wrap(node) else node.origin


def doubts(graph: Graph) -> list[Problem]:
    """Where narrowing may change a result. An index is exempt, since no axis is longer than int32 can count."""
    hint = "This is int64 in PyTorch and int32 in the file, so results beyond 2**31 go wrong. Keep them below that."
    counted, found = set(map(id, graph.outputs)), []
    for node in reversed(graph.nodes):
        if any(id(y) in counted for y in node.outputs):
            counted.update(id(x) for x in node.inputs if node.op.code not in _LOOKUPS or x is not node.index)
            found += [one.origin for one in Graph([], [node], []).walk() if isinstance(one.origin, _Unproved)]
    return list(dict.fromkeys(origin.problem(hint) for origin in reversed(found)))
