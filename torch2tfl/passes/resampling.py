"""Mixing channels where an image is small. Resizing and averaging treat every channel alike, so a 1x1 convolution can
stand on either side of them.
"""

import functools
import itertools
from collections.abc import Callable

import torch

from torch2tfl.ir import Constant, Node, Type, Value
from torch2tfl.ir.sizes import known, same, same_shape, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import activated, joined, part, reshaped, resized
from torch2tfl.passes.cost_model import Form
from torch2tfl.passes.taps import NO_MARGINS, along, convolved, framed, has_plain_weights, no_bias, summed, unpadded
from torch2tfl.transforms import RuleSet, plain

RESIZES = (tfl.resize_bilinear, tfl.resize_nearest_neighbor)
# These multiply by ones and zeros alone, or add up with weights whose sum is 1. So a bias passes through them too.
_RESAMPLINGS = (*RESIZES, tfl.average_pool_2d, tfl.broadcast_to)
LEAST_ENLARGEMENT = 4  # of the height, for which resizing in two steps beats transposing the large image

RULES = RuleSet()


def resamples(node: Node) -> bool:
    """Whether a form may have to do with it."""
    return (node.op in _RESAMPLINGS and node.x.ndim == 4) or bool(node.op is tfl.mean and node.x.made_by(tfl.conv_2d))


def _mixes_all_channels(layer: Node) -> bool:
    return has_plain_weights(layer) and same(layer.filter.shape[-1], layer.x.shape[-1])


def _pointwise(layer: Node) -> bool:
    return _mixes_all_channels(layer) and layer.filter.shape[1:3] == (1, 1) and layer.stride == [1, 1]


def _resampling(x: Value) -> Node | None:
    node = plain(x.made_by(*_RESAMPLINGS))
    return node if node and node.x.ndim == 4 and same(node.x.shape[3], x.shape[3]) else None


def _resampled(node: Node, x: Value) -> Value:
    return node.again(x, **({"shape": [*node.shape[:3], x.shape[3]]} if node.op is tfl.broadcast_to else {}))


def before_the_resampling(layer: Node) -> Value | None:
    if not _pointwise(layer) or not (node := _resampling(layer.x)):
        return None
    if node.op in (tfl.resize_nearest_neighbor, tfl.broadcast_to):  # which only copy
        return _resampled(node, layer.again(x=node.x))
    if node.op is tfl.average_pool_2d and (pad := node.x.made_by(tfl.pad)) and not any(pad.before[3:] + pad.after[3:]):
        mixed = layer.again(x=pad.x, bias=no_bias(layer), activation="NONE")
        return tfl.add(node.again(pad.again(mixed)), layer.bias, activation=layer.activation)
    return activated(node.again(layer.again(x=node.x, activation="NONE")), layer.activation)


def after_the_resampling(node: Node) -> Value | None:
    layer = plain(node.x.made_only_for_this_by(tfl.conv_2d))
    if not layer or not _pointwise(layer) or (node.op is tfl.mean and not (node.keep_dims and 3 not in node.axes)):
        return None
    if node.op is tfl.average_pool_2d:
        return layer.again(x=node.again(layer.x, activation="NONE"), activation=node.activation)
    return layer.again(x=node.again(layer.x))


def tap_by_tap(layer: Node, axis: int) -> Value | None:
    """Each row or column of a larger filter goes before the resizing of that axis. Its result is then shifted."""
    found = unpadded(layer)
    resize = found and found[0].made_by(*RESIZES)
    if not found or not resize or not has_plain_weights(layer) or layer.stride != [1, 1]:
        return None
    count, gap, small = layer.filter.shape[axis], layer.dilation[axis - 1], resize.x
    if count == 1 or same(small.shape[axis], resize.out.shape[axis]):
        return None
    if not same_shape(sizes := along(axis, small.shape[axis], resize.size), small.shape[1:3]):
        small = resize.again(size=sizes)
    (before, after), across, terms = found[1][axis - 1], along(axis, (0, 0), found[1]), []
    # Zeros would stand in for the bias of a row that is shifted.
    if before % gap or after != (count - 1) * gap - before or not 0 <= before // gap < count:
        return None
    for tap in range(count):
        shift = tap * gap - before
        bias = no_bias(layer) if shift else layer.bias
        row = convolved(layer, small, across, part(layer.filter, axis, tap, 1), bias=bias, activation="NONE")
        large = resize.again(row, size=list(layer.out.shape[1:3]))
        terms.append(framed(large, along(axis, (-shift, shift), NO_MARGINS)))
    return summed(terms, layer.activation)


def part_by_part(layer: Node, goes_apart: Callable[[Value], object]) -> Value | None:
    """A convolution of joined channels is the sum of those of the parts.

    A part that is resampled can then be moved. And for a layer that narrows, adding takes less time than joining.
    """
    found = unpadded(layer)
    join = found and found[0].made_by(tfl.concatenation)
    if not found or not join or join.axis != 3 or not _mixes_all_channels(layer):
        return None
    if not any(map(goes_apart, join.parts)) or not static(*(x.shape[3] for x in join.parts)):
        return None
    starts = itertools.accumulate((x.shape[3] for x in join.parts), initial=0)
    pairs = [(x, part(layer.filter, 3, start, x.shape[3])) for x, start in zip(join.parts, starts, strict=False)]
    apart = [(x, filter) for x, filter in pairs if goes_apart(x)]
    if rest := [(x, filter) for x, filter in pairs if not goes_apart(x)]:
        apart.append((joined([x for x, _ in rest], 3), joined([filter for _, filter in rest], 3)))
    terms = [
        convolved(layer, x, found[1], filter, bias=no_bias(layer) if i else layer.bias, activation="NONE")
        for i, (x, filter) in enumerate(apart)
    ]
    return summed(terms, layer.activation)


def pooled_before_joining(pool: Node) -> Value | None:
    join = pool.x.made_only_for_this_by(tfl.concatenation)
    return join.again(*map(pool.again, join.parts)) if join and join.axis == 3 else None


def merged_with_the_layer_before(layer: Node) -> Value | None:
    """With nothing between them, a 1x1 convolution and the layer before it are one layer."""
    view = layer.x.made_only_for_this_by(tfl.reshape)
    inner = plain((view.x if view else layer.x).made_only_for_this_by(tfl.conv_2d, tfl.fully_connected))
    if not inner or not _pointwise(layer) or not _mixes_all_channels(inner):
        return None
    if not same(inner.out.shape[-1], layer.x.shape[3]):
        return None
    outer, first = layer.filter, inner.filter
    type = Type((outer.shape[0], *first.shape[1:]), torch.float32)
    filter = Constant.derived(
        type, lambda: torch.tensordot(outer.tensor()[:, 0, 0], first.tensor(), 1), [outer, first], "product"
    )
    shift = reshaped(inner.bias or no_bias(inner), (1, first.shape[0]))
    bias = reshaped(tfl.fully_connected(shift, reshaped(outer, outer.shape[::3]), layer.bias), outer.shape[:1])
    return reshaped(inner.again(filter=filter, bias=bias, activation=layer.activation), layer.out.shape)


@RULES.rule(tfl.transpose)
def transpose_while_small(node: Node) -> Value | None:
    """For an enlarged result with its channels first. Once they are, a whole row can stand for the channels."""
    resize = node.x.made_only_for_this_by(tfl.resize_bilinear)
    if not resize or node.perm != [0, 3, 1, 2] or not resize.is_static:
        return None
    (batch, height, _, channels), width = resize.x.shape, resize.size[1]
    if not known(resize.size[0] >= LEAST_ENLARGEMENT * height):
        return None
    rows = reshaped(node.again(resize.again(size=[height, width])), (batch * channels, height, 1, width))
    return reshaped(resize.again(rows, size=resized(resize.size, 1, 1)), node.out.shape)


# These leave every layer whole, and so cost no accuracy in integers.
MOVES = [
    Form(before_the_resampling, (tfl.conv_2d,)),
    Form(after_the_resampling, (*RESIZES, tfl.average_pool_2d, tfl.mean)),
]
REGROUPINGS = [
    Form(functools.partial(part_by_part, goes_apart=_resampling), (tfl.conv_2d,), look_ahead=True),
    *(Form(functools.partial(tap_by_tap, axis=axis), (tfl.conv_2d,)) for axis in (1, 2)),
]
FEWER_COPIES = [
    Form(merged_with_the_layer_before, (tfl.conv_2d,)),
    Form(functools.partial(part_by_part, goes_apart=bool), (tfl.conv_2d,)),
    Form(pooled_before_joining, (tfl.max_pool_2d, tfl.average_pool_2d)),
]
