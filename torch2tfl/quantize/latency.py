"""Estimating how long a plan's file takes to run. It times nothing, so the same plan always gets the same figure."""

import functools
import math
from collections import ChainMap
from collections.abc import Iterable, Mapping

from torch2tfl.ir import Graph, Node, Value
from torch2tfl.ir.sizes import Size, typical
from torch2tfl.ops import tfl
from torch2tfl.ops.kernel_speeds import FLOATS, Speeds
from torch2tfl.options import FLOAT, INT16X8, WEIGHTS_ONLY, Mode
from torch2tfl.quantize.layers import floats, readers_in, weights_of
from torch2tfl.quantize.plan import Choice, Plan, Planner, without_islands

LOOP_STEPS = 32  # taken for every loop
CALL = 50_000  # picoseconds that any kernel takes
BUILTIN = 20  # times float's time, for a product that XNNPACK does not take
CACHED = 2**20  # weights. Fewer stay in the cache in 8 bits, and are read no sooner in 4.
# What a product spends on each result and, in integers, on each tap, as so many more multiply-accumulates.
FLOAT_RESULT, INTEGER_RESULT, INTEGER_TAP = 6, 20, 4
SIZE_WEIGHT = 0.1  # in a price, the size of the float weights counts for this much of the float graph's time
LEAST_PRICE = 1e-4
FASTER = "that is faster there"


class Estimate:
    """For the plans of one graph. A price is mostly time, as a share of the float graph's, and a little size."""

    def __init__(self, graph: Graph, speeds: Speeds) -> None:
        self._speeds, self._examples, self._readers = speeds, graph.examples, readers_in(graph)
        self._of_node = functools.cache(self._of_node)  # type: ignore[method-assign]
        self._calls: dict[Node | None, int] = {}
        for node in reversed(list(graph.walk())):
            calls = self._calls.setdefault(node, 1) * (LOOP_STEPS if node.op is tfl.while_ else 1)
            self._calls |= {inner: calls for nested in node.subgraphs().values() for inner in nested.nodes}
        self._float_bytes = max(sum(_bytes(node, FLOAT) for node in graph.walk()), 1)
        self._float_time = max(sum(self._of_node(node, FLOAT) for node in graph.walk()), 1)

    def time(self, plan: Plan) -> float:
        """In picoseconds."""
        return self._time(plan, plan)

    def price(self, plan: Plan) -> float:
        return self._price(plan, plan)

    def price_of_change(self, plan: Plan, choices: Plan) -> float:
        return max(self._price(ChainMap(choices, plan), choices) - self._price(plan, choices), LEAST_PRICE)

    def without_slow_kernels(self, plan: Plan, planner: Planner) -> Plan:
        """Some operators are faster in float, conversions and all, such as a convolution of three channels."""
        plan = dict(plan)
        for node, choice in plan.items():
            has_own_time = node.op.is_layer or node.op in self._speeds.slow
            if has_own_time and (choice.mode.integer or choice.mode.dynamic) and not planner.is_named(node):
                change = {node: planner.with_float_activations(node, WEIGHTS_ONLY, FASTER)}
                if self._time(ChainMap(change, plan), change) < self._time(plan, change):
                    plan[node] = change[node]
        return without_islands(plan, self._readers)

    def _price(self, plan: Mapping[Node, Choice], nodes: Iterable[Node]) -> float:
        size = sum(_bytes(node, plan[node].mode) for node in nodes)
        return self._time(plan, nodes) / self._float_time + SIZE_WEIGHT * size / self._float_bytes

    def _time(self, plan: Mapping[Node, Choice], nodes: Iterable[Node]) -> float:
        """Of these nodes, and of converting what they read and make."""

        def is_converted(x: Value) -> bool:
            sides = (x.node, *self._readers.get(x, []))
            return len({plan[node].mode.activations if node and node in plan else "float32" for node in sides}) > 1

        converted = filter(is_converted, {x for node in nodes for x in floats(node.inputs + node.outputs)})
        times = [self._calls.get(x.node, 1) * (CALL + self._elements(x) * self._speeds.conversion) for x in converted]
        return math.fsum([*times, *(self._of_node(node, plan[node].mode) for node in nodes)])

    def _of_node(self, node: Node, mode: Mode) -> float:
        if node.op is tfl.reshape or node.op.graphs or not node.outputs:
            return 0
        if node.op.is_layer or node.op is tfl.batch_matmul:
            return self._calls[node] * (CALL + self._of_product(node, mode))
        picks = node.op.moves or node.op is tfl.gather
        elements = max(map(self._elements, [node.out] if picks else [node.out, *floats(node.inputs)]))
        slow = mode.integer and self._speeds.slow.get(node.op)
        return self._calls[node] * (CALL + elements * (slow or self._speeds.element[mode.integer]))

    def _of_product(self, node: Node, mode: Mode) -> float:
        speeds, narrow = self._speeds, mode.integer or mode.dynamic
        if node.op.is_layer:
            shape = list(map(self._size, node.filter.shape))
            taps, terms, weights = math.prod(shape[1:-1]), shape[-1], math.prod(shape)
        else:
            taps, terms, weights = 1, self._size(node.x.shape[-2 if node.adj_x else -1]), 0
        results = self._elements(node.out)
        if node.op.channel_axis:
            return results * taps * speeds.depthwise[mode.integer]
        if not narrow:
            return max(
                results * (taps * terms + FLOAT_RESULT) * speeds.products[FLOATS], 4 * weights * speeds.weight_byte
            )
        in_float = speeds.products[FLOATS]
        each = speeds.products.get((mode.weights, mode.activations), in_float * (BUILTIN if mode is INT16X8 else 1))
        if mode.dynamic and node.op is not tfl.fully_connected and not speeds.dynamic_convolutions:
            each = in_float * BUILTIN
        if (lanes := speeds.channels_at_once) > 1:
            terms = math.ceil(terms / lanes) * lanes + INTEGER_TAP
        read = weights * (_bytes_each(mode) if self._float_bytes > 4 * CACHED else 1)
        time = max(results * (taps * terms + INTEGER_RESULT) * each, read * speeds.weight_byte)
        return time + mode.dynamic * self._elements(node.x) * speeds.dynamic_input

    def _elements(self, x: Value) -> int:
        return math.prod(map(self._size, x.shape))

    def _size(self, size: Size) -> int:
        return size if isinstance(size, int) else max(typical(size, self._examples), 1)


def _bytes(node: Node, mode: Mode) -> float:
    return weights.numel() * _bytes_each(mode) if (weights := weights_of(node)) else 0


def _bytes_each(mode: Mode) -> float:
    """Of a weight, with its share of the scales."""
    return {"int4": 0.5625, "int8": 1, "float16": 2}.get(mode.weights, 4)
