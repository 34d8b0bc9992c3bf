"""Forms of masks and norms that survive float16, whose largest number is 65504."""

import math

from torch2tfl.ops import tfl
from torch2tfl.ops.graph import Constant, Graph, Node, Value
from torch2tfl.targets.gpu.overflow import LARGEST
from torch2tfl.targets.gpu.rules import Rules

ABSORBING = -1e9  # a score that is added to this, or to less, leaves no trace in float32
SQUARED_SAFELY = 16  # what a norm's data is scaled down to
FARTHEST = 24  # nodes between a mask and its softmax
_CARRIERS = (tfl.add, tfl.sub, tfl.mul, tfl.div, tfl.select, tfl.minimum, tfl.padv2)
_NORMS, _MASKS = Rules(), Rules()


def for_float16(graph: Graph) -> Graph:
    # A model that looks for NaN may count on that of a row which is masked whole.
    seeks_nan = any(node.op in (tfl.equal, tfl.not_equal) and node.x is node.y for node in graph.walk())
    graph = _NORMS.apply(graph)
    return graph if seeks_nan else _MASKS.apply(graph)


@_MASKS(tfl.softmax, once=True)
def finite_scores(node: Node) -> Value | None:
    """The accelerator's running maximum gives NaN for a row that starts with -inf, as any mask is in float16.

    A floor would merge two depths of masks in a row that is masked whole. With several, it follows the row's maximum.
    """
    depths = _depths(node.x, FARTHEST, set())
    if not depths:
        return None
    level = len(depths) == 1 and depths[0] <= ABSORBING
    x = node.x if level else tfl.sub(node.x, tfl.reduce_max(node.x, axes=[node.x.ndim - 1]))
    return tfl.softmax(tfl.maximum(x, -LARGEST))


def _depths(x: Value, reach: int, seen: set[int]) -> list[float]:
    """The masks that may have gone into a value. NaN stands for one of unknown depth."""
    if id(x) in seen or not x.dtype.is_floating_point:
        return []
    seen.add(id(x))
    if isinstance(x, Constant):
        values = x.tensor()
        return values[values < -LARGEST].unique().tolist()
    if x.node is None or x.node.op is tfl.log:
        return [math.nan]
    if not reach or not (x.node.op.moves or x.node.op in _CARRIERS):
        return []
    return [depth for operand in x.node.inputs for depth in _depths(operand, reach - 1, seen)]


@_MASKS(tfl.mul, once=True)
def mask_by_selecting(node: Node) -> Value | None:
    """In float16, (1 - mask) * -1e9 is 0 * -inf."""
    for x, depth in (node.inputs, node.inputs[::-1]):
        if -math.inf < _number(depth) < -LARGEST and x.dtype.is_floating_point:
            return tfl.select(tfl.equal(x, 0.0), 0.0, node.again())
    return None


@_NORMS(tfl.rsqrt, once=True)
def root_of_scaled_squares(node: Node) -> Value | None:
    """Squares overflow from 256 on. With s from the largest element, 1 / rms(x) is 1 / rms(x / s) / s."""
    total = node.x.made_by(tfl.add)
    mean = total and total.activation == "NONE" and _number(total.y) > 0 and total.x.made_by(tfl.mean)
    squares = mean and mean.keep_dims and mean.x.made_by(tfl.square, tfl.mul)
    if not (total and mean and squares) or squares.inputs[0] is not squares.inputs[-1]:
        return None
    largest = tfl.reduce_max(tfl.abs(squares.x), axes=mean.axes)
    shrink = tfl.div(float(SQUARED_SAFELY), tfl.maximum(largest, float(SQUARED_SAFELY)))
    power = mean.again(tfl.square(tfl.mul(squares.x, shrink)))
    return tfl.mul(tfl.rsqrt(tfl.add(power, tfl.mul(tfl.square(shrink), total.y))), shrink)


def _number(x: Value) -> float:
    return x.tensor().item() if isinstance(x, Constant) and x.numel() == 1 else math.nan
