"""Float operators without an integer kernel, from operators that have one."""

import torch

from torch2tfl.ir import Constant, Node, Value, constant
from torch2tfl.ops import tfl
from torch2tfl.transforms import RuleSet

FOR_INTEGERS = RuleSet()


@FOR_INTEGERS.rule(tfl.neg)
def negate_by_multiplying(node: Node) -> Value | None:
    return tfl.mul(node.x, -1.0) if node.out.dtype == torch.float32 else None


@FOR_INTEGERS.rule(tfl.div)
def divide_by_multiplying(node: Node) -> Value | None:
    if node.out.dtype == torch.float32 and isinstance(node.y, Constant) and (node.y.tensor().abs() > 1e-20).all():
        return tfl.mul(node.x, tfl.div(1.0, node.y), activation=node.activation)
    return None


FOR_INTEGERS_ONLY = RuleSet(FOR_INTEGERS)  # what it adds is better left float, unless that is ruled out


@FOR_INTEGERS_ONLY.rule(tfl.select)
def drop_guard_against_nan(node: Node) -> Value | None:
    """argmax has one, and no integer is NaN."""
    test, x = node.condition.made_by(tfl.not_equal), node.y
    is_guard = test and test.x is x and test.y is x and node.out.shape == x.shape
    return x if is_guard and x.dtype == torch.float32 else None


@FOR_INTEGERS_ONLY.rule(tfl.square)
def square_by_multiplying(node: Node) -> Value:
    return tfl.mul(node.x, node.x)


@FOR_INTEGERS_ONLY.rule(tfl.cast)
def cast_by_selecting(node: Node) -> Value | None:
    if (node.x.dtype, node.dtype) == (torch.bool, torch.float32) and node.x.ndim <= tfl.select.max_rank:
        return tfl.select(node.x, constant(1.0, torch.float32), 0.0)
    return None
