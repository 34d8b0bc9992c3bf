"""The order of the passes, and of the rules within each."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

from torch2tfl.ir import Graph, Pass
from torch2tfl.passes import (
    activations,
    algebra,
    broadcasts,
    delegation,
    filters,
    fusion,
    movement,
    padding,
    products,
    ranges,
    scans,
    sums,
)
from torch2tfl.passes.concatenation import narrow_concatenations
from torch2tfl.passes.layout import lay_out
from torch2tfl.passes.loops import as_loops
from torch2tfl.passes.shuffles import absorb_shuffles
from torch2tfl.transforms import RuleSet, narrowing, run_passes

# Towards one plain form, before and after the layout is chosen.
_LOCAL = RuleSet(activations.RULES, algebra.RULES, broadcasts.RULES, filters.RULES, movement.RULES, products.RULES)
SIMPLIFY = RuleSet(_LOCAL, ranges.RULES, narrowing.PROVED)
# Into the convolutions and products, once no transposes stand between.
FUSE = RuleSet(SIMPLIFY, padding.RULES, fusion.RULES, scans.RULES)
# Into forms that XNNPACK takes, which SIMPLIFY would undo.
DELEGATE = RuleSet(delegation.RULES, filters.FOR_XNNPACK, sums.RULES)

FOR_XNNPACK: tuple[Pass, ...] = (DELEGATE, narrow_concatenations)


def optimise(graphs: Mapping[str, Graph], xnnpack: bool, quantized: bool = False) -> dict[str, Graph]:
    """Each signature's graph. A weight that they would fold different things into is left alone, and stored once."""
    fuse = FUSE if quantized else RuleSet(FUSE, fusion.UNLESS_QUANTIZED)
    loops = (scans.pair_directions, partial(as_loops, growth=0.04)) if xnnpack and not quantized else (as_loops,)
    passes: tuple[Pass, ...] = (SIMPLIFY, lay_out, fuse, absorb_shuffles, *loops, *FOR_XNNPACK * xnnpack)
    results = {key: run_passes(passes, graph) for key, graph in graphs.items()}
    if len(graphs) == 1:
        return results
    forms: dict[Hashable, set[Hashable]] = {}
    for key, graph in graphs.items():
        made: dict[str, set[Hashable]] = {}
        for x in results[key].weights():
            made.setdefault(x.name, set()).add(x.lineage)
        for x in graph.weights():
            forms.setdefault(x.lineage, set()).add(frozenset(made.get(x.name, ())))
    for key, graph in graphs.items():
        if tied := [x for x in graph.weights() if len(forms[x.lineage]) > 1]:
            results[key] = run_passes(passes, replace(graph, shared=tied))
    return results
