"""Taking a convolution apart along an axis: its margins, the taps of its filter, the phases of its result."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch2tfl.ir import Box, Constant, Node, SlabReader, Type, Value, constant
from torch2tfl.ir.sizes import Size, known, static
from torch2tfl.ops import tfl
from torch2tfl.ops.layers import same_padding, window_of
from torch2tfl.ops.quantized import PACKED
from torch2tfl.ops.shaping import joined, reshaped, resized

Margins = list[tuple[Size, Size]]  # zeros before and after the height, then the width. A negative one crops.
NO_MARGINS: Margins = [(0, 0), (0, 0)]


def has_plain_weights(layer: Node) -> bool:
    """Whether they are constants that the model has not rounded already."""
    constants = all(x is None or isinstance(x, Constant) for x in (layer.filter, layer.bias))
    return constants and layer.out.dtype == torch.float32 and not layer.filter.name.endswith(PACKED)


def no_bias(layer: Node) -> Constant:
    return constant([0.0] * layer.out.shape[-1], torch.float32)


def unpadded(layer: Node) -> tuple[Value, Margins] | None:
    """A convolution's image, and the zeros around it. None if their number depends on a dynamic size."""
    if layer.padding == "SAME":
        if any(not static(size) and step > 1 for size, step in zip(layer.x.shape[1:3], layer.stride, strict=True)):
            return None
        sizes = [size if static(size) else 1 for size in layer.x.shape[1:3]]
        return layer.x, list(map(same_padding, sizes, window_of(layer), layer.stride))
    pad = layer.x.made_by(tfl.pad)
    if pad and static(*pad.before, *pad.after) and not any(pad.before[::3] + pad.after[::3]):
        return pad.x, list(zip(pad.before[1:3], pad.after[1:3], strict=True))
    return layer.x, NO_MARGINS


def along(axis: int, own: Any, others: Sequence[Any]) -> list[Any]:
    """A pair for the height and width, with `own` at this axis of the image."""
    return resized(others, axis - 1, own)


def framed(x: Value, margins: Margins) -> Value:
    """The image with these margins. It is padded first where cropping might leave nothing, which XNNPACK fails on."""
    zeros = [tuple(0 if known(amount <= 0) else amount for amount in pair) for pair in margins]
    cuts = [(a - first, b - last) for (a, b), (first, last) in zip(zeros, margins, strict=True)]
    if all(known(size > sum(cut)) for size, cut in zip(x.shape[1:3], cuts, strict=True)):
        return _padded(_cropped(x, cuts), zeros)
    return _cropped(_padded(x, zeros), cuts)


def _padded(x: Value, zeros: Sequence[Sequence[Size]]) -> Value:
    before, after = ([0, *amounts, 0] for amounts in zip(*zeros, strict=True))
    return x if all(known(amount == 0) for amount in before + after) else tfl.pad(x, before=before, after=after)


def _cropped(x: Value, cuts: Sequence[Sequence[Size]]) -> Value:
    if all(known(sum(cut) == 0) for cut in cuts):
        return x
    sizes = [size - sum(cut) for size, cut in zip(x.shape[1:3], cuts, strict=True)]
    return tfl.slice(x, begin=[0, cuts[0][0], cuts[1][0], 0], size=[x.shape[0], *sizes, x.shape[3]])


def convolved(layer: Node, x: Value, margins: Margins, filter: Value, **changes: Any) -> Value:
    """A convolution like `layer`, of another image by another filter."""
    dilation = [gap if count > 1 else 1 for gap, count in zip(layer.dilation, filter.shape[1:3], strict=True)]
    return layer.again(x=framed(x, margins), filter=filter, dilation=dilation, padding="VALID", **changes)


def combined(filter: Constant, axis: int, matrix: Sequence[Sequence[float]]) -> Constant:
    """A filter with a tap for each row of the matrix, which weighs the taps that it has along this axis."""
    factors = torch.tensor(matrix, dtype=torch.float64)

    def part(box: Box, read: SlabReader) -> torch.Tensor:
        taps = read(filter, (*box[:axis], slice(0, filter.shape[axis]), *box[axis + 1 :]))
        return torch.tensordot(factors[box[axis]], taps.double(), ([1], [axis])).movedim(0, axis).float()

    type = Type(resized(filter.shape, axis, len(matrix)), filter.dtype)
    how = "taps", axis, tuple(map(tuple, matrix))
    return Constant.derived(type, None, [filter], how, part, filter.shape[axis])


def interleaved(phases: Sequence[Value], axis: int, shape: Sequence[Size]) -> Value:
    """An image of this shape whose rows, or columns, come from each phase in turn."""
    return reshaped(joined(phases, axis + 1), shape)


def summed(terms: Sequence[Value], activation: str = "NONE") -> Value:
    """Of two or more."""
    *first, last = terms
    return tfl.add(functools.reduce(tfl.add, first), last, activation=activation)
