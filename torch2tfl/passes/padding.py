"""Folding an explicit pad into the convolution or pool after it, where the kernel's own padding is exactly that."""

import math

from torch2tfl.ir import Node, Value
from torch2tfl.ir.sizes import static
from torch2tfl.ops import tfl
from torch2tfl.ops.bounds import bounds
from torch2tfl.ops.layers import same_padding, window_of
from torch2tfl.transforms import RuleSet, uniform

RULES = RuleSet()


@RULES.rule(tfl.pad)
def merge_pads(node: Node) -> Value | None:
    if not (inner := node.x.made_only_for_this_by(tfl.pad)):
        return None
    sums = {side: list(map(sum, zip(inner.attrs[side], node.attrs[side], strict=True))) for side in ("before", "after")}
    return tfl.pad(inner.x, **sums)


@RULES.rule(tfl.transpose)
def pad_after_transpose(node: Node) -> Value | None:
    """That leaves less to transpose, and brings the pad next to its layer."""
    if not (pad := node.x.made_only_for_this_by(tfl.pad, tfl.padv2)):
        return None
    moved = {side: [amounts[a] for a in node.perm] for side, amounts in pad.attrs.items()}
    return pad.again(x=node.again(pad.x), **moved)


@RULES.rule(tfl.conv_2d, tfl.depthwise_conv_2d, tfl.max_pool_2d)
def fold_padding(node: Node) -> Value | None:
    pad = _lowest_pad(node) if node.op is tfl.max_pool_2d else node.x.made_by(tfl.pad)
    if not pad or node.padding != "VALID" or not static(*pad.before, *pad.after, *window_of(node)):
        return None
    if any(pad.before[::3] + pad.after[::3]):
        return None
    for axis, window, stride in zip((1, 2), window_of(node), node.stride, strict=True):
        size, before, after = pad.x.shape[axis], pad.before[axis], pad.after[axis]
        for example in [size] if static(size) else range(window, window + stride):  # only the remainder matters
            outputs = (example + before + after - window) // stride + 1
            if same_padding(example, window, stride)[0] != before or outputs != math.ceil(example / stride):
                return None
    return node.again(x=pad.x, padding="SAME")


@RULES.rule(tfl.max_pool_2d)
def pad_with_zeros(node: Node) -> Value | None:
    """XNNPACK takes PAD but not PADV2. Zeros win no maximum among values that are not negative."""
    pad = _lowest_pad(node)
    if not pad or not static(*pad.before, *pad.after) or any(pad.before[::3] + pad.after[::3]):
        return None
    if any(max(pad.before[axis], pad.after[axis]) >= window for axis, window in enumerate(node.window, 1)):
        return None
    return node.again(tfl.pad(pad.x, **pad.attrs)) if bounds(pad.x)[0] >= 0 else None


def _lowest_pad(node: Node) -> Node | None:
    pad = node.x.made_by(tfl.padv2)
    return pad if pad and uniform(pad.value) == -math.inf else None
