"""The most memory that a subgraph's tensors need at one time."""

from torch2tfl.reader import File
from torch2tfl.targets.liveness import lifetimes, live_bytes


def peaks(file: File) -> dict[int, int]:
    """By subgraph. What an operator calls is live along with the caller's tensors."""
    found: dict[int, int] = {}
    for at in file.callees_first():
        graph = file.subgraphs[at]
        spans = lifetimes(graph)
        for op in graph.operators:
            # Runtimes expand stored weights once, so the result is a weight too.
            if op.name in ("DEQUANTIZE", "DENSIFY") and all(x not in spans for x in op.inputs) and op.outputs:
                spans.pop(op.outputs[0], None)
        inner = [max((found[callee] for callee in op.calls), default=0) for op in graph.operators] or [0]
        found[at] = max(map(sum, zip(live_bytes(graph, spans), inner, strict=True)))
    return found
