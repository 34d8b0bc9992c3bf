"""The order of the passes, and of the rules within each."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from torch2tfl.ir import Constant, Graph, Pass
from torch2tfl.ops.quantized import came_quantized
from torch2tfl.options import FLOAT, FP16, Quantization
from torch2tfl.passes import (
    activations,
    algebra,
    broadcasts,
    delegation,
    filters,
    fusion,
    heads,
    movement,
    padding,
    products,
    ranges,
    reassociation,
    savings,
    scans,
    sums,
)
from torch2tfl.passes.concatenation import narrow_concatenations
from torch2tfl.passes.layout import lay_out
from torch2tfl.passes.loops import as_loops
from torch2tfl.passes.shuffles import absorb_shuffles
from torch2tfl.passes.slicing import Slicing
from torch2tfl.passes.streaming import stream_weights
from torch2tfl.passes.twins import share_twins
from torch2tfl.transforms import RuleSet, narrowing, run_passes

# Towards one plain form, before and after the layout is chosen.
_LOCAL = RuleSet(activations.RULES, algebra.RULES, broadcasts.RULES, filters.RULES, movement.RULES, products.RULES)
SIMPLIFY = RuleSet(_LOCAL, ranges.RULES, narrowing.PROVED)
# Into the convolutions and products, once no transposes stand between.
FUSE = RuleSet(SIMPLIFY, padding.RULES, fusion.RULES, scans.RULES, reassociation.RULES)
FUSE_FLOATS = RuleSet(FUSE, fusion.UNLESS_QUANTIZED)
# Into the order of products that takes least time. Some weights are then no layer's, and cannot be quantized.
FLOAT_PRODUCTS = RuleSet(reassociation.FOR_XNNPACK, heads.RULES)
# Into forms that XNNPACK takes, which SIMPLIFY would undo.
DELEGATE = RuleSet(delegation.RULES, filters.FOR_XNNPACK, sums.RULES)

FOR_XNNPACK: tuple[Pass, ...] = (DELEGATE, narrow_concatenations)
LOOP_GROWTH = 0.04  # the share by which a file may grow, so that a loop takes several steps a round

Stages = tuple[list[Pass], list[Pass]]  # the passes up to the compact graph, and those that may then spend size


@dataclass(frozen=True)
class Optimised:
    graphs: dict[str, Graph]  # by signature
    added_bytes: int | None  # of weights, for the sake of speed. None where no form may spend any.


def optimise(
    graphs: Mapping[str, Graph],
    xnnpack: bool,
    quantization: Quantization | None = None,
    speed: bool = False,
    streams: bool = True,
) -> Optimised:
    """A weight that the signatures would fold different things into is left alone, and stored once."""
    speed = speed and xnnpack and not quantization  # rounding would be magnified by the forms that spend size
    if not xnnpack:
        first, last = _for_any_runtime(quantization)
    elif quantization:
        first, last = _before_quantization(quantization)
    else:  # the signatures of a bundle may also run on a GPU, which needs its layers
        first, last = _in_float(any(map(came_quantized, graphs.values())), speed, streams and len(graphs) == 1)
    compact = {key: run_passes(first, graph) for key, graph in graphs.items()}
    results = {key: run_passes(last, graph) for key, graph in compact.items()}
    for key, tied in _tied_weights(graphs, results).items():
        compact[key] = run_passes(first, replace(graphs[key], shared=tied))
        results[key] = run_passes(last, compact[key])
    return Optimised(results, _weight_bytes(results) - _weight_bytes(compact) if speed else None)


def _laid_out(slicing: Slicing, fuse: RuleSet) -> list[Pass]:
    return [SIMPLIFY, share_twins, slicing, lay_out, fuse, absorb_shuffles]


def _for_any_runtime(quantization: Quantization | None) -> Stages:
    return [*_laid_out(Slicing(gathers=False, channels=False), FUSE if quantization else FUSE_FLOATS), as_loops], []


def _before_quantization(quantization: Quantization) -> Stages:
    """For XNNPACK."""
    in_float = {quantization.mode, *quantization.layers.values()} <= {FP16.name, FLOAT.name}
    first = _laid_out(Slicing(gathers=True, channels=False), FUSE)
    first += [as_loops, partial(savings.around_resampling, in_float=in_float)]
    return first, [savings.within_layers, *FOR_XNNPACK] if in_float else [*FOR_XNNPACK]


def _in_float(keep_layers: bool, speed: bool, streams: bool) -> Stages:
    """For XNNPACK. A model that came quantized must keep its layers."""
    first = _laid_out(Slicing(gathers=True, channels=not keep_layers), FUSE_FLOATS)
    first += [scans.pair_directions, partial(as_loops, growth=LOOP_GROWTH)]
    first += [partial(savings.around_resampling, in_float=True)]
    if not keep_layers:
        first += [FLOAT_PRODUCTS, stream_weights] if streams else [FLOAT_PRODUCTS]
    return first, [savings.for_speed if speed else savings.within_layers, *FOR_XNNPACK]


def _tied_weights(graphs: Mapping[str, Graph], results: Mapping[str, Graph]) -> dict[str, list[Constant]]:
    """For each signature that has any, the weights that have another form in some other signature's result."""
    if len(graphs) == 1:
        return {}
    forms: dict[Hashable, set[Hashable]] = {}
    for key, graph in graphs.items():
        made: dict[str, set[Hashable]] = {}
        for x in results[key].weights():
            made.setdefault(x.name, set()).add(x.lineage)
        for x in graph.weights():
            forms.setdefault(x.lineage, set()).add(frozenset(made.get(x.name, ())))
    tied = {key: [x for x in graph.weights() if len(forms[x.lineage]) > 1] for key, graph in graphs.items()}
    return {key: weights for key, weights in tied.items() if weights}


def _weight_bytes(graphs: Mapping[str, Graph]) -> int:
    inputs = {x for graph in graphs.values() for node in graph.walk() for x in node.inputs}
    return sum({x.lineage: x.numel() * x.dtype.itemsize for x in inputs if isinstance(x, Constant)}.values())
