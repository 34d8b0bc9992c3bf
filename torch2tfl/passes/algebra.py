"""Identities of elementwise arithmetic and logic."""

import math

import torch

from torch2tfl.ir import Constant, Node, Value
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted, expanded
from torch2tfl.transforms import RuleSet, plain, uniform

_NEUTRAL = {tfl.add: 0, tfl.sub: 0, tfl.mul: 1, tfl.div: 1, tfl.floor_div: 1, tfl.logical_and: 1, tfl.logical_or: 0}
_ORDER_OF_WIDTH = [torch.bool, torch.int8, torch.int16, torch.int32, torch.int64]

RULES = RuleSet()


@RULES.rule(tfl.add, tfl.mul, tfl.maximum, tfl.minimum, tfl.logical_and, tfl.logical_or)
def constant_on_the_right(node: Node) -> Value | None:
    return node.again(node.y, node.x) if isinstance(node.x, Constant) and not isinstance(node.y, Constant) else None


@RULES.rule(*_NEUTRAL)
def drop_neutral_operand(node: Node) -> Value | None:
    """x + 0, x * 1 and x & True are x. x & False and x | True are constants."""
    number = uniform(node.y)
    if number is None or not plain(node):
        return None
    if number == _NEUTRAL[node.op]:
        return expanded(node.x, node.out.shape)
    return expanded(node.y, node.out.shape) if node.op in (tfl.logical_and, tfl.logical_or) else None


@RULES.rule(tfl.mul)
def merge_factors(node: Node) -> Value | None:
    """(x * a) * b is x * (a * b), for numbers whose product neither overflows nor vanishes."""
    inner = plain(node.x.made_only_for_this_by(tfl.mul))
    if inner and node.out.dtype == torch.float32 and all(isinstance(y, Constant) for y in (inner.y, node.y)):
        numbers = [uniform(y) for y in (inner.y, node.y) if y.numel() == 1]
        if len(numbers) == 2 and 1e-20 < abs(math.prod(numbers)) < 1e20:
            return node.again(inner.x, tfl.mul(inner.y, node.y))
    return None


@RULES.rule(tfl.select)
def decided_choice(node: Node) -> Value | None:
    choice = uniform(node.condition)
    return None if choice is None else expanded(node.x if choice else node.y, node.out.shape)


@RULES.rule(tfl.select)
def negated_choice(node: Node) -> Value | None:
    inner = node.condition.made_by(tfl.logical_not)
    return tfl.select(inner.x, node.y, node.x) if inner else None


@RULES.rule(tfl.neg, tfl.logical_not)
def twice_negated(node: Node) -> Value | None:
    inner = node.x.made_by(node.op)
    return inner.x if inner else None


@RULES.rule(tfl.cast)
def skip_widening(node: Node) -> Value | None:
    """A cast that loses nothing does not matter to the next one."""
    if node.x.dtype == node.dtype:
        return node.x
    inner = node.x.made_by(tfl.cast)
    if inner and inner.x.dtype in _ORDER_OF_WIDTH:
        wider = _ORDER_OF_WIDTH[_ORDER_OF_WIDTH.index(inner.x.dtype) :]
        if inner.dtype in wider or inner.x.dtype == torch.bool:
            return casted(inner.x, node.dtype)
    return None
