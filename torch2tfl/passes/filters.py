"""Cutting convolution filters down: to the taps that see data, and to the sizes that XNNPACK has fast kernels for."""

import functools
import itertools

from torch2tfl.ir import Constant, Node, Value
from torch2tfl.ir.sizes import greatest, known, numel, same, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import part, reshaped
from torch2tfl.passes.cost_model import LEAST_GAIN, Form
from torch2tfl.passes.taps import (
    NO_MARGINS,
    Margins,
    along,
    convolved,
    framed,
    has_plain_weights,
    no_bias,
    summed,
    unpadded,
)
from torch2tfl.transforms import RuleSet

MOST_DEPTHWISE_TAPS = 25  # beyond this, XNNPACK runs a depthwise convolution as one tiny product for each channel
MOST_ROWS = 32  # of a filter that is applied row by row. Each takes several operators, even to be tried.

RULES, FOR_XNNPACK = RuleSet(), RuleSet()


def _part(node: Node, x: Value, margins: Margins, rows: range, columns: range, **changes: object) -> Value:
    """The convolution of `x`, with these margins, by only some rows and columns of the node's filter."""
    axes = zip(margins, (rows, columns), node.filter.shape[1:3], node.dilation, strict=True)
    left = [(a - taps.start * gap, b - (count - taps.stop) * gap) for (a, b), taps, count, gap in axes]
    out, _, _, depth = node.filter.shape
    taps = tfl.slice(node.filter, begin=[0, rows.start, columns.start, 0], size=[out, len(rows), len(columns), depth])
    return convolved(node, x, left, taps, **changes)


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


def skip_the_padding(node: Node, axis: int) -> Value | None:
    """Each row of a dilated filter, or each column, is applied only where it reaches the image."""
    count, gap, size = node.filter.shape[axis], node.dilation[axis - 1], node.out.shape[axis]
    if not has_plain_weights(node) or not 1 < count <= MOST_ROWS:
        return None
    if node.stride[axis - 1] > 1 or not (found := unpadded(node)):
        return None
    if gap == 1 and not known(size < int(count / 4 / LEAST_GAIN)):  # too little of what it reads is padding
        return None
    x, margins = found
    before = margins[axis - 1][0]
    if before % gap or not same(x.shape[axis], size) or not known(size > 0):
        return None
    terms = []
    for tap in range(count):
        shift = tap * gap - before
        reached = greatest(size - abs(shift), 1)  # on too small an image, one row of zeros
        filter, bias = part(node.filter, axis, tap, 1), no_bias(node) if shift else node.bias
        if known(size > abs(shift)):
            rows = part(x, axis, max(shift, 0), reached)
        else:
            shifted = framed(x, along(axis, (max(-shift, 0), max(shift, 0)), NO_MARGINS))
            rows = part(shifted, axis, shift if shift >= 0 else size - reached, reached)
        y = convolved(node, rows, along(axis, (0, 0), margins), filter, bias=bias, activation="NONE")
        terms.append(framed(y, along(axis, (0, size - reached)[:: 1 if shift >= 0 else -1], NO_MARGINS)))
    return summed(terms, node.activation)


def skip_the_padded_frames(node: Node) -> Value | None:
    """The same for a 3-D convolution, which has come as a 2-D one of shifted clips, with their channels joined."""
    found = unpadded(node) if has_plain_weights(node) and node.is_static else None
    join = found and found[0].made_by(tfl.concatenation)
    if not found or not join or join.axis != 3 or node.filter.shape[3] != node.x.shape[3]:
        return None
    clips = list(filter(None, map(_shifted_clip, join.parts)))
    whole = next((i for i, (_, _, missing) in enumerate(clips) if not any(missing)), None)
    if len(clips) < len(join.parts) or whole is None:
        return None
    terms, start = [], 0
    for i, (clip, frames, (before, after)) in enumerate(clips):
        batch, _, *image = clip.shape
        x = reshaped(part(clip, 1, frames.start, len(frames)), (batch * len(frames), *image))
        taps, start = part(node.filter, 3, start, image[2]), start + image[2]
        y = convolved(node, x, found[1], taps, bias=node.bias if i == whole else no_bias(node), activation="NONE")
        if before or after:
            y = tfl.pad(
                reshaped(y, (batch, len(frames), numel(y.shape[1:]))), before=[0, before, 0], after=[0, after, 0]
            )
        terms.append(reshaped(y, node.out.shape))
    return summed(terms, node.activation)


def _shifted_clip(images: Value) -> tuple[Value, range, tuple[int, int]] | None:
    """A clip, the frames of it that these images are, and the frames of zeros before and after those."""
    view = images.made_by(tfl.reshape)
    cut = view and view.x.made_by(tfl.slice)
    pad = cut and cut.x.made_by(tfl.pad)
    if not cut or not pad or not pad.is_static or not static(*cut.begin) or pad.x.ndim != 5:
        return None
    if {pad.x.shape[2:], pad.out.shape[2:]} != {images.shape[1:]} or pad.x.shape[0] * cut.size[1] != images.shape[0]:
        return None
    first = cut.begin[1] - pad.before[1]
    frames = range(max(first, 0), min(first + cut.size[1], pad.x.shape[1]))
    if not frames or cut.out.shape[2:] != images.shape[1:] or pad.out.shape[0] != pad.x.shape[0]:
        return None
    return pad.x, frames, (frames.start - first, first + cut.size[1] - frames.stop)


@FOR_XNNPACK.rule(tfl.depthwise_conv_2d)
def split_large_depthwise(node: Node) -> Value | None:
    """A convolution is the sum of those by the tiles of its filter."""
    _, height, width, channels = node.filter.shape
    if (
        not isinstance(node.filter, Constant)
        or height * width <= MOST_DEPTHWISE_TAPS
        or not same(node.x.shape[3], channels)
        or not (found := unpadded(node))
    ):
        return None
    wide = min(width, MOST_DEPTHWISE_TAPS)
    tiles = itertools.product(_bands(height, MOST_DEPTHWISE_TAPS // wide), _bands(width, wide))
    x, margins = found
    axes = zip(x.shape[1:3], margins, node.stride, strict=True)
    if any(any(pair) and not known(size >= max(pair) + step) for size, pair, step in axes):
        x, margins = framed(x, margins), NO_MARGINS  # a tile may miss the image
    terms = [
        _part(node, x, margins, *tile, bias=no_bias(node) if i else node.bias, activation="NONE")
        for i, tile in enumerate(tiles)
    ]
    return summed(terms, node.activation)


def _bands(count: int, most: int) -> list[range]:
    return [range(start, min(start + most, count)) for start in range(0, count, most)]


FORMS = [Form(functools.partial(skip_the_padding, axis=axis), (tfl.conv_2d,)) for axis in (1, 2)]
FORMS.append(Form(skip_the_padded_frames, (tfl.conv_2d,)))
