"""TFL graph to TFL graph: the same results, sooner. Each module here is one idea."""

from torch2tfl.ops.graph import Graph
from torch2tfl.passes import (  # noqa: F401 - importing a module registers its rewrites
    activations,
    algebra,
    broadcasts,
    delegation,
    filters,
    movement,
    padding,
    products,
    ranges,
    sums,
    weights,
)
from torch2tfl.passes.concatenation import narrow_concatenations
from torch2tfl.passes.layout import lay_out
from torch2tfl.passes.rewriting import Stage, sweep
from torch2tfl.passes.shuffles import absorb_shuffles

__all__ = ["optimise"]


def optimise(graph: Graph, xnnpack: bool = True) -> Graph:
    graph = sweep(graph, Stage.SIMPLIFY)
    graph = lay_out(graph)
    graph = sweep(graph, Stage.SIMPLIFY, Stage.FUSE)
    graph = absorb_shuffles(graph)
    return narrow_concatenations(sweep(graph, Stage.DELEGATE)) if xnnpack else graph
