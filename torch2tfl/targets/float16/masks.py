"""Forms of masks that survive float16, whose largest number is 65504."""

import functools
import math

from torch2tfl.ir import Constant, Graph, Node, Value
from torch2tfl.ops import tfl
from torch2tfl.targets.float16.constant_overflow import LARGEST
from torch2tfl.transforms import RuleSet

ABSORBING = -1e9  # a score that is added to this, or to less, leaves no trace in float32
FARTHEST = 24  # nodes between a mask and its softmax
_CARRIERS = (tfl.add, tfl.sub, tfl.mul, tfl.div, tfl.select, tfl.minimum, tfl.padv2, tfl.neg)

RULES = RuleSet()


def for_float16(graph: Graph) -> Graph:
    seeks_nan = any(node.op in (tfl.equal, tfl.not_equal) and node.x is node.y for node in graph.walk())
    softmaxes = RuleSet()
    softmaxes.rule(tfl.softmax, once=True)(functools.partial(_of_finite_scores, keep_nan=seeks_nan))
    return softmaxes(RULES(graph))


def _of_finite_scores(node: Node, keep_nan: bool) -> Value | None:
    """The accelerator's running maximum gives NaN for a row that starts with -inf, as any mask is in float16.

    A floor would merge two depths of masks in a row that is masked whole. With several, it follows the row's maximum.
    A row of -inf comes out uniform, as on the builtin kernels, unless the model may be looking for its NaN.
    """
    if not (depths := mask_depths(node.x)):
        return None
    x, top = node.x, tfl.reduce_max(node.x, axes=[node.x.ndim - 1])
    if set(depths) != {-math.inf} and not (len(depths) == 1 and depths[0] <= ABSORBING):
        x = tfl.select(tfl.equal(x, top), 0.0, tfl.sub(x, top))
    weights = tfl.softmax(tfl.maximum(x, -LARGEST))
    if not keep_nan or all(map(math.isfinite, depths)):
        return weights
    return tfl.select(tfl.greater(top, -math.inf), weights, math.nan)


def mask_depths(x: Value) -> list[float]:
    """The masks that may have gone into a value. NaN stands for one of unknown depth."""
    return _depths(x, FARTHEST, set())


def _depths(x: Value, reach: int, seen: set[Value]) -> list[float]:
    if x in seen or not x.dtype.is_floating_point:
        return []
    seen.add(x)
    if isinstance(x, Constant):
        values = -x.tensor().abs()  # it may yet be subtracted
        return values[values < -LARGEST].unique().tolist()
    if x.node is None or x.node.op is tfl.log:
        return [math.nan]
    if not reach or not (x.node.op.moves or x.node.op in _CARRIERS):
        return []
    return [depth for operand in x.node.inputs for depth in _depths(operand, reach - 1, seen)]


@RULES.rule(tfl.mul, once=True)
def mask_by_selecting(node: Node) -> Value | None:
    """In float16, (1 - mask) * -1e9 is 0 * -inf."""
    for x, depth in (node.inputs, node.inputs[::-1]):
        if LARGEST < abs(number(depth)) < math.inf and x.dtype.is_floating_point:
            return tfl.select(tfl.equal(x, 0.0), 0.0, node.again())
    return None


def number(x: Value) -> float:
    return x.tensor().item() if isinstance(x, Constant) and x.numel() == 1 else math.nan
