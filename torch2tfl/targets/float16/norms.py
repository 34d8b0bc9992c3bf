"""Norms that survive float16, where squares overflow from 256 on.

With s > 0 from the largest element, the root of (mean(x²) + eps) is that of (mean((sx)²) + s²eps), divided by s. This
holds for sums too, and through whatever scales, shifts, clamps or reshapes the total, so it matters not how the norm is
written.

A CPU also takes numbers under 6e-5 for zero: the squares of anything under 0.008, and every usual eps. For it, s may be
above 1 too, and the total has a floor, without which a row of zeros would give NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from torch2tfl.ir import Constant, Graph, Node, Value
from torch2tfl.ir.sizes import numel, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import expanded, reshaped
from torch2tfl.targets.float16.masks import number
from torch2tfl.transforms import RuleSet, plain

SQUARED_SAFELY = 16.0  # what the data of a mean is scaled down to
LARGEST_SUM = 2**15
SMALLEST, MOST_GROWTH = 2.0**-14, 128.0  # the least normal float16, and the largest s, whose square is finite
FARTHEST = 8  # nodes between a total and its root, or between a root and the division by it
_MOVES = (tfl.reshape, tfl.transpose, tfl.broadcast_to)
_ADDITIVE = (tfl.add, tfl.sub, tfl.maximum, tfl.minimum)


class _Scaled(NamedTuple):
    value: Value  # times `shrink` if it is a root, or times its square if it is a total
    shrink: Value


def with_scaled_norms(graph: Graph, flushes: bool = False) -> Graph:
    rules, roots = RuleSet(), dict[Value, _Scaled]()
    total_of = functools.partial(_total, growth=MOST_GROWTH if flushes else 1.0)

    @rules.rule(tfl.sqrt, tfl.rsqrt, once=True)
    def root(node: Node) -> Value | None:
        if not (total := _scaled(node.x, total_of, 2)):
            return None
        if flushes:
            total = total._replace(value=tfl.maximum(total.value, SMALLEST))
        if node.op is tfl.rsqrt:
            return tfl.mul(tfl.rsqrt(total.value), total.shrink)
        scaled = _Scaled(tfl.sqrt(total.value), total.shrink)
        result = tfl.div(*scaled)
        roots[result] = scaled
        return result

    @rules.rule(tfl.div, once=True)
    def division(node: Node) -> Value | None:
        """The length of a long vector may overflow, though its elements do not."""
        divisor = _scaled(node.y, roots.get, 1)
        return divisor and node.again(tfl.mul(node.x, divisor.shrink), divisor.value)

    return rules(graph)


def _scaled(x: Value, start: Callable[[Value], _Scaled | None], power: int, reach: int = FARTHEST) -> _Scaled | None:
    """The steps that lead to x from a value that `start` knows, done again on that value's scaled form."""
    if found := start(x):
        return found
    if not reach or not (node := plain(x.made_by(*_MOVES, *_ADDITIVE, tfl.mul, tfl.div, tfl.relu))):
        return None
    for at in range(1 if node.op is tfl.div else len(node.inputs)):
        if not (inner := _scaled(node.inputs[at], start, power, reach - 1)):
            continue
        if node.op in _MOVES:
            return _Scaled(node.again(inner.value), node.again(expanded(inner.shrink, node.x.shape)))
        inputs = [_times(y, inner.shrink, power) if node.op in _ADDITIVE else y for y in node.inputs]
        inputs[at] = inner.value
        return _Scaled(node.again(*inputs), inner.shrink)
    return None


def _times(x: Value, shrink: Value, power: int) -> Value:
    """A square, as in mean(x²) - mean(x)², is scaled before it can overflow, and an eps before it can vanish."""
    if power == 2 and 0 < (eps := number(x)) < SMALLEST:
        return tfl.square(tfl.mul(shrink, math.sqrt(eps)))
    if power == 2 and (base := _base(x)):
        return tfl.square(tfl.mul(base, shrink))
    return tfl.mul(tfl.square(shrink) if power == 2 else shrink, x)


def _total(x: Value, growth: float) -> _Scaled | None:
    if not (total := x.made_by(tfl.mean, tfl.sum)) or not (base := _base(total.x)):
        return None
    terms = numel([base.shape[axis] for axis in total.axes])
    most = SQUARED_SAFELY
    if total.op is tfl.sum:
        most = min(max(math.sqrt(LARGEST_SUM / max(terms, 1)), 1.0), most) if static(terms) else 1.0
    shrink = tfl.div(most, tfl.maximum(tfl.reduce_max(tfl.abs(base), axes=total.axes), most / growth))
    return _Scaled(total.again(tfl.square(tfl.mul(base, shrink))), reshaped(shrink, x.shape))


def _base(x: Value) -> Value | None:
    """What x is the square of."""
    if isinstance(x, Constant) or not x.dtype.is_floating_point:
        return None
    if move := x.made_by(tfl.reshape, tfl.transpose):
        return (base := _base(move.x)) and move.again(base)
    if difference := x.made_by(tfl.squared_difference):
        return tfl.sub(difference.x, difference.y)
    node = plain(x.made_by(tfl.square, tfl.mul))
    return node.x if node and node.inputs[0] is node.inputs[-1] else None
