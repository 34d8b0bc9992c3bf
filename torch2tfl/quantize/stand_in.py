"""Calibrating several signatures through one graph that stands in for them all, so that they share its fitted weights.

A language model's signatures cannot calibrate themselves: prefill stops short of the last layers, and decode would take
a call for each token. The stand-in has all the layers, reads many tokens at once, and is not written to the file.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from torch2tfl.ir import Constant, Graph, Node, Value
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.options import Quantization
from torch2tfl.quantize import auto
from torch2tfl.quantize.calibration import LayerMoments
from torch2tfl.quantize.calibration_data import Sample, Samples, in_a_file
from torch2tfl.quantize.emitter import Filters, Recipe, emit
from torch2tfl.quantize.error_budget import Budget, Call
from torch2tfl.quantize.hadamard import rotation
from torch2tfl.quantize.layers import path_of, weights_of
from torch2tfl.quantize.plan import Plan, Planner, refuse_idle_patterns
from torch2tfl.quantize.quantizer import SMOOTHING_SAMPLES, Host, constant_bytes, kept_in
from torch2tfl.quantize.ranges import Ranges
from torch2tfl.quantize.rescaling import Rescaling, Step
from torch2tfl.quantize.smoothing import smoothing
from torch2tfl.quantize.tied_embeddings import tie, tied_alike, tied_heads, untying
from torch2tfl.quantize.weight_cache import weight_cache
from torch2tfl.quantize.weights import Weights
from torch2tfl.results import Summary

Twins = dict[Node, Node]  # from a signature's nodes that have weights, to the same in the stand-in


@dataclass(frozen=True)
class StandIn:
    """Its only output is what an error budget is about, and `held_out` judges that."""

    graph: Graph
    samples: Sequence[Sample]
    held_out: Sequence[Sample]
    host: Host


def quantize_through(
    stand_in: StandIn, graphs: Mapping[str, Graph], options: Quantization, kernels: QuantizedKernels
) -> tuple[dict[str, Graph], Summary]:
    """For the modes that quantize only weights."""
    refuse_idle_patterns(graphs.values(), options)
    if options.is_auto:
        through = partial(quantize_through, stand_in, graphs, kernels=kernels)
        return auto.safely(graphs, options, kernels, auto.SEVERAL, through)
    planner, host = Planner(options, kernels), stand_in.host
    with weight_cache(), in_a_file(stand_in.samples) as samples, torch.inference_mode(False), torch.no_grad():
        family = _Family(stand_in.graph, graphs, planner)
        host.progress("even out channels", 0, 0)
        family.even_out(samples.spread(SMOOTHING_SAMPLES))
        graph, plan, snr = family.graph, family.plan, None
        moments = LayerMoments(graph, [node for node in graph.nodes if weights_of(node) and plan[node].mode.bits])
        heads, ranges = tied_heads(graph, plan), Ranges(graph, {}, kernels)
        weights = Weights(graph, moments, options.block_size, heads)
        for done, layer in enumerate(moments.in_turn(samples)):
            host.progress("calibrate", done, len(moments.layers))
            weights.filter(layer, layer.filter, plan[layer].mode.bits or 8)

        def load(plan: Plan) -> Call:
            return host.load(emit(graph, Recipe(tied_alike(plan, heads), ranges, weights, kernels)))

        if options.min_snr:
            host.progress("meet the error budget", 0, 0)
            with in_a_file(stand_in.held_out) as judging:
                plan, snr = Budget(graph, planner, ranges, weights, samples, judging, [0], load).meet(plan)
            plan = tied_alike(plan, heads)
        results = {key: one.quantized(plan, weights, planner) for key, one in family.signatures.items()}
    return results, Summary(options.mode, constant_bytes(stand_in.graph), kept_in(plan), snr, options.modes[0].note)


class _Family:
    """The stand-in's graph and plan, and the signatures that go through the same changes."""

    def __init__(self, stand_in: Graph, graphs: Mapping[str, Graph], planner: Planner) -> None:
        self.signatures = {key: _Signature(graph, planner.plan(graph), stand_in) for key, graph in graphs.items()}
        # A layer that some signature holds in another form could not follow a change to its neighbours.
        apart = {path for one in self.signatures.values() for path in one.without_twins()}
        shared = [weights for node in stand_in.walk() if (weights := weights_of(node)) and path_of(node) in apart]
        self.graph = replace(stand_in, shared=shared)
        self.plan = planner.plan(self.graph)

    def even_out(self, samples: Samples) -> None:
        heads = tied_heads(self.graph, self.plan)
        gained: list[list[Step]] = [[] for _ in heads]
        for step in (untying, partial(smoothing, samples=samples, in_step=True), rotation):
            changes = step(self.graph, self.plan)
            for head, steps in zip(heads, gained, strict=True):
                steps += [one for one, layers in changes.for_layers.values() if head in layers]
            now = self._apply(changes)
            heads = {now[head]: [now[one] for one in lookups] for head, lookups in heads.items()}
        changes = Rescaling()
        for (head, lookups), steps in zip(heads.items(), gained, strict=True):
            tie(changes, head, lookups, steps)
        self._apply(changes)

    def _apply(self, changes: Rescaling) -> dict[Node, Node]:
        before = self.graph
        self.graph, self.plan, _ = changes.apply(before, self.plan)
        successors = _successors(before, self.graph)
        for one in self.signatures.values():
            one.follow(changes, successors)
        return successors


class _Signature:
    def __init__(self, graph: Graph, plan: Plan, stand_in: Graph) -> None:
        self._graph, self._plan, theirs = graph, plan, _by_weights(stand_in)
        self._twins: Twins = {node: theirs[key] for key, node in _by_weights(graph).items() if key in theirs}

    def without_twins(self) -> Iterable[str]:
        return (path_of(node) for node in _with_weights(self._graph) if node not in self._twins)

    def follow(self, changes: Rescaling, theirs: Mapping[Node, Node]) -> None:
        """`changes` were made to the stand-in, and `theirs` has what became of its nodes."""
        own, steps = Rescaling(), {node: step for step, layers in changes.for_layers.values() for node in layers}
        for node, twin in self._twins.items():
            if twin in changes.operands:
                own.operands[node] = changes.operands[twin]
            if twin in steps:
                own.for_layers.setdefault(node.x, (steps[twin], []))[1].append(node)
            if twin.out in changes.for_all:
                own.for_all[node.out] = changes.for_all[twin.out]
        graph, self._plan, _ = own.apply(self._graph, self._plan)
        ours = _successors(self._graph, graph)
        self._graph, self._twins = graph, {ours[node]: theirs[twin] for node, twin in self._twins.items()}

    def quantized(self, plan: Plan, fitted: Weights, planner: Planner) -> Graph:
        plan = self._plan | {node: plan[twin] for node, twin in self._twins.items()}
        filters = _OfTwins(self._twins, fitted, Weights(self._graph, None, planner.options.block_size))
        return emit(self._graph, Recipe(plan, Ranges(self._graph, {}, planner.kernels), filters, planner.kernels))


@dataclass(frozen=True)
class _OfTwins:
    """The stand-in's quantized weights. A layer that has no twin there is rounded without data."""

    twins: Twins
    fitted: Filters
    plain: Filters

    def filter(self, node: Node, weights: Constant, bits: int, one_scale: bool = False) -> Constant:
        if (twin := self.twins.get(node)) and (theirs := weights_of(twin)):
            return self.fitted.filter(twin, theirs, bits, one_scale)
        return self.plain.filter(node, weights, bits, one_scale)

    def bias(self, node: Node, filter: Constant) -> Value | None:
        return self.fitted.bias(self.twins[node], filter) if node in self.twins else self.plain.bias(node, filter)


def _by_weights(graph: Graph) -> dict[Hashable, Node]:
    """The key is equal for the same layer in any graph. Layers with the same weights are told apart by their order."""
    found: dict[Hashable, Node] = {}
    counts: Counter[Hashable] = Counter()
    for node in _with_weights(graph):
        operands = (node.filter, node.bias) if node.op.is_layer else (node.x,)
        key = node.op, *(x and x.lineage for x in operands)
        counts[key] += 1
        found[key, counts[key]] = node
    return found


def _with_weights(graph: Graph) -> list[Node]:
    return [node for node in graph.walk() if weights_of(node)]


def _successors(before: Graph, after: Graph) -> dict[Node, Node]:
    """A rescaling adds no node with weights, and keeps their order."""
    return dict(zip(_with_weights(before), _with_weights(after), strict=True))
