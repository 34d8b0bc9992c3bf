"""Choosing each activation's scale and zero point, for the least error of rounding and clipping."""

import functools
from collections.abc import Container, Mapping

import numpy as np
import torch
from torch import Tensor

from torch2tfl.ir import Constant, Encoding, Graph, Node, Value
from torch2tfl.ops import tfl
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.quantize.calibration import CENTRES, INFINITE, Histogram
from torch2tfl.quantize.layers import readers_in
from torch2tfl.transforms.masks import APART, MASKED

NEGLIGIBLE = 10  # a score this far below its row's largest gets no weight from a softmax
_FRACTIONS = torch.linspace(1, 0.3, 15, dtype=torch.float64)  # of the extremes, at which to clip
_CLIPPING_WEIGHT = 4  # clipping errors are biased and unseen data reaches further, so they count for more than noise
_MAKE_MASKS = (tfl.add, tfl.sub, tfl.mul, tfl.select, tfl.minimum, tfl.maximum, tfl.neg, tfl.pad, tfl.padv2)


def encoding_of(low: float, high: float, dtype: str, symmetric: bool = False) -> Encoding:
    """The finest one that covers the range, which includes zero."""
    if high - low < 1e-20:
        low, high = -1.0, 1.0
    if symmetric or dtype == "int16":
        return Encoding(dtype, float(np.float32(max(-low, high) / np.iinfo(dtype).max)))
    scale = float(np.float32((high - low) / 255))
    return Encoding(dtype, scale, min(round(-low / scale), 255) - 128)


def rounded(x: Tensor, encoding: Encoding) -> Tensor:
    """The integers that stand for `x`, still as floats."""
    limits = np.iinfo(encoding.dtype)
    return (x / encoding.step).round_().add_(encoding.zero_point).clamp_(limits.min, limits.max)


class Ranges:
    def __init__(
        self,
        graph: Graph,
        histograms: Mapping[Value | Node, Histogram],
        kernels: QuantizedKernels,
        unlike: Container[Value] = (),
    ) -> None:
        """The values in `unlike` stay float, so their operands keep scales of their own."""
        self.kernels, self._unlike = kernels, unlike
        self.histograms, self.readers = dict(histograms), readers_in(graph)
        self.masks: dict[Value, float] = {}  # for the values that a mask is made of, the depth at which it saturates
        self._scores: dict[Value, tuple[float, float]] = {}
        self._is_mask, self._chosen = functools.cache(self._is_mask), functools.cache(self._chosen)  # type: ignore[method-assign]
        for node in graph.walk():
            if node.op is tfl.softmax and node in histograms and self.readers[node.x] == [node]:
                self._around_softmax(node)

    def histogram(self, value: Value) -> Histogram | None:
        if isinstance(value, Constant) and value.numel() and value not in self.histograms:
            self.histograms[value] = Histogram(value.tensor())
        return self.histograms.get(value)

    def is_infinite(self, value: Value) -> bool:
        """Whether saturating it would change the result."""
        histogram = self.histogram(value := self._picked_into(value))
        if not histogram or value in self.masks:
            return False
        # A finite mask that no softmax lets saturate would leave no steps for the values that it is mixed with.
        reach = max(map(abs, histogram.within(MASKED)))
        drowned = reach > 1e-20 and histogram.low <= -max(MASKED, APART * reach)
        return histogram.beyond(INFINITE) or (drowned and self._is_mask(value))

    def encoding(self, value: Value, dtype: str) -> Encoding:
        return self._chosen(value, dtype)

    def covering(self, values: list[Value], dtype: str) -> Encoding:
        """One encoding for values that take each other's place."""
        lows, highs = zip((0.0, 0.0), *(s.within(INFINITE) for s in map(self.histogram, values) if s), strict=True)
        return encoding_of(min(lows), max(highs), dtype)

    def _chosen(self, value: Value, dtype: str) -> Encoding:
        symmetric = self._is_right_side(value)
        if not isinstance(value, Constant):  # a table keeps the rows that calibration did not read
            value = self._picked_into(value)
        histogram = self.histogram(value) or Histogram()
        if value in self._scores:
            return encoding_of(*self._scores[value], dtype)
        if depth := self.masks.get(value):
            low, high = histogram.within(MASKED)
            return encoding_of(low - depth, high + depth * (histogram.high >= MASKED), dtype)
        low, high = histogram.within(INFINITE)
        if dtype == "int16":  # there are bits to spare for what calibration did not see
            return encoding_of(2 * low, 2 * high, dtype)
        readers = self.readers.get(value, [])
        if not isinstance(value, Constant) and all(r and r.op.integer and not r.op.integer.coarse for r in readers):
            low, high = _clipped(histogram, low, high, symmetric)
        return encoding_of(low, high, dtype, symmetric)

    def _picked_into(self, value: Value) -> Value:
        """The last in the chain of operators that only pick from the value. Sharing its encoding saves conversions."""
        while len(readers := self.readers.get(value, [])) == 1 and (node := readers[0]) and self.kernels.picks(node):
            if node.out not in self.histograms or node.out in self._unlike:
                break
            value = node.out
        return value

    def _is_right_side(self, value: Value) -> bool:
        """XNNPACK takes a BATCH_MATMUL only if its right side has a zero point of 0."""
        last = self._picked_into(value)
        return any(r and r.op is tfl.batch_matmul and r.y is last for r in self.readers.get(last, []))

    def _around_softmax(self, node: Node) -> None:
        """Scores far below their row's largest may saturate, so a mask need only push them there."""
        largest, masked = self.histograms[node], self._is_mask(node.x)
        if largest.high >= MASKED or not (scores := self.histogram(node.x)):
            return
        low, high = largest.within(MASKED)
        low = low - NEGLIGIBLE if masked else min(max(low - NEGLIGIBLE, scores.low), 0)
        self._scores[node.x] = low, high
        waiting = [node.x]
        while waiting:
            value = waiting.pop()
            if self._is_mask(value) and self.masks.get(value, 0) < high - low:
                self.masks[value] = high - low
                waiting += value.node.inputs if value.node else []

    def _is_mask(self, value: Value | None, depth: int = 0) -> bool:
        """By how it is made, since calibration may never have seen anything masked."""
        if value is None or value.dtype != torch.float32 or depth > 12:
            return False
        if isinstance(value, Constant) or value.node is None:
            histogram = self.histogram(value)
            return bool(histogram and histogram.beyond(MASKED))
        if (
            value.node.op is tfl.mul
            and (histogram := self.histogram(value))
            and max(map(abs, histogram.within(MASKED))) > 1e-20
        ):
            return False  # a large factor of ordinary values is a temperature
        passes_on = value.node.op.moves or value.node.op in _MAKE_MASKS
        return passes_on and any(self._is_mask(x, depth + 1) for x in value.node.inputs)


def _clipped(histogram: Histogram, low: float, high: float, symmetric: bool) -> tuple[float, float]:
    """The range with the least squared error, of rounding and clipping together."""
    seen = (histogram.counts > 0) & (CENTRES.abs() < INFINITE) & (CENTRES.abs() > 1e-30)  # zeros are exact
    values, counts = CENTRES[seen].clamp(low, high), histogram.counts[seen].double()
    reach = max(-low, high)
    lows, highs = (-reach * _FRACTIONS, reach * _FRACTIONS) if symmetric else (low * _FRACTIONS, high * _FRACTIONS)
    below = (lows[:, None] - values).clamp(min=0).square() @ counts
    above = (values - highs[:, None]).clamp(min=0).square() @ counts
    errors = _CLIPPING_WEIGHT * (below[:, None] + above) + counts.sum() * ((highs - lows[:, None]) / 255).square() / 12
    i, j = [int(errors.diagonal().argmin())] * 2 if symmetric else divmod(int(errors.argmin()), len(highs))
    return float(lows[i]), float(highs[j])
