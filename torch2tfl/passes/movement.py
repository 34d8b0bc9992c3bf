"""Identities of the operators that only move elements."""

import itertools

from torch2tfl.ir import Constant, Node, Value
from torch2tfl.ir.sizes import known, same, same_shape
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import reshaped, transposed
from torch2tfl.transforms import RuleSet
from torch2tfl.transforms.ranks import merged_reshapes

RULES = RuleSet()


@RULES.rule(tfl.reshape, tfl.slice, tfl.broadcast_to, tfl.pad, tfl.padv2, tfl.mirror_pad)
def drop_idle(node: Node) -> Value | None:
    return node.x if same_shape(node.x.shape, node.out.shape) else None


RULES.rule(tfl.reshape)(merged_reshapes)


@RULES.rule(tfl.transpose)
def merge_transposes(node: Node) -> Value | None:
    inner = node.x.made_by(tfl.transpose)
    return transposed(inner.x, [inner.perm[axis] for axis in node.perm]) if inner else None


@RULES.rule(tfl.slice)
def merge_slices(node: Node) -> Value | None:
    inner = node.x.made_by(tfl.slice)
    return node.again(inner.x, begin=list(map(sum, zip(inner.begin, node.begin, strict=True)))) if inner else None


@RULES.rule(tfl.slice)
def slice_of_one_part(node: Node) -> Value | None:
    """A slice of a concatenation that lies within one of its parts is a slice of that part."""
    if not (joined := node.x.made_by(tfl.concatenation)) or len(joined.parts) > 16:
        return None
    axis, begin = joined.axis, list(node.begin)
    for part in joined.parts:
        if known(begin[axis] >= 0) and known(begin[axis] + node.size[axis] <= part.shape[axis]):
            return node.again(part, begin=begin)
        begin[axis] = begin[axis] - part.shape[axis]
    return None


@RULES.rule(tfl.gather)
def gather_in_order(node: Node) -> Value | None:
    """Gathering consecutive positions is a slice."""
    if not isinstance(node.index, Constant) or not node.index.numel():
        return None
    positions = node.index.tensor().flatten()
    first, count = int(positions[0]), len(positions)
    if first < 0 or not known(first + count <= node.x.shape[node.axis]) or not (positions.diff() == 1).all():
        return None
    begin, size = [0] * node.x.ndim, list(node.x.shape)
    begin[node.axis], size[node.axis] = first, count
    return reshaped(tfl.slice(node.x, begin=begin, size=size), node.out.shape)


@RULES.rule(tfl.concatenation)
def join_constants(node: Node) -> Value | None:
    """Neighbouring constants are one constant, and a part with nothing in it is none."""
    parts: list[Value] = []
    filled = [part for part in node.parts if not same(part.shape[node.axis], 0)] or node.parts[:1]
    for constant, group in itertools.groupby(filled, lambda part: isinstance(part, Constant)):
        run = list(group)
        parts += [node.again(*run)] if constant and 1 < len(run) < len(node.parts) else run
    return parts[0] if len(parts) == 1 else node.again(*parts) if len(parts) < len(node.parts) else None
