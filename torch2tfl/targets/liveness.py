"""When each tensor of a file is in use."""

import itertools

from torch2tfl.reader import Subgraph, Tensor


def lifetimes(graph: Subgraph) -> dict[Tensor, tuple[int, int]]:
    """For each tensor that is no constant, the positions of the first and last operators that need its memory."""
    spans = dict.fromkeys(graph.inputs, (0, 0))
    for position, operator in enumerate(graph.operators):
        for x in filter(None, (*operator.inputs, *operator.outputs)):
            spans[x] = spans.get(x, (position,))[0], position
    for x in graph.outputs:
        spans[x] = spans.get(x, (0,))[0], max(len(graph.operators) - 1, 0)
    return {x: span for x, span in spans.items() if not x.constant}


def peak_bytes(graph: Subgraph) -> int:
    changes = [0] * (len(graph.operators) + 2)
    for x, (first, last) in lifetimes(graph).items():
        changes[first] += x.nbytes
        changes[last + 1] -= x.nbytes
    return max(itertools.accumulate(changes))
