"""Computing only what is read. A classifier reads one token of its last block, and so needs only that one's row:

    attention, layer, gelu, layer, slice  ->  slice of the queries, attention, layer, gelu, layer

One sweep from the outputs finds the regions that each value's readers want, and one from the inputs computes them.
A layer whose readers each take their own channels, as queries, keys and values do, becomes a layer for each.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch2tfl.ir import Constant, Graph, Node, Value, current_builder, transform
from torch2tfl.ir.sizes import TYPICAL_LENGTH, Size, known, static, symbols_in
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import part, reshaped
from torch2tfl.passes.regions import Plan, Region, Span, contains, equal, hull, plan, shape_of, whole

MOST_REGIONS = 8  # of one value. More become their hull, which keeps the pass linear.
LARGEST_SHARE = 7 / 8  # of a product. To save less than the rest is not worth the slices.
LEAST_WEIGHTS, TILE = 2**13, 16  # a layer is split only into parts with so many weights, and whole tiles of channels

Plans = dict[Node, list[Plan]]


@dataclass(frozen=True)
class Slicing:
    gathers: bool  # whether a GATHER may move, and so come to read constants, which a GPU cannot
    channels: bool  # whether a layer may be cut along its channels

    def __call__(self, graph: Graph) -> Graph:
        ordered = _indices_first(graph) if self.gathers else graph
        plans = _worthwhile(ordered, self._plans(ordered))
        return _computed(ordered, plans) if plans else graph

    def _plans(self, graph: Graph) -> Plans:
        readers = Counter([*graph.shared, *(x for node in graph.walk() for x in node.inputs)])
        wanted: dict[Value, list[Region]] = {y: [whole(y)] for y in graph.outputs}
        later: set[Any] = set()  # the values and size symbols that do not exist yet where the sweep stands
        plans: Plans = {}

        def usable(span: Span | None) -> Span | None:
            if not span or not known(span.size > 0):  # XNNPACK fails on an empty product
                return None
            return span if later.isdisjoint([span.index, *symbols_in([span.begin, span.size])]) else None

        for node in reversed(graph.nodes):
            later.update(node.outputs, node.symbols() if node.op is tfl.define else ())
            regions = [list(map(usable, region)) for y in node.outputs[:1] for region in wanted.get(y, ())]
            if self.gathers if node.op is tfl.gather else node.op is tfl.slice or any(map(any, regions)):
                cut = self.channels and node.op is tfl.fully_connected and _has_own_weights(node, readers)
                if found := _plans_of(node, regions, cut):
                    plans[node] = found
            for one in plans.get(node) or [Plan([], list(map(whole, node.inputs)))]:
                for x, region in zip(node.inputs, one.inputs, strict=True):
                    if x and x.node:
                        wanted[x] = _with(wanted.get(x, []), region)
        return plans


def _with(regions: list[Region], new: Region) -> list[Region]:
    if not regions or not any(new):
        return [new]
    if any(contains(region, new) for region in regions):
        return regions
    regions = [*(region for region in regions if not contains(new, region)), new]
    return regions if len(regions) <= MOST_REGIONS else [hull(regions)]


def _has_own_weights(layer: Node, readers: Counter[Value]) -> bool:
    return isinstance(layer.filter, Constant) and readers[layer.filter] == 1


def _plans_of(node: Node, regions: Sequence[Region], cut: bool) -> list[Plan]:
    """A plan for each region where that repeats no work to speak of, and else one for their hull."""
    if not regions:
        return []
    is_light = node.op in (tfl.reshape, tfl.transpose) or (node.op is tfl.add and isinstance(node.y, Constant))
    if not is_light and not (cut and _have_own_channels(node, regions)):
        regions = [hull(regions)]
    plans = []
    for region in regions:
        if not (found := plan(node, region)):
            return []
        if cut and region[-1] and region[-1].is_fixed:
            weights = [[region[-1], *whole(x)[1:]] if x else [] for x in node.inputs[1:]]
            found = Plan([*found.region[:-1], region[-1]], [found.inputs[0], *weights])
        plans.append(found)
    return next(([one] for one in plans if all(contains(one.region, other.region) for other in plans)), plans)


def _have_own_channels(layer: Node, regions: Sequence[Region]) -> bool:
    spans = [span for region in regions if (span := region[-1]) and span.is_fixed]
    spans.sort(key=lambda span: span.begin)
    large = all(not span.size % TILE and span.size * layer.filter.shape[1] >= LEAST_WEIGHTS for span in spans)
    apart = all(a.begin + a.size <= b.begin for a, b in itertools.pairwise(spans))
    return len(spans) == len(regions) and large and apart


def _worthwhile(graph: Graph, plans: Plans) -> Plans:
    """The plans that make a product smaller, and those of the nodes between it and the slices."""
    kept: Plans = {}
    partial: set[Value] = set()
    for node in graph.nodes:
        if (own := plans.get(node)) and (not partial.isdisjoint(node.inputs) or _saves_work(node, own)):
            kept[node] = own
            partial.update(node.outputs * any(own[0].region))
    return kept


def _saves_work(node: Node, plans: list[Plan]) -> bool:
    def elements(shape: Sequence[Size]) -> int:
        return math.prod(size if static(size) else TYPICAL_LENGTH for size in shape)

    if node.op not in (tfl.fully_connected, tfl.batch_matmul):
        return False
    most = LARGEST_SHARE * elements(node.out.shape)
    return len(plans) > 1 or elements(shape_of(plans[0].region, node.out.shape)) <= most


def _computed(graph: Graph, plans: Plans) -> Graph:
    made: dict[Value, list[tuple[Region, Value]]] = {}

    def read(x: Value, region: Region) -> Value:
        held, value = next(pair for pair in made.get(x, [(whole(x), x)]) if contains(pair[0], region))
        for axis, (have, span) in enumerate(zip(held, region, strict=True)):
            if not span or equal(have, span):
                continue
            if span.index:
                value = tfl.gather(value, reshaped(read(span.index, whole(span.index)), [span.size]), axis=axis)
            else:
                value = part(value, axis, span.begin - (have.begin if have else 0), span.size)
        return value

    def carried_out(node: Node, one: Plan) -> Value:
        inputs = [x and read(x, region) for x, region in zip(node.inputs, one.inputs, strict=True)]
        if node.op in (tfl.slice, tfl.gather, tfl.reshape):
            return reshaped(inputs[0], shape_of(one.region, node.out.shape))
        return node.again(*inputs)

    def visit(node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        if node in plans:
            made[node.out] = [(one.region, carried_out(node, one)) for one in plans[node]]
            return [made[node.out][0][1]]
        results = current_builder().copy(node, inputs)
        made.update({old: [(whole(old), new)] for old, new in zip(node.outputs, results, strict=True)})
        return results

    return transform(graph, visit)


def _indices_first(graph: Graph) -> Graph:
    """The integers that follow from the inputs alone come first, so that all the floats may be read at them."""
    if not any(node.op is tfl.gather and node.x.node and node.index.node for node in graph.nodes):
        return graph
    first, rest, later = [], [], set[Any]()
    for node in graph.nodes:
        needs = [*node.inputs, *node.symbols(), *symbols_in([y.shape for y in node.outputs])]
        floats = any(y.dtype.is_floating_point for y in node.outputs)
        if floats or node.op.graphs or node.is_random or not later.isdisjoint(needs):
            rest.append(node)
            later.update(node.outputs, node.symbols() if node.op is tfl.define else ())
        else:
            first.append(node)
    return replace(graph, nodes=first + rest)
