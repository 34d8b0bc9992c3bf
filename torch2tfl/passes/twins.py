"""Equal weights are stored once. Folding a different norm into each, or cutting one of them, would undo that."""

from collections.abc import Hashable
from dataclasses import replace

import torch

from torch2tfl.ir import Constant, Graph
from torch2tfl.ir.sizes import ceil_div

SAMPLES = 3  # along each axis


def share_twins(graph: Graph) -> Graph:
    """The layers of `nn.TransformerEncoder` are copies of one. Such weights count as tied."""
    first: dict[Hashable, tuple[Constant, torch.Tensor]] = {}
    twins: list[Constant] = []
    for x in graph.weights():
        if x.stored is not None:
            sample = x.stored[tuple(slice(None, None, ceil_div(length, SAMPLES)) for length in x.shape)]
            other, elements = first.setdefault((x.shape, x.stored.dtype, *sample.flatten().tolist()), (x, x.stored))
            if other is not x and torch.equal(elements, x.stored):
                twins += [other, x]
    return replace(graph, shared=[*graph.shared, *dict.fromkeys(twins)]) if twins else graph
