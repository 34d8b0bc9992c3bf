"""Keeping clear of XNNPACK's faults in float16. This comes after quantization, and changes no float32 result."""

import torch

from torch2tfl.ir import Constant, Node, Value
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import expanded
from torch2tfl.transforms import RuleSet, plain

RULES = RuleSet()


@RULES.rule(tfl.square, tfl.mul, once=True)
def unfused_square(node: Node) -> Value | None:
    """XNNPACK fuses a square into the sum that follows, has that only in float32, and then stays in float32.

    Every layer after a model's first norm would lose its speed.
    """
    if not (plain(node) and node.inputs[0] is node.inputs[-1] and node.x.dtype == torch.float32):
        return None
    fits = node.x.ndim <= tfl.squared_difference.max_rank
    return tfl.squared_difference(node.x, 0.0) if fits else tfl.abs(node.again())


@RULES.rule(tfl.mul, tfl.div)
def copied_factor(node: Node) -> Value | None:
    """XNNPACK misreads the one constant that scales a sum."""

    def is_sum(x: Value) -> bool:
        move = x.made_by(tfl.reshape, tfl.transpose)
        return is_sum(move.x) if move else bool(x.made_by(tfl.sum))

    return copied_constant(node) if any(map(is_sum, node.inputs)) else None


@RULES.rule(tfl.batch_matmul)
def copied_constant(node: Node) -> Value | None:
    """With a float constant on either side of a product, the file would not load."""

    def is_fixed(x: Value) -> bool:
        expansion = x.made_by(tfl.dequantize)
        return x.dtype == torch.float32 and isinstance(expansion.x if expansion else x, Constant)

    inputs = [tfl.copy(x) if is_fixed(x) else x for x in node.inputs]
    return None if inputs == node.inputs else node.again(*inputs)


@RULES.rule(tfl.non_max_suppression)
def offsets_in_float32(node: Node) -> list[Value] | None:
    """Boxes are moved far apart by class, where float16 is too coarse for small ones. XNNPACK leaves CUMSUM alone."""
    if not (offset := plain(node.boxes.made_by(tfl.add))):
        return None
    terms = tfl.concatenation([expanded(x, (1, *node.boxes.shape)) for x in offset.inputs], axis=0)
    boxes = tfl.gather(tfl.cumsum(terms, axis=0), Constant.of(torch.tensor(1, dtype=torch.int32)), axis=0)
    return list(tfl.non_max_suppression(boxes, *node.inputs[1:], **node.attrs))
