"""The most memory that a subgraph's tensors need at one time."""

import itertools
from collections.abc import Mapping

from torch2tfl.fileformat.reader import File, Subgraph, Tensor


def peaks(file: File) -> dict[int, int]:
    """By subgraph. What an operator calls is live along with the caller's tensors."""
    found: dict[int, int] = {}
    for at in file.callees_first():
        graph = file.subgraphs[at]
        spans = _lifetimes(graph)
        for op in graph.operators:
            # Runtimes expand stored weights once, so the result is a weight too.
            if op.name in ("DEQUANTIZE", "DENSIFY") and all(x not in spans for x in op.inputs) and op.outputs:
                spans.pop(op.outputs[0], None)
        inner = [max((found[callee] for callee in op.calls), default=0) for op in graph.operators] or [0]
        found[at] = max(map(sum, zip(_live_bytes(graph, spans), inner, strict=True)))
    return found


def _lifetimes(graph: Subgraph) -> dict[Tensor, tuple[int, int]]:
    """For each tensor that is no constant, the positions of the first and last operators that need its memory."""
    spans, end = dict.fromkeys(graph.inputs, (0, 0)), max(len(graph.operators) - 1, 0)
    for position, operator in enumerate(graph.operators):
        for x in filter(None, (*operator.inputs, *operator.outputs)):
            spans[x] = spans.get(x, (position,))[0], position
    for x in graph.outputs:
        spans[x] = spans.get(x, (0,))[0], end
    return {x: (0, end) if x.variable else span for x, span in spans.items() if not (x.constant or x.external)}


def _live_bytes(graph: Subgraph, spans: Mapping[Tensor, tuple[int, int]]) -> list[int]:
    """While each operator runs. A graph without operators has one entry."""
    changes = [0] * (max(len(graph.operators), 1) + 1)
    for x, (first, last) in spans.items():
        changes[first] += x.nbytes
        changes[last + 1] -= x.nbytes
    return list(itertools.accumulate(changes[:-1]))
