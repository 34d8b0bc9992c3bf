"""Pooling over 1 to 3 axes. The runtime's pools are 2-D, for floats, and know neither dilation nor indices."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.images import along, by_planes, channels_first, channels_last, multiply, positions, weighted_sum
from torch2tfl.decomps.operands import per_axis, replaced
from torch2tfl.decomps.padding import constant_pad
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.ir.sizes import Size, ceil_div, is_one, known, numel, same, static
from torch2tfl.ops import tfl
from torch2tfl.ops.layers import same_padding

Ints = int | Sequence[int]
NOWHERE = 2**31 - 1  # the index of padding, which loses every tie
FEW_BINS = 64  # up to here, adaptive pooling is a matrix product whatever the size of the input


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    length: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def reach(self) -> int:
        return (self.length - 1) * self.dilation + 1

    def count(self, size: Size) -> Size:
        return (size + self.padding + self._slack - self.reach) // self.stride + 1

    def after(self, size: Size) -> int:
        """Padding at the end with which exactly `count` windows fit. It is a constant even if the size is not."""
        if not static(size):
            return self._slack
        return max((self.count(size) - 1) * self.stride + self.reach - size - self.padding, 0)

    def taps(self, size: Size) -> Tensor:
        """[length, count]: the positions that each window reads on the padded axis."""
        return positions(self.length)[:, None] * self.dilation + positions(self.count(size)) * self.stride

    def is_same(self, size: Size) -> bool:
        """Whether the runtime's "SAME" padding gives these windows. That depends on the size modulo the stride."""
        return all(
            self.count(n) == ceil_div(n, self.stride) and same_padding(n, self.reach, self.stride)[0] == self.padding
            for n in ([size] if static(size) else range(self.reach, self.reach + self.stride))
        )

    @property
    def _slack(self) -> int:
        """In ceil mode a window may run over the end, but not start after it."""
        return min(self.padding + self.stride - 1, self.reach - 1) if self.ceil_mode else self.padding


def windows_of(
    rank: int, length: Ints, stride: Ints = (), padding: Ints = 0, dilation: Ints = 1, ceil_mode: bool = False
) -> list[Window]:
    lists = [per_axis(numbers, rank) for numbers in (length, stride or length, padding, dilation)]
    return [Window(*numbers, ceil_mode=ceil_mode) for numbers in zip(*lists, strict=True)]  # type: ignore[misc]


def padded(x: Tensor, windows: Sequence[Window], value: Any = 0) -> Tensor:
    """`x` has its channels last."""
    pairs = [(window.padding, window.after(size)) for window, size in zip(windows, x.shape[1:-1], strict=True)]
    return constant_pad(x, [0, 0, *(amount for pair in reversed(pairs) for amount in pair)], value)


def _slide(op: Any, x: Tensor, windows: list[Window], padding: str = "VALID") -> Tensor:
    if all(window.length == 1 for window in windows):
        return x[:, :: windows[0].stride, :: windows[1].stride]
    return op(x, window=[w.length for w in windows], stride=[w.stride for w in windows], padding=padding)


def _lowest(x: Tensor) -> Any:
    return -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min


def _flat_positions(x: Tensor) -> Tensor:
    return positions(numel(x.shape[1:-1])).view([1, *x.shape[1:-1], 1])


def _largest(x: Tensor, index: Tensor, taps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The maximum over the taps of each spatial axis, and the least `index` at which it stands."""
    for axis, table in enumerate(taps, 1):
        values, places = tfl.gather(x, table, axis=axis), tfl.gather(index, table, axis=axis)
        x = values.amax(axis)
        index = places.masked_fill(values < x.unsqueeze(axis), NOWHERE).amin(axis)
    return x, index.long()


def max_pool(rank: int, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    windows, image = windows_of(rank, *args, **kwargs), channels_last(x, rank)
    taps = [window.taps(size) for window, size in zip(windows, x.shape[-rank:], strict=True)]
    y, index = _largest(padded(image, windows, _lowest(x)), padded(_flat_positions(image), windows, NOWHERE), taps)
    if x.is_floating_point() and all(window.reach == window.length for window in windows):
        y = by_planes(image, windows, Window(), lambda x, two: _slide(tfl.max_pool_2d, padded(x, two, -math.inf), two))
    return channels_first(y, x), channels_first(index, x)


def _divisors(window: Window, size: Size, count_include_pad: bool) -> Tensor | None:
    """How many elements of each window count, or None if all do."""
    margin = window.padding * count_include_pad
    if max(window.padding, window.after(size)) <= margin:
        return None
    start = positions(window.count(size)) * window.stride - window.padding
    return (start + window.length).clamp(max=size + margin) - start.clamp(min=-margin)


def _average(x: Tensor, windows: list[Window], count_include_pad: bool = True) -> Tensor:
    """Over the height and width of an NHWC image."""
    pairs = list(zip(windows, x.shape[1:3], strict=True))
    divisors = [_divisors(window, size, count_include_pad) for window, size in pairs]
    same_will_do = all(window.is_same(size) and not (count_include_pad and window.padding) for window, size in pairs)
    if same_will_do and any(divisor is not None for divisor in divisors):
        return _slide(tfl.average_pool_2d, x, windows, "SAME")
    y = _slide(tfl.average_pool_2d, padded(x, windows), windows)
    factors = [along(windows[i].length / n, i + 1, 4) for i, n in enumerate(divisors) if n is not None]
    return y * functools.reduce(torch.mul, factors) if factors else y


def avg_pool(
    rank: int,
    x: Tensor,
    length: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    windows, y = windows_of(rank, length, stride, padding, 1, ceil_mode), channels_last(x, rank)
    if not x.is_floating_point():
        y, divisor = padded(y, windows), torch.ones((), dtype=torch.int64)
        for axis, (window, size) in enumerate(zip(windows, x.shape[-rank:], strict=True), 1):
            y = tfl.gather(y, window.taps(size), axis=axis).sum(axis)
            counts = _divisors(window, size, count_include_pad)
            divisor = divisor * (window.length if counts is None else along(counts, axis, y.ndim).long())
        y = y.div(divisor_override or divisor, rounding_mode="trunc")
    elif divisor_override:
        y = by_planes(padded(y, windows), [Window(w.length, w.stride) for w in windows], Window(), _average)
        y = y * (math.prod(window.length for window in windows) / divisor_override)
    else:
        y = by_planes(y, windows, Window(), functools.partial(_average, count_include_pad=count_include_pad))
    return channels_first(y, x)


def _bins(size: Size, count: Size) -> tuple[Tensor, Tensor]:
    """Where each bin of adaptive pooling starts and ends."""
    edges = torch.arange(count, dtype=torch.int32 if known(size * count < 2**30) else torch.int64) * size
    return (edges // count).int(), ((edges + size + count - 1) // count).int()


def _longest_bin(size: Size, count: Size) -> Size:
    return ceil_div(size + count - (math.gcd(size, count) if static(size, count) else 1), count)


def _even_bins(size: Size, count: Size) -> Window | None:
    """The window that the bins amount to, if they are of one length and evenly spaced."""
    if same(size, count):
        return Window()
    if not static(size, count) or not count:
        return None
    stride, length = size // count, size - (count - 1) * (size // count)
    bins = ((i * size // count, ceil_div((i + 1) * size, count)) for i in range(count))
    even = stride and all(bounds == (i * stride, i * stride + length) for i, bounds in enumerate(bins))
    return Window(length, stride) if even else None


def adaptive_avg_pool(rank: int, x: Tensor, counts: Sequence[Size]) -> Tensor:
    counts = per_axis(counts, rank)
    if whole := [axis for axis, count in enumerate(counts, -rank) if is_one(count)]:
        x = x.mean(whole, keepdim=True)
    windows = list(map(_even_bins, x.shape[-rank:], counts))
    if all(window == Window() for window in windows):
        return x
    y = by_planes(channels_last(x, rank), [window or Window() for window in windows], Window(), _average)
    for axis, (window, count) in enumerate(zip(windows, counts, strict=True), 1):
        if window is None:
            size = y.shape[axis]
            start, end = _bins(size, count)
            if static(count) and count <= FEW_BINS:
                inside = (positions(size) >= start[:, None]) & (positions(size) < end[:, None])
                y = multiply(y, axis, inside / (end - start)[:, None])
            else:
                index = positions(_longest_bin(size, count))[:, None] + start
                y = weighted_sum(y, axis, index.minimum(end - 1), (index < end) / (end - start))
    return channels_first(y, x)


def adaptive_max_pool(rank: int, x: Tensor, counts: Sequence[Size]) -> tuple[Tensor, Tensor]:
    counts, image, taps = per_axis(counts, rank), channels_last(x, rank), []
    for size, count in zip(x.shape[-rank:], counts, strict=True):
        start, end = _bins(size, count)
        taps.append((positions(_longest_bin(size, count))[:, None] + start).minimum(end - 1))
    y, index = (channels_first(result, x) for result in _largest(image, _flat_positions(image), taps))
    windows = list(filter(None, map(_even_bins, x.shape[-rank:], counts)))
    if all(map(is_one, counts)):
        y = x.amax(list(range(-rank, 0)), keepdim=True)
    elif len(windows) == rank:
        y = max_pool(rank, x, [window.length for window in windows], [window.stride for window in windows])[0]
    return y, index


@register_decomp(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def fractional_max_pool(x: Tensor, lengths: Ints, counts: Sequence[int], draws: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel has its own windows. In 2-D, and only there, the draw for the width comes first."""
    rank = draws.shape[-1]
    draws = (draws.flip(-1) if rank == 2 else draws).view([*x.shape[:-rank], 1, rank])
    index = torch.zeros((), dtype=torch.int32)  # grows to [..., *counts, *lengths]
    for axis, (size, length, count) in enumerate(zip(x.shape[-rank:], per_axis(lengths, rank), counts, strict=True)):
        draw, at, step = draws[..., axis], positions(count), torch.scalar_tensor(size - length) / max(count - 1, 1)
        start = (((at + draw) * step).int() - (draw * step).int()).masked_fill(at == count - 1, size - length)
        start = start.view([*x.shape[:-rank], *replaced([1] * 2 * rank, axis, count)])
        index = index * size + start + along(positions(length), x.ndim + axis, x.ndim + rank)
    index = index.flatten(-rank).long()
    y, best = x.flatten(-rank).gather(-1, index.flatten(x.ndim - rank)).view(index.shape).max(-1, keepdim=True)
    return y.squeeze(-1), index.gather(-1, best).squeeze(-1)


@register_decomp(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(x: Tensor, index: Tensor, sizes: Sequence[Size], *_: Any) -> Tensor:
    rank = len(sizes)
    empty = x.new_zeros([*x.shape[:-rank], numel(sizes)])
    return empty.scatter(-1, index.flatten(-rank), x.flatten(-rank)).unflatten(-1, sizes)


def _register(rank: int) -> None:
    def operator(name: str) -> Any:
        return getattr(aten, name.format(f"{rank}d"))

    # Where the indices go unused, so do the nodes that find them.
    register_decomp(operator("max_pool{}"))(lambda *args, **kwargs: max_pool(rank, *args, **kwargs)[0])
    register_decomp(operator("max_pool{}_with_indices"))(lambda *args, **kwargs: max_pool(rank, *args, **kwargs))
    register_decomp(operator("avg_pool{}"))(lambda *args, **kwargs: avg_pool(rank, *args, **kwargs))
    register_decomp(operator("adaptive_max_pool{}"))(lambda *args: adaptive_max_pool(rank, *args))
    inner = [operator("_adaptive_avg_pool{}")] if rank > 1 else []
    register_decomp(operator("adaptive_avg_pool{}"), inner)(lambda *args: adaptive_avg_pool(rank, *args))


for _rank in (1, 2, 3):
    _register(_rank)
