"""Choosing the encoding of each activation, by the error that it causes."""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from torch2tfl.masks import APART, MASKED
from torch2tfl.ops import tfl
from torch2tfl.ops.declare import Scale
from torch2tfl.ops.graph import Constant, Encoding, Graph, Node, Value
from torch2tfl.quantize.layers import floats, readers_in
from torch2tfl.quantize.statistics import CENTRES, INFINITE, Spread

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
    return (x / encoding.scale).round_().add_(encoding.zero_point).clamp_(limits.min, limits.max)


class Ranges:
    def __init__(self, graph: Graph, spreads: Mapping[int, Spread]) -> None:
        self.spreads, self.readers = dict(spreads), readers_in(graph)
        self.masks: dict[int, float] = {}  # for the values that a mask is made of, the depth at which it saturates
        self._scores: dict[int, tuple[float, float]] = {}
        self._is_mask, self._chosen = functools.cache(self._is_mask), functools.cache(self._chosen)  # type: ignore[method-assign]
        for node in graph.walk():
            if node.op is tfl.softmax and id(node) in spreads and self.readers[id(node.x)] == [node]:
                self._around_softmax(node)

    def spread(self, value: Value) -> Spread | None:
        if isinstance(value, Constant) and value.numel() and id(value) not in self.spreads:
            self.spreads[id(value)] = Spread(value.tensor())
        return self.spreads.get(id(value))

    def is_infinite(self, value: Value) -> bool:
        """Whether saturating it would change the result."""
        spread = self.spread(value := self._picked_into(value))
        if not spread or id(value) in self.masks:
            return False
        # A finite mask that no softmax lets saturate would leave no steps for the values that it is mixed with.
        reach = max(map(abs, spread.within(MASKED)))
        drowned = reach > 1e-20 and spread.low <= -max(MASKED, APART * reach)
        return spread.beyond(INFINITE) or (drowned and self._is_mask(value))

    def encoding(self, value: Value, dtype: str) -> Encoding:
        return self._chosen(value, dtype)

    def covering(self, values: list[Value], dtype: str) -> Encoding:
        """One encoding for values that take each other's place."""
        lows, highs = zip((0.0, 0.0), *(s.within(INFINITE) for s in map(self.spread, values) if s), strict=True)
        return encoding_of(min(lows), max(highs), dtype)

    def _chosen(self, value: Value, dtype: str) -> Encoding:
        symmetric = self._is_right_side(value)
        if not isinstance(value, Constant):  # a table keeps the rows that calibration did not read
            value = self._picked_into(value)
        spread = self.spread(value) or Spread()
        if id(value) in self._scores:
            return encoding_of(*self._scores[id(value)], dtype)
        if depth := self.masks.get(id(value)):
            low, high = spread.within(MASKED)
            return encoding_of(low - depth, high + depth * (spread.high >= MASKED), dtype)
        low, high = spread.within(INFINITE)
        if dtype == "int16":  # there are bits to spare for what calibration did not see
            return encoding_of(2 * low, 2 * high, dtype)
        readers = self.readers.get(id(value), [])
        if not isinstance(value, Constant) and all(r and r.op.integer and not r.op.integer.coarse for r in readers):
            low, high = _clipped(spread, low, high, symmetric)
        return encoding_of(low, high, dtype, symmetric)

    def _picked_into(self, value: Value) -> Value:
        """The last in the chain of operators that only pick from the value. Sharing its encoding saves conversions."""
        while len(readers := self.readers.get(id(value), [])) == 1 and (node := readers[0]) and picks(node):
            if id(node.out) not in self.spreads:
                break
            value = node.out
        return value

    def _is_right_side(self, value: Value) -> bool:
        """XNNPACK takes a BATCH_MATMUL only if its right side has a zero point of 0."""
        last = self._picked_into(value)
        return any(r and r.op is tfl.batch_matmul and r.y is last for r in self.readers.get(id(last), []))

    def _around_softmax(self, node: Node) -> None:
        """Scores far below their row's largest may saturate, so a mask need only push them there."""
        largest, masked = self.spreads[id(node)], self._is_mask(node.x)
        if largest.high >= MASKED or not (scores := self.spread(node.x)):
            return
        low, high = largest.within(MASKED)
        low = low - NEGLIGIBLE if masked else min(max(low - NEGLIGIBLE, scores.low), 0)
        self._scores[id(node.x)] = low, high
        waiting = [node.x]
        while waiting:
            value = waiting.pop()
            if self._is_mask(value) and self.masks.get(id(value), 0) < high - low:
                self.masks[id(value)] = high - low
                waiting += value.node.inputs if value.node else []

    def _is_mask(self, value: Value | None, depth: int = 0) -> bool:
        """By how it is made, since calibration may never have seen anything masked."""
        if value is None or value.dtype != torch.float32 or depth > 12:
            return False
        if isinstance(value, Constant) or value.node is None:
            spread = self.spread(value)
            return bool(spread and spread.beyond(MASKED))
        if value.node.op is tfl.mul and (spread := self.spread(value)) and max(map(abs, spread.within(MASKED))) > 1e-20:
            return False  # a large factor of ordinary values is a temperature
        passes_on = value.node.op.moves or value.node.op in _MAKE_MASKS
        return passes_on and any(self._is_mask(x, depth + 1) for x in value.node.inputs)


def picks(node: Node) -> bool:
    return bool(node.op.integer and node.op.integer.scale is Scale.PICKED and floats(node.outputs))


def _clipped(spread: Spread, low: float, high: float, symmetric: bool) -> tuple[float, float]:
    """The range with the least squared error, of rounding and clipping together."""
    seen = (spread.counts > 0) & (CENTRES.abs() < INFINITE) & (CENTRES.abs() > 1e-30)  # zeros are exact
    values, counts = CENTRES[seen].clamp(low, high), spread.counts[seen].double()
    reach = max(-low, high)
    lows, highs = (-reach * _FRACTIONS, reach * _FRACTIONS) if symmetric else (low * _FRACTIONS, high * _FRACTIONS)
    below = (lows[:, None] - values).clamp(min=0).square() @ counts
    above = (values - highs[:, None]).clamp(min=0).square() @ counts
    errors = _CLIPPING_WEIGHT * (below[:, None] + above) + counts.sum() * ((highs - lows[:, None]) / 255).square() / 12
    i, j = [int(errors.diagonal().argmin())] * 2 if symmetric else divmod(int(errors.argmin()), len(highs))
    return float(lows[i]), float(highs[j])
