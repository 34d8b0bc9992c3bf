"""Long sums in stages. The kernels add in one float32 running total, which drifts where PyTorch's cascade does not."""

from torch2tfl.ir import Node, Value
from torch2tfl.ir.sizes import ceil_div, is_one, known, numel, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import reshaped
from torch2tfl.transforms import RuleSet

LONGEST = 2**14  # terms in one total
ROW = 256

RULES = RuleSet()


@RULES.rule(tfl.sum, tfl.mean)
def in_stages(node: Node) -> Value | None:
    """One axis at a time, and a long axis as rows."""
    x, axes = node.x, [axis for axis in node.axes if not is_one(node.x.shape[axis])]
    if not x.dtype.is_floating_point or known(numel([x.shape[axis] for axis in axes]) <= LONGEST):
        return None
    if len(axes) > 1:
        return node.again(node.again(axes=axes[:1], keep_dims=True))
    if not static(x.shape[axes[0]]):
        return None
    outer, length, inner = numel(x.shape[: axes[0]]), x.shape[axes[0]], numel(x.shape[axes[0] + 1 :])
    x = reshaped(x, (outer, length, inner))
    x = tfl.pad(x, before=[0, 0, 0], after=[0, -length % ROW, 0]) if length % ROW else x
    total = tfl.sum(tfl.sum(reshaped(x, (outer, ceil_div(length, ROW), ROW, inner)), axes=[2]), axes=[1])
    return reshaped(tfl.div(total, length) if node.op is tfl.mean else total, node.out.shape)
