"""When each tensor of a file is in use."""

import itertools
from collections.abc import Mapping

from torch2tfl.reader import Subgraph, Tensor


def lifetimes(graph: Subgraph) -> dict[Tensor, tuple[int, int]]:
    """For each tensor that is no constant, the positions of the first and last operators that need its memory."""
    spans, end = dict.fromkeys(graph.inputs, (0, 0)), max(len(graph.operators) - 1, 0)
    for position, operator in enumerate(graph.operators):
        for x in filter(None, (*operator.inputs, *operator.outputs)):
            spans[x] = spans.get(x, (position,))[0], position
    for x in graph.outputs:
        spans[x] = spans.get(x, (0,))[0], end
    return {x: (0, end) if x.variable else span for x, span in spans.items() if not (x.constant or x.external)}


def live_bytes(graph: Subgraph, spans: Mapping[Tensor, tuple[int, int]]) -> list[int]:
    """While each operator runs. A graph without operators has one entry."""
    changes = [0] * (max(len(graph.operators), 1) + 1)
    for x, (first, last) in spans.items():
        changes[first] += x.nbytes
        changes[last + 1] -= x.nbytes
    return list(itertools.accumulate(changes[:-1]))


def peak_bytes(graph: Subgraph) -> int:
    return max(live_bytes(graph, lifetimes(graph)))
