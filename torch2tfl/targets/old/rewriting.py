"""The same results from the kernels of TensorFlow Lite 2.14."""

import functools
import operator
from typing import Any

import torch

from torch2tfl.ops import tfl
from torch2tfl.ops.builder import rebuild
from torch2tfl.ops.graph import Node, Value
from torch2tfl.ops.layers import window_of
from torch2tfl.ops.shaping import casted, expanded, reshaped
from torch2tfl.ops.sizes import ceil_div, greatest, is_one, same_shape, static
from torch2tfl.targets import ranks
from torch2tfl.targets.old import kernels
from torch2tfl.targets.old.empties import without_empty_operands
from torch2tfl.targets.old.encoded import with_old_kernels
from torch2tfl.targets.old.limits import OLD
from torch2tfl.targets.target import Target

DIGIT = 22  # bits, which float32 holds exactly
# No dtype is spared, as quantization comes later.
_RANKS = {tfl.mul: kernels.BROADCAST_RANKS["MUL"], tfl.softmax: kernels.INT16_SOFTMAX_RANK}


def _adapted(node: Node) -> Any:
    if node.op in _RANKS and not (node.op is tfl.mul and same_shape(node.x.shape, node.y.shape)):
        return ranks.fitted(node, _RANKS[node.op])
    if node.op is tfl.bitwise_and:
        return (_and_by_digits if node.out.dtype == torch.int64 else _and_by_xor)(node.x, node.y)
    if node.op is tfl.prelu and all(map(is_one, node.y.shape)) and not same_shape(node.x.shape[-1:], node.y.shape[-1:]):
        return _with_one_slope(node.x, node.y)
    if node.op in (tfl.conv_2d, tfl.depthwise_conv_2d) and node.padding == "SAME":
        return _padded_first(node) if any(map(operator.lt, window_of(node), node.stride)) else None
    return None


def _padded_first(node: Node) -> Value:
    """XNNPACK's "SAME" underflows where the last window ends before the image does."""
    axes = zip(node.x.shape[1:3], window_of(node), node.stride, strict=True)
    totals = [0, *(greatest((ceil_div(size, step) - 1) * step + window - size, 0) for size, window, step in axes), 0]
    if same_shape(totals, [0] * 4):
        return node.again(padding="VALID")
    padded = tfl.pad(node.x, before=[n // 2 for n in totals], after=[n - n // 2 for n in totals])
    return node.again(x=padded, padding="VALID")


def _with_one_slope(x: Value, slope: Value) -> Value:
    """XNNPACK's PRELU reads a slope for each channel, however many there are."""
    if x.ndim and static(x.shape[-1]):
        return tfl.prelu(x, expanded(reshaped(slope, [1]), x.shape[-1:]))
    return tfl.add(tfl.relu(x), tfl.mul(tfl.minimum(x, 0), slope))


def _and_by_xor(x: Value, y: Value) -> Value:
    """x + y = (x ^ y) + 2 (x & y). Each term is halved first, so that nothing overflows."""
    halves = [tfl.floor_div(term, 2) for term in (x, y, tfl.bitwise_xor(x, y))]
    carry = tfl.mul(tfl.floor_mod(x, 2), tfl.floor_mod(y, 2))
    return tfl.sub(tfl.add(tfl.add(*halves[:2]), carry), halves[2])


def _and_by_digits(x: Value, y: Value) -> Value:
    def digits(whole: Value) -> list[Value]:
        """int64 has no division, but a digit's few bits survive one in float32."""
        low, middle = (tfl.floor_mod(whole, 2 ** (DIGIT * place)) for place in (1, 2))
        parts = [casted(part, torch.float32) for part in (low, tfl.sub(middle, low), tfl.sub(whole, middle))]
        return [casted(tfl.mul(part, 2.0 ** (-DIGIT * place)), torch.int32) for place, part in enumerate(parts)]

    shared = [casted(_and_by_xor(*pair), torch.int64) for pair in zip(digits(x), digits(y), strict=True)]
    return functools.reduce(lambda high, low: tfl.add(tfl.mul(high, 2**DIGIT), low), reversed(shared))


TARGET = Target((OLD,), lambda graph: without_empty_operands(rebuild(graph, _adapted)), with_old_kernels)
