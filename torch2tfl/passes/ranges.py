"""Rewrites that hold only within a proved range of values."""

import torch

from torch2tfl.ir import Node, Value, constant
from torch2tfl.ops import tfl
from torch2tfl.ops.bounds import bounds
from torch2tfl.ops.shaping import expanded
from torch2tfl.transforms import RuleSet, plain, uniform

RULES = RuleSet()


@RULES.rule(tfl.less, tfl.less_equal, tfl.greater, tfl.greater_equal)
def decided_comparison(node: Node) -> Value | None:
    """This drops the wrap-around of indices that are never negative, and masks that let everything pass."""
    if node.x.dtype.is_floating_point:
        return None
    answers = {node.op.kernel(x, y) for x in bounds(node.x) for y in bounds(node.y)}
    return expanded(constant(answers.pop(), torch.bool), node.out.shape) if len(answers) == 1 else None


@RULES.rule(tfl.maximum, tfl.minimum)
def idle_clamp(node: Node) -> Value | None:
    if node.x.dtype.is_floating_point:
        return None
    x, y = bounds(node.x), bounds(node.y)
    return expanded(node.x, node.out.shape) if (x[0] >= y[1] if node.op is tfl.maximum else x[1] <= y[0]) else None


@RULES.rule(tfl.div)
def reciprocal_root(node: Node) -> Value | None:
    """1 / sqrt(x) is RSQRT where x is positive, as a variance plus an epsilon is."""
    root = node.y.made_only_for_this_by(tfl.sqrt)
    if root and plain(node) and uniform(node.x) == 1 and bounds(root.x)[0] > 0:
        return expanded(tfl.rsqrt(root.x), node.out.shape)
    return None
