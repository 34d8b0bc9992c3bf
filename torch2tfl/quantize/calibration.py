"""Calibration: running the float graph on real data, keeping histograms and moments in constant memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.ir import Graph, Interpreter, Layout, Node, Value
from torch2tfl.ops import tfl
from torch2tfl.quantize.layers import block_width, has_patches, patches, weights_of

INFINITE = 1e30
PATCHES = 256  # of a layer's input, from each sample
LONGEST = 4  # times the median patch; longer ones count as that long
_SHIFT = 20  # a float's bin is its sign, its exponent and three more bits, so the bins need no range up front
_BINS = 2 ** (32 - _SHIFT)
CENTRES = ((torch.arange(_BINS) << _SHIFT) + 2 ** (_SHIFT - 1)).int().view(torch.float32).double()


class Histogram:
    """A tensor's extremes, and a histogram of it."""

    def __init__(self, *tensors: Tensor) -> None:
        self.low, self.high, self.counts = math.inf, -math.inf, torch.zeros(_BINS)
        for x in tensors:
            self.add(x)

    def add(self, x: Tensor) -> None:
        x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).reshape(-1)
        low, high = map(float, x.aminmax())
        self.low, self.high = min(self.low, low), max(self.high, math.inf if math.isnan(high) else high)
        bins = x.view(torch.int32) >> _SHIFT
        self.counts += torch.bincount(bins.bitwise_and_(_BINS - 1), minlength=_BINS)

    def beyond(self, limit: float) -> bool:
        return max(-self.low, self.high) >= limit

    def within(self, limit: float) -> tuple[float, float]:
        """The range, with zero, of the values whose magnitude is under the limit."""
        seen = 1.07 * CENTRES[(self.counts > 0) & (CENTRES.abs() < limit)]
        low, high = (float(x) for x in torch.cat([seen, seen.new_zeros(1)]).aminmax())
        return min(self.low, 0) if abs(self.low) < limit else low, max(self.high, 0) if abs(self.high) < limit else high


class Moments:
    """The mean of a layer's input vectors, and their products within each block of columns."""

    def __init__(self) -> None:
        self.count = 0
        self.sums = torch.zeros(())  # [groups, columns]
        self.products = torch.zeros(())  # [groups * blocks, width, width]

    def add(self, node: Node, x: Tensor) -> None:
        rows, width = patches(node, x, PATCHES).nan_to_num(0, 0, 0), block_width(node)
        # One huge token would otherwise set the mean, and its correction would drown all the others.
        lengths = rows.norm(dim=(1, 2), keepdim=True)
        rows = rows * (LONGEST * lengths[lengths > 0].median() / lengths).nan_to_num(1).clamp(max=1)
        self.count, self.sums = self.count + len(rows), self.sums + rows.sum(0)
        blocks = _in_blocks(rows, width).permute(1, 2, 0)
        self.products = self.products.baddbmm_(blocks, blocks.mT) if self.products.ndim else blocks @ blocks.mT

    @property
    def mean(self) -> Tensor:
        return self.sums / self.count

    def covariance(self) -> Tensor | None:
        """Shrunk towards its diagonal, the more the fewer vectors it rests on. The bias takes care of the mean."""
        if not self.products.ndim:
            return None
        width, second = self.products.shape[-1], self.products / self.count
        mean = _in_blocks(self.mean[None], width)[0]
        covariance = second - mean[:, :, None] * mean[:, None]
        variance, power = (x.diagonal(dim1=1, dim2=2) for x in (covariance, second))
        variance += variance.clamp(min=0) * (0.01 + 0.3 * width / self.count)
        variance += 1e-4 * power + 1e-2 * power.median() + 1e-8 * power.max() + 1e-30
        return covariance


def _in_blocks(rows: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, -rows.shape[-1] % width)).reshape(len(rows), -1, width)


class Statistics(Interpreter):
    """`histograms` has one for each value. Under a softmax node, it has that of each row's largest score."""

    def __init__(self, graph: Graph, samples: Iterable[Sequence[Tensor]], with_histograms: bool) -> None:
        super().__init__(graph)
        self.histograms: dict[Value | Node, Histogram] = {}
        self._with_histograms, self._entered = with_histograms, set[Graph]()
        self._moments: dict[Value | Node, tuple[Node, Moments]] = {}
        for sample in samples:
            self(sample)
        self._constants.clear()

    def moments_of(self, node: Node) -> Moments | None:
        return self._moments.get(_input_key(node), (None, None))[1]

    def one_sided(self) -> list[Node]:
        """The branches that every sample took the same way."""
        branches = (node for node in self.graph.walk() if node.op is tfl.if_)
        return [node for node in branches if (node.then in self._entered) != (node.otherwise in self._entered)]

    def enter(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        self._entered.add(graph)
        self._count(zip(graph.inputs, inputs, strict=True))

    def call(self, node: Node, inputs: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Tensor]:
        results = super().call(node, inputs, attrs)
        if has_patches(node) and weights_of(node) and inputs[0].numel():
            first, moments = self._moments.setdefault(_input_key(node), (node, Moments()))
            if first is node:
                moments.add(node, inputs[0])
        if node.op in (tfl.reshape, tfl.transpose) and node.x in self.histograms:
            self.histograms[node.out] = self.histograms[node.x]
            return results
        self._count(zip(node.outputs, results, strict=True))
        if node.op is tfl.softmax and inputs[0].numel():
            self._count([(node, inputs[0].amax(-1))])
        return results

    def _count(self, seen: Iterable[tuple[Value | Node, Tensor]]) -> None:
        for owner, x in seen if self._with_histograms else ():
            if x.dtype == torch.float32 and x.numel():
                self.histograms.setdefault(owner, Histogram()).add(x)


class LayerMoments:
    """The moments that `Statistics` has, for a model too large to hold those of all its layers, or a copy of itself."""

    def __init__(self, graph: Graph, nodes: Iterable[Node]) -> None:
        self.layers = dict.fromkeys(filter(has_patches, nodes))
        self._graph, self._moments = graph, dict[Value | Node, Moments]()

    def moments_of(self, node: Node) -> Moments | None:
        return self._moments.get(_input_key(node))

    def in_turn(self, samples: Iterable[Sequence[Tensor]]) -> Iterator[Node]:
        """Each layer, while the products of its input are known. Only the means stay."""
        last_reader = {_input_key(node): node for node in self.layers}
        for node, inputs in Interpreter(self._graph).in_step(samples, self.layers):
            if (key := _input_key(node)) not in self._moments:
                self._moments[key] = Moments()
                for x in inputs:
                    self._moments[key].add(node, x)
            inputs.clear()
            yield node
            if last_reader[key] is node:
                self._moments[key].products = torch.zeros(())


def _input_key(node: Node) -> Value | Node:
    """Dense layers that read the same value share its moments."""
    return node.x if node.op.layout is Layout.LAST_AXIS else node
