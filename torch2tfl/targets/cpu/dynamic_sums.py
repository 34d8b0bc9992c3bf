"""Keeping int8 sums of a dynamic size from XNNPACK, which gives garbage or corrupts the heap when such a one grows."""

from dataclasses import replace

import torch

from torch2tfl.ir import Node, Value
from torch2tfl.ir.sizes import static
from torch2tfl.ops import tfl
from torch2tfl.transforms import RuleSet
from torch2tfl.transforms.expansions.quantized import through_floats

IN_FLOAT, IN_INT16 = RuleSet(), RuleSet()  # XNNPACK runs the first. The second is slower, and for integer-only files.


@IN_FLOAT.rule(tfl.sum, tfl.mean)
def in_float(node: Node) -> Value | None:
    if not _is_at_risk(node):
        return None
    return through_floats(node)


@IN_INT16.rule(tfl.sum, tfl.mean)
def in_int16(node: Node) -> Value | None:
    """With the same scales, so that the same integers are added up."""
    if not _is_at_risk(node):
        return None
    given, wanted = (replace(x.encoding, dtype="int16", zero_point=0) for x in (node.x, node.out) if x.encoding)
    return tfl.quantize(node.again(tfl.quantize(node.x, encoding=given), encoding=wanted), encoding=node.out.encoding)


def _is_at_risk(node: Node) -> bool:
    return node.x.dtype == torch.int8 and node.x.encoding is not None and not static(*node.x.shape)
