"""The same results from the float and integer kernels of TensorFlow Lite 2.14."""

import operator

from torch2tfl.ir import Node, Value
from torch2tfl.ir.sizes import ceil_div, greatest, is_one, same_shape, static
from torch2tfl.ops import tfl
from torch2tfl.ops.layers import window_of
from torch2tfl.ops.shaping import expanded, reshaped
from torch2tfl.targets.old import kernels
from torch2tfl.transforms import RuleSet, ranks
from torch2tfl.transforms.expansions import functions, integers

RULES = RuleSet.of({tfl.bitwise_and: integers.and_by_xor})


@RULES.rule(tfl.mul, tfl.softmax)
def fewer_axes(node: Node) -> Value | None:
    """No dtype is spared, as quantization comes later."""
    if node.op is tfl.softmax:
        return ranks.within_rank(node, kernels.INT16_SOFTMAX_RANK)
    alike = same_shape(node.x.shape, node.y.shape)
    return None if alike else ranks.within_rank(node, kernels.KERNELS["MUL"].broadcast_rank)


@RULES.rule(tfl.prelu)
def slope_for_each_channel(node: Node) -> Value | None:
    """XNNPACK's PRELU reads a slope for each channel, however many there are."""
    x, slope = node.inputs
    if not all(map(is_one, slope.shape)) or same_shape(x.shape[-1:], slope.shape[-1:]):
        return None
    if x.ndim and static(x.shape[-1]):
        return tfl.prelu(x, expanded(reshaped(slope, [1]), x.shape[-1:]))
    return functions.sloped_relu(node)


@RULES.rule(tfl.conv_2d, tfl.depthwise_conv_2d)
def padded_first(node: Node) -> Value | None:
    """XNNPACK's "SAME" underflows where the last window ends before the image does."""
    if node.padding != "SAME" or not any(map(operator.lt, window_of(node), node.stride)):
        return None
    axes = zip(node.x.shape[1:3], window_of(node), node.stride, strict=True)
    totals = [0, *(greatest((ceil_div(size, step) - 1) * step + window - size, 0) for size, window, step in axes), 0]
    if same_shape(totals, [0] * 4):
        return node.again(padding="VALID")
    padded = tfl.pad(node.x, before=[n // 2 for n in totals], after=[n - n // 2 for n in totals])
    return node.again(x=padded, padding="VALID")
