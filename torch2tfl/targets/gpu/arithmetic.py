"""Arithmetic that the GPU lacks or gets wrong, from operators that it gets right."""

import torch

from torch2tfl.ir import Constant, Layout, Node, Value, constant
from torch2tfl.ir.sizes import static
from torch2tfl.ops import tfl
from torch2tfl.ops.bounds import bounds, limits, within
from torch2tfl.ops.shaping import casted, expanded, joined, reshaped, resized
from torch2tfl.targets.gpu.faults import LANES
from torch2tfl.transforms import RuleSet
from torch2tfl.transforms.expansions import functions, reductions

_WRAPPING = (torch.uint8, torch.int8, torch.int16)


RULES = RuleSet.of({tfl.log_softmax: functions.log_softmax, tfl.ceil: functions.ceil})
# ARG_MAX may pick any of equal elements, or the zeros that channels are padded with.
RULES.rule(tfl.arg_max, tfl.arg_min)(reductions.least_position)


@RULES.rule(tfl.leaky_relu, tfl.prelu)
def sloped(node: Node) -> Value | None:
    """The accelerator's LEAKY_RELU is wrong for a slope outside 0 to 1, and its PRELU takes few shapes."""
    return None if node.op is tfl.leaky_relu and 0 <= node.alpha <= 1 else functions.sloped_relu(node)


@RULES.rule(tfl.pow, once=True)
def signed_power(node: Node) -> Value | None:
    """The accelerator drops the sign of the base."""
    fixed = isinstance(node.y, Constant)
    if fixed and node.y.numel() == 1 and (exponent := node.y.tensor().item()) % 2 == 1:
        power = tfl.mul(tfl.pow(node.x, abs(exponent) - 1), node.x)
        return reshaped(power if exponent > 0 else tfl.div(1.0, power), node.out.shape)
    if bounds(node.x)[0] >= 0 or (fixed and not (node.y.tensor() % 2 == 1).any()):
        return None
    minus = constant(-1.0, torch.float32)
    sign = tfl.select(tfl.logical_and(tfl.less(node.x, 0.0), tfl.equal(tfl.floor_mod(node.y, 2.0), 1.0)), minus, 1.0)
    return tfl.mul(tfl.abs(node.again()), sign)


@RULES.rule(tfl.topk)
def top_of_whole_lanes(node: Node) -> list[Value] | None:
    last = node.x.ndim - 1
    if not static(node.x.shape[last]) or not node.x.dtype.is_floating_point or node.x.shape[last] % LANES == 0:
        return None
    filler = expanded(constant(-torch.inf, node.x.dtype), resized(node.x.shape, last, -node.x.shape[last] % LANES))
    return node.again(joined([node.x, filler], last))


@RULES.rule(tfl.cumsum)
def integer_cumsum(node: Node) -> Value | None:
    """CUMSUM takes only floats, and float16 cannot count beyond 2048."""
    counts = node.x.dtype == torch.int32 and static(node.x.shape[node.axis])
    return reductions.cumsum_by_doubling(node) if counts else None


@RULES.rule(tfl.cast, once=True)
def wrapping_cast(node: Node) -> Value | None:
    """Within a chain of kernels, the accelerator keeps all 32 bits of a narrower integer."""
    if node.dtype not in _WRAPPING or node.x.dtype not in (torch.int32, *_WRAPPING):
        return None
    low, high = map(int, limits(node.dtype))
    if within(bounds(node.x), (low, high)):
        return None
    rest = tfl.floor_mod(tfl.sub(casted(node.x, torch.int32), low), high - low + 1)
    return casted(tfl.add(rest, low), node.dtype)


@RULES.rule()
def distinct_operands(node: Node) -> Value | None:
    """Only ADD and MUL may read a tensor twice. NOT_EQUAL is false for NaN there, like every other comparison."""
    if node.op is tfl.select and node.x is node.y:
        return expanded(node.x, node.out.shape)
    if node.op.layout is not Layout.ELEMENTWISE or len(node.inputs) != 2 or node.x is not node.y:
        return None
    if node.op in (tfl.add, tfl.mul) or node.x.dtype == torch.bool:
        return None
    if node.op in (tfl.equal, tfl.not_equal) and node.x.dtype.is_floating_point:
        is_number = tfl.greater_equal(node.x, -torch.inf)
        return is_number if node.op is tfl.equal else tfl.logical_not(is_number)
    return node.again(y=tfl.mul(node.x, 1))
