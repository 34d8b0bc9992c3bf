"""An estimate of XNNPACK's time, and the choice among forms of one computation that goes by it.

Nothing is timed, so the same model gives the same file on every machine. The unit is one multiply-accumulate of a large
float product. The figures were fitted on one x86 core with AVX2, and moved a little towards cores with wider vectors.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from torch2tfl.ir import SMALL, Builder, Constant, Graph, Node, Op, Replacement, Rewrite, Value
from torch2tfl.ir.sizes import Size, ceil_div, typical
from torch2tfl.ops import tfl
from torch2tfl.transforms import RuleSet

OPERATOR = 20_000  # setting one up
CACHED, UNCACHED = 8, 24  # writing an element in an operator that is bound by memory: of a tiny tensor, and a large one
LARGE = 2**16  # elements
STORE = 8  # writing one, at the end of a product
WEIGHT = 16  # fetching one from memory
TAP = 3  # one multiply-accumulate of a depthwise filter or a pool
LANES = 16  # a product works out this many channels at once, whether or not they are wanted
LEAST_GAIN = 0.05  # a smaller share of the time is within the estimate's error


@dataclass(frozen=True)
class Form:
    """Another way to compute these operators. It is a rule, but for the choice of whether to apply it."""

    rewrite: Rewrite
    ops: tuple[Op, ...]
    look_ahead: bool = False  # it is judged by what the other forms then make of its nodes
    local: bool = False  # its gain follows from the node's own sizes, and so is worked out once for all like it


class CostModel:
    """Of one graph. A form may add 1% to its weights for each `price` percent of its time that the form saves."""

    def __init__(self, graph: Graph, price: float) -> None:
        self._examples = graph.examples
        weights = sum(x.numel() for x in graph.weights())
        self._per_weight = price * sum(map(self.time, graph.walk())) / max(weights, SMALL)

    def time(self, node: Node) -> float:
        """A dynamic size counts as its example."""
        if node.op is tfl.reshape or not node.outputs:
            return 0
        written = self._count(node.out.shape)
        element = CACHED + (UNCACHED - CACHED) * min(written / LARGE, 1)
        if node.op is tfl.depthwise_conv_2d or "window" in node.attrs:
            taps = self._count(node.attrs.get("window") or node.filter.shape[1:3])
            return OPERATOR + written * max(element, TAP * taps)
        if node.op is tfl.batch_matmul:
            return OPERATOR + written * (self._count([node.x.shape[-2 if node.adj_x else -1]]) + STORE)
        if node.op is tfl.mean:
            return OPERATOR + TAP * self._count(node.x.shape)
        if not node.op.is_layer:
            return OPERATOR + element * written
        # TRANSPOSE_CONV costs as much as any other: XNNPACK multiplies by the zeros between its inputs too.
        channels, depth = self._count(node.filter.shape[:1]), self._count(node.filter.shape[1:])
        in_group = max(channels * self._count(node.filter.shape[-1:]) // max(self._count(node.x.shape[-1:]), 1), 1)
        lanes = ceil_div(in_group, LANES) * LANES / in_group
        return OPERATOR + written * (depth * lanes + STORE) + WEIGHT * channels * depth

    def cheapest(self, forms: Sequence[Form]) -> RuleSet:
        """A rule that gives each node the form that saves most, if any saves."""

        known_gains: dict[Hashable, float] = {}

        def gain(node: Node, form: Form) -> float:
            then = choose if form.look_ahead else None
            if not form.local:
                return self._gain(node, form.rewrite, then)
            key = form, repr(node), *(x.uses > 1 for x in _inputs([node]))
            if key not in known_gains:
                known_gains[key] = self._gain(node, form.rewrite, then)
            return known_gains[key]

        def choose(node: Node) -> Replacement:
            tried = [form for form in forms if node.op in form.ops]
            gains = [gain(node, form) for form in tried]
            return tried[gains.index(max(gains))].rewrite(node) if max(gains, default=0) > 0 else None

        return RuleSet.of({op: choose for form in forms for op in form.ops})

    def _gain(self, node: Node, rewrite: Rewrite, then: Rewrite | None) -> float:
        with Builder(then) as trial:
            result = rewrite(node)
        for x in _inputs(trial.nodes):
            x.uses -= 1
        if not isinstance(result, Value):
            return 0
        added = Graph([], trial.nodes, [result]).pruned().nodes
        read = set(_inputs(added))
        dropped = [node]
        for one in dropped:
            dropped += [x.node for x in dict.fromkeys(_inputs([one])) if x.node and x.uses <= 1 and x not in read]
        freed = {x for x in _inputs(dropped) if x.uses <= 1}
        growth = _weights(read - set(_inputs(dropped))) - _weights(freed - read)
        return (1 - LEAST_GAIN) * self._total(dropped) - self._total(added) - self._per_weight * growth

    def _total(self, nodes: Sequence[Node]) -> float:
        """XNNPACK merges a pad into a convolution that alone reads it."""
        readers = [(x.node, node) for node in nodes for x in _inputs([node]) if x.made_by(tfl.pad)]
        counts = Counter(pad for pad, _ in readers)
        sole = {pad for pad, reader in readers if reader.op.is_layer and counts[pad] == 1}
        return sum(self.time(node) for node in nodes if node not in sole)

    def _count(self, shape: Sequence[Size]) -> int:
        return math.prod(typical(size, self._examples) for size in shape)


def _inputs(nodes: Iterable[Node]) -> list[Value]:
    return [x for node in nodes for x in node.inputs if x]


def _weights(values: Iterable[Value]) -> int:
    return sum(x.numel() for x in values if isinstance(x, Constant))
