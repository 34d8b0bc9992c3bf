"""Cutting convolution filters down: to the taps that see data, and to the sizes that XNNPACK has fast kernels for."""

import functools
import itertools

import torch

from torch2tfl.ir import Constant, Node, Value, constant
from torch2tfl.ir.sizes import known, same, static
from torch2tfl.ops import tfl
from torch2tfl.ops.layers import same_padding, window_of
from torch2tfl.transforms import RuleSet

MOST_DEPTHWISE_TAPS = 25  # beyond this, XNNPACK runs a depthwise convolution as one tiny product for each channel
Margins = list[tuple[int, int]]  # zeros before and after the height, then the width

RULES, FOR_XNNPACK = RuleSet(), RuleSet()


def _part(node: Node, x: Value, margins: Margins, rows: range, columns: range, **changes: object) -> Value:
    """The convolution of `x`, with these margins, by only some rows and columns of the node's filter."""
    before, after = [0] * 4, [0] * 4
    for axis, taps in ((1, rows), (2, columns)):
        gap = node.dilation[axis - 1]
        before[axis] = margins[axis - 1][0] - taps.start * gap
        after[axis] = margins[axis - 1][1] - (node.filter.shape[axis] - taps.stop) * gap
    if min(before + after) < 0:
        size = [n + min(first, 0) + min(last, 0) for n, first, last in zip(x.shape, before, after, strict=True)]
        x = tfl.slice(x, begin=[max(-amount, 0) for amount in before], size=size)
    if max(before + after) > 0:
        x = tfl.pad(x, before=[max(amount, 0) for amount in before], after=[max(amount, 0) for amount in after])
    out, _, _, depth = node.filter.shape
    taps = tfl.slice(node.filter, begin=[0, rows.start, columns.start, 0], size=[out, len(rows), len(columns), depth])
    dilation = [gap if count > 1 else 1 for gap, count in zip(node.dilation, taps.shape[1:3], strict=True)]
    return node.again(x=x, filter=taps, dilation=dilation, padding="VALID", **changes)


@RULES.rule(tfl.conv_2d, tfl.depthwise_conv_2d)
def drop_taps_in_the_padding(node: Node) -> Value | None:
    """On a small image, the outer taps of a long or dilated filter never reach it."""
    pad = node.x.made_by(tfl.pad)
    if not pad or node.padding != "VALID" or not isinstance(node.filter, Constant) or node.filter.uses > 1:
        return None
    if not static(*pad.before, *pad.after) or any(pad.before[::3] + pad.after[::3]):
        return None
    kept = []
    for axis, step, gap in zip((1, 2), node.stride, node.dilation, strict=True):
        count, before, after = node.filter.shape[axis], pad.before[axis], pad.after[axis]
        if not static(pad.x.shape[axis]):
            kept.append(range(count))
            continue
        span = (node.out.shape[axis] - 1) * step
        first, stop = max(-((span - before) // gap), 0), min((before + pad.x.shape[axis] - 1) // gap + 1, count)
        kept.append(range(min(first, before // gap), max(stop, count - after // gap)))
    if not all(kept) or tuple(map(len, kept)) == node.filter.shape[1:3]:
        return None
    return _part(node, pad.x, list(zip(pad.before[1:3], pad.after[1:3], strict=True)), *kept)


@FOR_XNNPACK.rule(tfl.depthwise_conv_2d)
def split_large_depthwise(node: Node) -> Value | None:
    """A convolution is the sum of those by the tiles of its filter."""
    _, height, width, channels = node.filter.shape
    if (
        not isinstance(node.filter, Constant)
        or height * width <= MOST_DEPTHWISE_TAPS
        or not same(node.x.shape[3], channels)
    ):
        return None
    margins: Margins = [(0, 0), (0, 0)]
    if node.padding == "SAME":
        if not static(*node.x.shape[1:3]) and node.stride != [1, 1]:
            return None
        sizes = [size if static(size) else 1 for size in node.x.shape[1:3]]
        margins = list(map(same_padding, sizes, window_of(node), node.stride))
    x = node.x
    axes = zip(x.shape[1:3], margins, node.stride, strict=True)
    if any(any(pair) and not known(size >= max(pair) + step) for size, pair, step in axes):
        before, after = ([0, *amounts, 0] for amounts in zip(*margins, strict=True))  # a tile may miss the image
        x, margins = tfl.pad(x, before=before, after=after), [(0, 0), (0, 0)]
    wide = min(width, MOST_DEPTHWISE_TAPS)
    tiles = itertools.product(_bands(height, MOST_DEPTHWISE_TAPS // wide), _bands(width, wide))
    zeros = constant([0.0] * channels, torch.float32)
    total, *others, last = (
        _part(node, x, margins, *tile, bias=zeros if i else node.bias, activation="NONE")
        for i, tile in enumerate(tiles)
    )
    return tfl.add(functools.reduce(tfl.add, others, total), last, activation=node.activation)


def _bands(count: int, most: int) -> list[range]:
    return [range(start, min(start + most, count)) for start in range(0, count, most)]
