"""Elementwise functions from simpler arithmetic."""

import functools
import math
from collections.abc import Sequence

from torch2tfl.ir import Constant, Node, Value, constant
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted

# Abramowitz and Stegun, 7.1.26 and 4.4.49. Both are right to about 1e-7.
_ERFC_STEP, _ERFC = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_ATAN = (
    *(1.0, -0.3333314528, 0.1999355085, -0.1420889944, 0.1065626393),
    *(-0.0752896400, 0.0429096138, -0.0161657367, 0.0028662257),
)


def gelu(node: Node) -> Value:
    x = node.x
    if node.approximate:
        slope = 2 * math.sqrt(2 / math.pi)
        return tfl.mul(x, tfl.logistic(tfl.mul(x, _polynomial(tfl.mul(x, x), (slope, 0.044715 * slope)))))
    size = tfl.abs(x)
    t = tfl.div(1.0, _polynomial(size, (1.0, _ERFC_STEP / math.sqrt(2))))
    tail = tfl.mul(tfl.mul(_polynomial(t, [term / 2 for term in _ERFC]), t), size)
    return tfl.sub(tfl.relu(x), tfl.mul(tail, tfl.exp(tfl.mul(tfl.mul(x, x), -0.5))))


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    return functools.reduce(lambda total, term: tfl.add(tfl.mul(x, total), term), reversed(terms))  # type: ignore[return-value]


def sign(node: Node) -> Value:
    if not node.x.dtype.is_floating_point:
        return tfl.minimum(tfl.maximum(node.x, -1), 1)
    return tfl.sub(casted(tfl.greater(node.x, 0), node.x.dtype), casted(tfl.less(node.x, 0), node.x.dtype))


def absolute(node: Node) -> Value:
    return tfl.maximum(node.x, tfl.neg(node.x))


def sloped_relu(node: Node) -> Value:
    """LEAKY_RELU or PRELU."""
    return tfl.add(tfl.relu(node.x), tfl.mul(tfl.minimum(node.x, 0.0), node.attrs.get("alpha") or node.y))


def power(node: Node) -> Value:
    x, y = node.x, node.y
    if isinstance(x, Constant) and (x.tensor() > 0).all():
        return tfl.exp(tfl.mul(y, tfl.log(x)))
    if isinstance(y, Constant) and (y.tensor() % 1 != 0).all():
        return tfl.exp(tfl.mul(tfl.log(x), y))
    size, parity = tfl.exp(tfl.mul(tfl.log(tfl.abs(x)), y)), tfl.floor_mod(y, 2.0)
    one, undefined = constant(1.0, x.dtype), constant(math.nan, x.dtype)
    sign = tfl.select(tfl.equal(parity, 1.0), -1.0, tfl.select(tfl.equal(parity, 0.0), one, undefined))
    return tfl.select(tfl.equal(y, 0.0), one, tfl.mul(size, tfl.select(tfl.less(x, 0.0), sign, one)))


def atan2(node: Node) -> Value:
    rise, run = tfl.abs(node.x), tfl.abs(node.y)
    longer = tfl.maximum(rise, run)
    ratio = tfl.div(tfl.minimum(rise, run), tfl.select(tfl.equal(longer, 0.0), 1.0, longer))
    angle = tfl.mul(_polynomial(tfl.mul(ratio, ratio), _ATAN), ratio)
    angle = tfl.select(tfl.greater(rise, run), tfl.sub(math.pi / 2, angle), angle)
    below, behind = (tfl.less(tfl.add(x, tfl.div(1.0, x)), 0.0) for x in node.inputs)  # true for -0.0 too
    angle = tfl.select(behind, tfl.sub(math.pi, angle), angle)
    return tfl.select(below, tfl.neg(angle), angle)


def log_softmax(node: Node) -> Value:
    axes = [node.x.ndim - 1]
    shifted = tfl.sub(node.x, tfl.reduce_max(node.x, axes=axes))
    return tfl.sub(shifted, tfl.log(tfl.sum(tfl.exp(shifted), axes=axes)))


def ceil(node: Node) -> Value:
    return tfl.neg(tfl.floor(tfl.neg(node.x)))
