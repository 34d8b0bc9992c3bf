"""`interpolate`. Coordinates are worked out in float32 and in PyTorch's order of steps, so that they round alike."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch2tfl.decomps.images import by_planes, channels_first, channels_last, positions, weighted_sum
from torch2tfl.decomps.padding import replication_pad
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing.tensor import contents
from torch2tfl.errors import Unsupported
from torch2tfl.ir.sizes import Size, ceil_div, greatest, known, same, same_shape, static
from torch2tfl.ops import tfl

Scale = float | None  # the `scale_factor` of an axis, which then decides the coordinates in place of the sizes
SMALL_IMAGE = 128  # up to this height plus width, PyTorch has another nearest kernel, with rounding of its own


def cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    d = distance.abs()
    return torch.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a * (d < 2))


# For each antialiasing filter: how far it reaches, and its weight by distance.
_FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "linear_aa": (1, lambda distance: (1 - distance.abs()).clamp(min=0)),
    "cubic_aa": (2, lambda distance: cubic(distance, -0.5)),
    "lanczos_aa": (3, lambda distance: distance.sinc() * (distance / 3).sinc() * (distance.abs() < 3)),
}


def _step(size: Size, count: Size, scale: Scale, align_corners: bool = False) -> Tensor:
    """The distance in the input from one element of the result to the next."""
    if align_corners:
        return torch.scalar_tensor(size - 1) / torch.scalar_tensor(greatest(count - 1, 1)) * _holds(count > 1)
    return torch.scalar_tensor(1 / scale) if scale else torch.scalar_tensor(size) / torch.scalar_tensor(count)


def _holds(condition: Any) -> Tensor:
    return torch.scalar_tensor(condition, dtype=torch.bool)


def _unless(condition: Any, special: Any, usual: Tensor) -> Tensor:
    return usual if known(torch.sym_not(condition)) else torch.where(_holds(condition), special, usual)


def _nearest(x: Tensor, axis: int, count: Size, scale: Scale, exact: bool, small: Any) -> Tensor:
    size = x.shape[axis]
    step = _step(size, count, scale)
    if scale and not exact:
        step = _unless(small & (count == size), 1.0, _unless(small & (count == 2 * size), 0.5, step))
    index = ((positions(count) + 0.5 * exact) * step).int()
    if exact:  # on all but small images PyTorch fuses a multiplication and an addition, and so gets to 1 a hair sooner
        product = (step.clamp(max=2) * 2.0**40).long() * (2 * torch.arange(count) + 1)
        index = _unless(small, index, index.maximum((product >= 2**41 - 3 * 2**15).int()))
    return tfl.gather(x, index.clamp(max=size - 1), axis=axis)


def _interpolated(x: Tensor, axis: int, count: Size, scale: Scale, mode: str, align_corners: bool) -> Tensor:
    size, at = x.shape[axis], positions(count)
    step = _step(size, count, scale, align_corners)
    source = at * step if align_corners else (at + 0.5) * step - 0.5
    if mode == "linear":
        source = _unless(count == size, at, source.clamp(min=0))
    taps = source.floor() + (torch.arange(2) if mode == "linear" else torch.arange(-1, 3))[:, None]
    weights = 1 - (taps - source).abs() if mode == "linear" else cubic(taps - source)
    return weighted_sum(x, axis, taps.int().clamp(0, size - 1), weights)


def _antialiased(x: Tensor, axis: int, count: Size, scale: Scale, mode: str, align_corners: bool) -> Tensor:
    size, (reach, weigh) = x.shape[axis], _FILTERS[mode]
    step = _unless(count == size, 1.0, _step(size, count, scale, align_corners))
    width, centre = step.clamp(min=1), (positions(count) + 0.5) * step
    if (known_width := contents(width)) is not None:
        length = math.ceil(2 * reach * known_width.item()) + 1
    else:
        length = 2 * reach * (math.ceil(1 / scale) if scale else ceil_div(size, greatest(count - 1, 1))) + 1
    taps = (centre - reach * width + 0.5).clamp(min=0).int() + positions(length)[:, None]
    weights = weigh((taps - centre + 0.5) / width) * (taps < size)
    return weighted_sum(x, axis, taps.clamp(max=size - 1), weights / weights.sum(0))


def _scaled_size(size: Size, scale: float) -> Size:
    ratio = Fraction(scale)
    return size * ratio.numerator // ratio.denominator if ratio.denominator <= 64 else math.floor(size * scale)


def _native_sizes(size: Size, count: Size, scale: Scale) -> tuple[Size, Size] | None:
    """Sizes before and after whose ratio is the scale, as the runtime's kernels know no other. They may be larger."""
    if not scale or (static(size, count) and np.float32(1 / scale) == np.float32(size) / np.float32(count)):
        return size, count
    top, bottom = Fraction(scale).limit_denominator(16).as_integer_ratio()
    if top / bottom != scale or (scale > 1 and bottom > 2) or not same(count, _scaled_size(size, scale)):
        return None  # those between can give a small image 1 or 2 times its size, which PyTorch treats apart
    blocks = count if top == 1 else ceil_div(size, bottom)
    return blocks * bottom, blocks * top


def _on_native_kernel(x: Tensor, counts: Sequence[Size], plan: Sequence[tuple[Size, Size]], kernel: Any) -> Tensor:
    """`x` has its channels last."""
    extra = [before - size for (before, _), size in zip(plan, x.shape[1:-1], strict=True)]
    x = replication_pad(x, [0, 0, *(amount for n in reversed(extra) for amount in (0, n))])
    after = [size for _, size in plan]
    y = by_planes(x, after, 1, lambda x, size: x if same_shape(x.shape[1:3], size) else kernel(x, size=size))
    shape = [y.shape[0], *counts, y.shape[-1]]
    return y if same_shape(shape, y.shape) else tfl.slice(y, begin=[0] * y.ndim, size=shape)


def resize(mode: str, x: Tensor, counts: Sequence[Size], scales: Sequence[Scale], align_corners: bool) -> Tensor:
    nearest, y = mode.startswith("nearest"), channels_last(x, len(counts))
    if not (nearest or x.is_floating_point()):
        raise Unsupported("PyTorch interpolates integers in fixed point, and TFLite does not. Call .float() first.")
    scales = [None if align_corners else scale for scale in scales]
    plan = list(filter(None, map(_native_sizes, x.shape[2:], counts, scales)))
    plan = [(old, new) for old, new in plan if mode != "nearest-exact" or known(new % old == 0) or known(new <= old)]
    if (nearest or mode == "linear") and x.is_floating_point() and len(plan) == len(counts):
        kernel = functools.partial(tfl.resize_bilinear, align_corners=align_corners)
        if nearest:
            kernel = functools.partial(tfl.resize_nearest_neighbor, half_pixel_centers=mode != "nearest")
        return channels_first(_on_native_kernel(y, counts, plan, kernel), x)
    for axis, (count, scale) in enumerate(zip(counts, scales, strict=True), 1):
        if same(count, y.shape[axis]) and scale in (None, 1):
            continue
        if nearest:
            y = _nearest(y, axis, count, scale, mode != "nearest", len(counts) == 2 and sum(counts) <= SMALL_IMAGE)
        else:
            y = (_antialiased if mode in _FILTERS else _interpolated)(y, axis, count, scale, mode, align_corners)
    return channels_first(y, x)


def _rule(mode: str) -> Callable[..., Tensor]:
    """For both overloads: `vec` has sizes or a list of scales, the other sizes and perhaps a scale for each axis."""

    def rule(x: Tensor, counts: Sequence[Size] | None, *rest: Any) -> Tensor:
        align_corners, *scales = (False, *rest) if mode.startswith("nearest") else rest
        scales = scales[0] if scales and isinstance(scales[0], list) else scales
        scales = [*scales, *[None] * (x.ndim - 2 - len(scales))]
        return resize(mode, x, counts or list(map(_scaled_size, x.shape[2:], scales)), scales, align_corners)

    return rule


for _mode, _names in {
    "nearest": ("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    "nearest-exact": ("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    "linear": ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
    "cubic": ("upsample_bicubic2d",),
    "linear_aa": ("_upsample_bilinear2d_aa",),
    "cubic_aa": ("_upsample_bicubic2d_aa",),
    "lanczos_aa": ("_upsample_lanczos2d_aa",),
}.items():
    if _operators := [getattr(aten, name) for name in _names if hasattr(aten, name)]:
        register_decomp(_operators)(_rule(_mode))
