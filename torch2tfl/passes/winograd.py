"""Winograd's minimal filtering, along one axis at a time.

A tile of six inputs gives m outputs of a filter of r taps, where m + r = 7, from six products instead of m * r. So
F(4, 3) halves the work of a 3x3 convolution, and leaves six 1x3 convolutions that it can halve again:

    x -> six depthwise filters -> six smaller convolutions -> sums and differences, interleaved

Filter and tile are read as polynomials, and are multiplied at the points 0, 1, -1, 1/2, -1/2 and infinity.
"""

import functools
import math
from collections.abc import Sequence

import torch

from torch2tfl.ir import Constant, Node, Value, constant
from torch2tfl.ir.sizes import ceil_div, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import expanded, part, reshaped, resized
from torch2tfl.passes.cost_model import Form
from torch2tfl.passes.taps import (
    NO_MARGINS,
    Margins,
    along,
    combined,
    convolved,
    framed,
    has_plain_weights,
    interleaved,
    no_bias,
    summed,
    unpadded,
)

TILE = 6
POINTS = (0, 1, -1, 0.5, -0.5)
# For each point, the factors of a tile's inputs: where they start, how far apart they are, and their values. They are
# the columns of the inverse of the points' Vandermonde matrix, without the zeros: XNNPACK is fastest up to 4 taps.
INPUT_TRANSFORM = (
    (0, 2, (1, -5, 4)),
    (1, 1, (-1 / 6, -1 / 6, 2 / 3, 2 / 3)),
    (1, 1, (1 / 6, -1 / 6, -2 / 3, 2 / 3)),
    (1, 1, (4 / 3, 8 / 3, -4 / 3, -8 / 3)),
    (1, 1, (-4 / 3, 8 / 3, 4 / 3, -8 / 3)),
    (1, 2, (1 / 4, -5 / 4, 1)),
)
ONE = 1  # the point whose product counts once in every output, and so carries the bias


def winograd(layer: Node, axis: int) -> Value | None:
    taps, step, gap = layer.filter.shape[axis], layer.stride[axis - 1], layer.dilation[axis - 1]
    if not has_plain_weights(layer) or taps < 2 or not static(*layer.x.shape[1:]) or not (found := unpadded(layer)):
        return None
    if step == 2 and gap == 1 and 3 <= taps < 2 * TILE - 1:
        return _by_parity(layer, *found, axis)
    if taps >= TILE or step not in (1, gap) or (step < gap and found[1][axis - 1][0] % gap):
        return None
    return _tiled(layer, *found, axis, layer.filter, gap, layer.bias, layer.activation)


def _by_parity(layer: Node, x: Value, margins: Margins, axis: int) -> Value:
    """With a stride of 2, the even taps are a filter of stride 1 on every other input, and so are the odd ones."""
    (before, after), count = margins[axis - 1], layer.filter.shape[axis]
    terms = []
    for parity, bias in enumerate((layer.bias, no_bias(layer))):
        own = range(parity, count, 2)
        filter = combined(layer.filter, axis, [[float(tap == at) for tap in range(count)] for at in own])
        shifted = along(axis, (before - parity, after - (count - 1 - own[-1])), margins)
        if len(own) > 1:
            terms.append(_tiled(layer, x, shifted, axis, filter, 2, bias, "NONE"))
        else:
            terms.append(convolved(layer, x, shifted, filter, bias=bias, activation="NONE"))
    return summed(terms, layer.activation)


def _tiled(
    layer: Node, x: Value, margins: Margins, axis: int, filter: Constant, gap: int, bias: Value, activation: str
) -> Value:
    """The layer's stride along this axis is 1, or else the gap between taps."""
    taps, length, before = filter.shape[axis], layer.out.shape[axis], margins[axis - 1][0]
    outputs, beside = TILE + 1 - taps, gap // layer.stride[axis - 1]  # `beside` tiles are interlaced
    tiles = ceil_div(length, outputs * beside)
    rows, own = x, axis
    if beside > 1:
        rows = _folded(framed(x, along(axis, (0, -x.shape[axis] % gap), NO_MARGINS)), axis, gap)
        own, before, gap = 1, before // gap, 1
    products = []
    others = {"stride": along(axis, 1, layer.stride), "activation": "NONE"}
    at_points = [[point**tap for tap in range(taps)] for point in POINTS] + [[0] * (taps - 1) + [1]]
    for i, ((start, apart, factors), powers) in enumerate(zip(INPUT_TRANSFORM, at_points, strict=True)):
        image = _filtered(rows, own, factors, start * gap - before, apart * gap, outputs * gap, tiles)
        image = reshaped(image, resized(x.shape, axis, tiles * beside))
        weights, shift = combined(filter, axis, [powers]), bias if i == ONE else no_bias(layer)
        product = convolved(layer, image, along(axis, (0, 0), margins), weights, bias=shift, **others)
        products.append(_folded(product, axis, beside) if beside > 1 else product)
    shape = resized(layer.out.shape, axis, tiles * outputs * beside)
    return part(interleaved(_output_transform(products, outputs, activation), own, shape), axis, 0, length)


def _folded(x: Value, axis: int, gap: int) -> Value:
    """As an image in which the elements that were `gap` apart along the axis are neighbouring rows."""
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 : 3])
    return reshaped(x, (outer, x.shape[axis] // gap, gap * inner, x.shape[3]))


def _filtered(x: Value, axis: int, factors: Sequence[float], start: int, gap: int, step: int, count: int) -> Value:
    """`count` weighted sums along an axis, the first from `start`. Outside the image are zeros."""
    missing = start + (count - 1) * step + (len(factors) - 1) * gap + 1 - x.shape[axis]
    x = framed(x, along(axis, (-start, 0 if -step < missing < 0 else missing), NO_MARGINS))
    shape, channels = resized((1, 1, 1, 1), axis, len(factors)), x.shape[3]
    filter = expanded(reshaped(constant(factors, torch.float32), shape), [*shape[:3], channels])
    zeros = constant([0.0] * channels, torch.float32)
    return tfl.depthwise_conv_2d(x, filter, zeros, stride=along(axis, step, (1, 1)), dilation=along(axis, gap, (1, 1)))


def _output_transform(products: Sequence[Value], count: int, activation: str) -> list[Value]:
    """Output k is the sum of each product times its point to the power of k. Opposite points share their work."""
    at_zero, one, minus_one, half, minus_half, at_infinity = products
    outputs = []
    for k in range(count):
        pair = tfl.sub if k % 2 else tfl.add
        halves = tfl.mul(pair(half, minus_half), constant(0.5**k, torch.float32)) if k else pair(half, minus_half)
        ends = [at_zero] * (k == 0) + [at_infinity] * (k == count - 1)
        outputs.append(summed([pair(one, minus_one), halves, *ends], activation))
    return outputs


FORMS = [Form(functools.partial(winograd, axis=axis), (tfl.conv_2d,), local=True) for axis in (1, 2)]
