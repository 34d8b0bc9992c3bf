"""Convolutions by phases. A phase is the outputs at one position modulo a factor, which all have the same taps.

A convolution that enlarges an image is a plain convolution of the small one for each phase.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch2tfl.ir import Node, Value
from torch2tfl.ir.sizes import ceil_div, same, static
from torch2tfl.ops import tfl
from torch2tfl.ops.layers import same_padding
from torch2tfl.ops.shaping import joined, part, reshaped, resized
from torch2tfl.passes.cost_model import LANES, Form
from torch2tfl.passes.taps import combined, convolved, framed, has_plain_weights, interleaved, no_bias, unpadded

LARGEST_FACTOR = 16
LONGEST_FILTER = 256  # along an axis. The matrices that regroup its taps grow with the square of that.


@dataclass(frozen=True)
class Phase:
    """Output q of it reads inputs from q + `start` on. `taps` has a row for each, with 1 for the taps that meet it."""

    start: int
    taps: list[list[float]]

    @property
    def window(self) -> range:
        return range(self.start, self.start + len(self.taps))


def _may_regroup(layer: Node) -> bool:
    return has_plain_weights(layer) and max(layer.filter.shape[1:3]) <= LONGEST_FILTER


def _phases(factor: int, count: int, source: Callable[[int, int], int | None]) -> list[Phase]:
    """`source` gives the input that an output reads through a tap, if any."""
    phases = []
    for output in range(factor):
        inputs = [source(output, tap) for tap in range(count)]
        read = [at for at in inputs if at is not None]
        phases.append(Phase(min(read), [[float(at == i) for at in inputs] for i in range(min(read), max(read) + 1)]))
    return phases


def transposed_convolution(layer: Node) -> Value | None:
    """XNNPACK's own kernel multiplies by the zeros between the inputs too."""
    counts = layer.filter.shape[1:3]
    if not _may_regroup(layer) or not static(*layer.size) or not 1 < max(layer.stride) <= LARGEST_FACTOR:
        return None
    if any(count < step for count, step in zip(counts, layer.stride, strict=True)):
        return None

    def phases(size: int, count: int, step: int) -> list[Phase]:
        cut = same_padding(size, count, step)[0] * (layer.padding == "SAME")
        return _phases(step, count, lambda at, tap: None if (at + cut - tap) % step else (at + cut - tap) // step)

    return _by_phases(layer, layer.x, *map(phases, layer.size, counts, layer.stride))


def sub_pixel_convolution(layer: Node) -> Value | None:
    """After nearest upsampling, neighbouring taps meet the same pixel, so their weights can be added beforehand."""
    found = unpadded(layer)
    resize = found and found[0].made_by(tfl.resize_nearest_neighbor)
    if not found or not resize or not _may_regroup(layer) or layer.stride != [1, 1]:
        return None
    factors = [
        next((factor for factor in range(1, LARGEST_FACTOR + 1) if same(new, factor * old)), 0)
        for old, new in zip(resize.x.shape[1:3], resize.size, strict=True)
    ]
    if not all(factors) or not same(layer.filter.shape[3], layer.x.shape[3]):
        return None

    def phases(factor: int, count: int, gap: int, margins: tuple[int, int]) -> list[Phase]:
        return _phases(factor, count, lambda at, tap: (at - margins[0] + tap * gap) // factor)

    return _by_phases(layer, resize.x, *map(phases, factors, layer.filter.shape[1:3], layer.dilation, found[1]))


def several_pixels_at_once(layer: Node) -> Value | None:
    """A layer with few channels leaves most lanes idle. Neighbouring pixels can fill them, as further channels."""
    if not _may_regroup(layer) or not static(*layer.x.shape[2:]) or not (found := unpadded(layer)):
        return None
    channels, _, count, depth = layer.filter.shape
    pixels, width, step = LANES // max(channels, 1), layer.out.shape[2], layer.stride[1]
    if pixels < 2 or count <= step or layer.dilation[1] > 1 or depth != layer.x.shape[3]:
        return None
    x, (rows, (before, after)) = found
    window = range((pixels - 1) * step + count)
    shifts = ([[float(at - pixel * step == tap) for tap in range(count)] for at in window] for pixel in range(pixels))
    filter, spare = joined([combined(layer.filter, 2, shift) for shift in shifts], 0), -width % pixels
    changes = {"bias": joined([layer.bias] * pixels, 0), "stride": [layer.stride[0], pixels * step]}
    y = convolved(layer, x, [rows, (before, after + spare * step)], filter, **changes)
    return part(reshaped(y, resized(layer.out.shape, 2, width + spare)), 2, 0, width)


def _by_phases(layer: Node, x: Value, rows: Sequence[Phase], columns: Sequence[Phase]) -> Value:
    """Neighbouring phases of the width that read the same inputs are one convolution, with their channels in a row."""
    batch, height, width, channels = layer.out.shape
    counts = ceil_div(height, len(rows)), ceil_div(width, len(columns))
    bias, lines = layer.bias or no_bias(layer), []
    for row in rows:
        pieces = []
        for window, run in itertools.groupby(columns, lambda phase: phase.window):
            filters = [combined(combined(layer.filter, 1, row.taps), 2, column.taps) for column in run]
            axes = zip((row.window, window), counts, x.shape[1:3], strict=True)
            image = framed(x, [(-taps.start, count + taps.stop - 1 - size) for taps, count, size in axes])
            weights = joined(filters, 0), joined([bias] * len(filters), 0)
            pieces.append(tfl.conv_2d(image, *weights, stride=[1, 1], dilation=[1, 1], activation=layer.activation))
        lines.append(joined(pieces, 3))
    shape = (batch, counts[0] * len(rows), counts[1] * len(columns), channels)
    whole = interleaved(lines, 1, shape)
    return part(part(whole, 1, 0, height), 2, 0, width)


TRANSPOSED = Form(transposed_convolution, (tfl.transpose_conv,))
NARROW = Form(several_pixels_at_once, (tfl.conv_2d,))
SUB_PIXEL = Form(sub_pixel_convolution, (tfl.conv_2d,))
