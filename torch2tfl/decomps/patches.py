"""Moving the pixels of patches into channels, and back."""

from collections.abc import Sequence

from torch import Tensor

from torch2tfl.decomps.images import channels_last
from torch2tfl.decomps.pooling import Ints, Window, padded, windows_of
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.ir.sizes import Size, is_one, numel, same
from torch2tfl.ops import tfl


def _tiles(window: Window, size: Size) -> bool:
    """Whether the windows cover a padded axis exactly once."""
    covered = window.count(size) * window.length
    return window.stride == window.length == window.reach and same(covered, size + 2 * window.padding)


@register_decomp(aten.im2col)
def unfold(x: Tensor, length: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    windows = windows_of(2, length, stride, padding, dilation)
    y = padded(channels_last(x, 2), windows)
    for axis, window, size in zip((1, 3), windows, x.shape[-2:], strict=True):
        if _tiles(window, size):
            y = y.unflatten(axis, (window.count(size), window.length))
        else:
            y = tfl.gather(y, window.taps(size).t(), axis=axis)
    y = y.permute(0, 5, 2, 4, 1, 3)
    return y.view([*x.shape[:-3], numel(y.shape[1:4]), numel(y.shape[4:])])


@register_decomp(aten.col2im)
def fold(x: Tensor, sizes: Sequence[Size], length: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    windows = windows_of(2, length, stride, padding, dilation)
    lengths, counts = [w.length for w in windows], [w.count(size) for w, size in zip(windows, sizes, strict=True)]
    lead = [*x.shape[:-2], x.shape[-2] // numel(lengths)]
    y = x.view([numel(lead), *lengths, *counts]).permute(3, 1, 4, 2, 0)
    for window, size in zip(windows, sizes, strict=True):  # each merges the first two axes, and sends them to the end
        if _tiles(window, size):
            y = y.flatten(0, 1)
        else:
            y = tfl.scatter_nd(window.taps(size).t()[..., None], y, shape=[size + 2 * window.padding, *y.shape[2:]])
        y = y.narrow(0, window.padding, size).movedim(0, -1)
    return y.view([*lead, *sizes])


@register_decomp(aten.pixel_shuffle)
def pixel_shuffle(x: Tensor, block: int) -> Tensor:
    """DEPTH_TO_SPACE orders the channels differently, so it saves a step only where one comes out."""
    y = channels_last(x.view([numel(x.shape[:-3]), *x.shape[-3:]]), 2)
    batch, height, width, channels = *y.shape[:3], y.shape[3] // block**2
    if is_one(channels) and block > 1:
        y = tfl.depth_to_space(y, block=block)
    else:
        y = y.view([batch * height, width, channels, block, block]).permute(0, 3, 1, 4, 2)
    y = y.view([batch, height * block, width * block, channels]).movedim(-1, 1)
    return y.view([*x.shape[:-3], *y.shape[1:]])


@register_decomp(aten.pixel_unshuffle)
def pixel_unshuffle(x: Tensor, block: int) -> Tensor:
    y = channels_last(x.view([numel(x.shape[:-3]), *x.shape[-3:]]), 2)
    batch, height, width, channels = y.shape[0], y.shape[1] // block, y.shape[2] // block, y.shape[3]
    y = y.view([batch * height, block, width, block, channels]).permute(0, 2, 4, 1, 3)
    y = y.view([batch, height, width, channels * block**2]).movedim(-1, 1)
    return y.view([*x.shape[:-3], *y.shape[1:]])


@register_decomp(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
