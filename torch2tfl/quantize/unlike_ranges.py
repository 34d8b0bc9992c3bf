"""Keeping values out of integers where one scale would round a part of them away.

Boxes in pixels beside scores are the common case at an output, and raw features in their own units at an input.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from torch2tfl.ir import Constant, Graph, Interpreter, Layout, Node, Value
from torch2tfl.ir.sizes import same, static
from torch2tfl.ops import tfl
from torch2tfl.quantize.layers import as_matrix, floats, groups_of, weights_of
from torch2tfl.transforms.masks import MASKED
from torch2tfl.transforms.parts import SPAN, SliceRanges

MERGES = 2  # sums or products of two computed values to look back over: beyond them lies a residual stream
_ARITHMETIC = (tfl.add, tfl.sub, tfl.mul, tfl.div)
LEAST_RATIO = 300  # of a reader's signal to the noise of 8 bits, which is 25 dB


class UnlikeRanges(Interpreter):
    """`values` are those to keep in float, and `seen` has the range of each of their slices."""

    def __init__(self, graph: Graph, samples: Iterable[Sequence[Tensor]]) -> None:
        super().__init__(graph)
        outputs = floats(graph.outputs[: len(graph.outputs) - len(graph.state)])
        readers = [node for node in graph.nodes if _channel_axis(node) is not None and _is_joined(node.x)]
        watched = (x for start in (*outputs, *(node.x for node in readers)) for x in _before(start))
        self.seen = {x: SliceRanges() for x in watched}
        for sample in samples:
            self(sample)
        self._constants.clear()
        starts = [*outputs, *(node.x for node in readers if self._is_drowned(node))]
        self.values = {*starts[len(outputs) :], *(y for y in outputs if self.seen[y].has_narrow_slices(y.ndim - 1))}
        reached = {x for start in starts for x in _before(start)}
        for x in (*graph.inputs, *(y for node in graph.nodes for y in node.outputs)):
            if x in reached and (self.seen[x].parts() or self._joins_unlike(x)):
                self.values.add(x)

    def enter(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        self._note(graph.inputs, inputs)

    def call(self, node: Node, inputs: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Tensor]:
        self._note(node.outputs, results := super().call(node, inputs, attrs))
        return results

    def _note(self, values: Sequence[Value], tensors: Sequence[Tensor]) -> None:
        for value, x in zip(values, tensors, strict=True):
            if value in self.seen:
                self.seen[value].add(x)

    def _joins_unlike(self, x: Value) -> bool:
        """Once flattened, the smallest coordinates of boxes may be as small as scores. The operands still tell."""
        if not (node := x.made_by(tfl.concatenation, tfl.reshape, tfl.transpose)):
            return False
        peaks = [self.seen[y].peak for y in floats(node.inputs) if y in self.seen and self.seen[y].peak]
        return not self.values.isdisjoint(node.inputs) or (bool(peaks) and max(peaks) > SPAN * min(peaks))

    def _is_drowned(self, reader: Node) -> bool:
        """Whether the reader makes much of channels that are only a few steps of its input's scale."""
        if not (ranges := self.seen[reader.x].along(_channel_axis(reader) or 0)):
            return False
        gains, (low, high) = _gains(reader), ranges
        step = (high.max().clamp(min=0) - low.min().clamp(max=0)) / 255
        # A channel's range is about six of its deviations, and rounding adds a twelfth of a step squared.
        signal, noise = (gains * ((high - low) / 6).square()).sum(), (gains * (high > low)).sum() * step**2 / 12
        return bool(signal < LEAST_RATIO * noise)


def _gains(node: Node) -> Tensor:
    """How much power a layer or a constant operand gives to each channel of its input."""
    if node.op.is_layer:
        return as_matrix(node, node.filter.tensor()).square().unflatten(1, (node.x.shape[-1], -1)).sum((0, 2))
    return node.y.tensor().flatten() ** {tfl.mul: 2, tfl.div: -2}.get(node.op, 0)


def _channel_axis(node: Node) -> int | None:
    """The axis of its input that a layer weighs, or along which a constant factor or shift varies."""
    if not (node.op.is_layer or node.op in _ARITHMETIC) or not floats([node.x]) or not node.x.ndim:
        return None
    last = node.x.ndim - 1
    if node.op.is_layer:
        return last if static(node.x.shape[last]) and weights_of(node) and groups_of(node) == 1 else None
    if not isinstance(node.y, Constant) or node.y.ndim > node.x.ndim or node.y.peak() >= MASKED**2:
        return None
    axes = [axis for axis, n in enumerate(node.y.shape, node.x.ndim - node.y.ndim) if n > 1]
    if not axes:  # one factor for all changes nothing, but one shift may take away an offset
        return last if node.op in (tfl.add, tfl.sub) else None
    return axes[0] if len(axes) == 1 and same(node.x.shape[axes[0]], node.y.numel()) else None


def _is_joined(x: Value) -> bool:
    """Whether it comes straight from an input or a concatenation, whose channels need have nothing in common."""
    return any(y.node is None or y.made_by(tfl.concatenation) for y in _before(x, merges=0))


def _before(start: Value, merges: int = MERGES) -> Iterator[Value]:
    """The value, and those that it is made from without mixing their elements."""
    waiting, seen = [(start, merges)], {start}
    while waiting:
        x, left = waiting.pop()
        yield x
        if (node := x.node) is None or not _keeps_apart(node):
            continue
        operands = floats(node.data)
        left -= len(operands) > 1 and node.op in _ARITHMETIC
        waiting += [(y, left) for y in operands if left >= 0 and y not in seen]
        seen.update(operands)


def _keeps_apart(node: Node) -> bool:
    pooling = (tfl.mean, tfl.sum, tfl.reduce_max, tfl.max_pool_2d, tfl.average_pool_2d, tfl.resize_bilinear)
    fills = (tfl.pad, tfl.padv2, tfl.scatter_nd, tfl.topk)
    if node.op in (tfl.logistic, tfl.tanh, tfl.exp):  # what was quiet before them is not so after
        return False
    return node.op.moves or node.op.layout is Layout.ELEMENTWISE or node.op in pooling + fills
