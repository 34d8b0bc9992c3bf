"""Reading an image at positions that are themselves data."""

import functools
import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from torch2tfl.decomps.images import along, positions
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.resizing import cubic
from torch2tfl.ir.sizes import Size, greatest
from torch2tfl.ops import tfl

Taps = list[tuple[Tensor, Tensor]]  # along one axis: whole positions, as floats, and their weights
LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def linear_taps(at: Tensor) -> Taps:
    low = at.floor()
    return [(low, 1 - (at - low)), (low + 1, at - low)]


def zero_outside(taps: Taps, size: Size) -> Taps:
    return [(at, torch.where((at >= 0) & (at <= size - 1), weight, 0)) for at, weight in taps]


def sample(images: Tensor, which: Tensor, taps: Sequence[Taps]) -> Tensor:
    """The weighted sum of pixels of `images[which]`, with channels last. A position outside reads the border."""
    rows, sizes = images.flatten(0, -2), images.shape[1:-1]
    indexed = [[(at.int().clamp(0, n - 1), weight) for at, weight in axis] for axis, n in zip(taps, sizes, strict=True)]
    terms = []
    for corner in itertools.product(*indexed):
        row = which
        for (index, _), size in zip(corner, sizes, strict=True):
            row = row * size + index
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        terms.append(tfl.gather(rows, row, axis=0) * weight.unsqueeze(-1))
    return functools.reduce(operator.add, terms)


def _brought_inside(at: Tensor, size: Size, padding: int, align_corners: bool) -> Tensor:
    if padding == REFLECTION:
        edge, period = (0.0, 2 * greatest(size - 1, 1)) if align_corners else (-0.5, 2 * size)
        phase = (at - edge).abs() % period
        at = phase.minimum(period - phase) + edge
    return at if padding == ZEROS else at.clamp(0, size - 1)


def _grid_taps(coordinate: Tensor, size: Size, mode: int, padding: int, align_corners: bool) -> Taps:
    half = torch.scalar_tensor(size - 1 if align_corners else size) / 2
    at = (coordinate + 1) * half if align_corners else (coordinate + 1) * half - 0.5
    inside = functools.partial(_brought_inside, size=size, padding=padding, align_corners=align_corners)
    if mode == CUBIC:
        taps = [(inside(at.floor() + shift), cubic(at - at.floor() - shift)) for shift in range(-1, 3)]
    else:
        taps = [(inside(at).round(), torch.ones(()))] if mode == NEAREST else linear_taps(inside(at))
    return zero_outside(taps, size) if padding == ZEROS else taps


@register_decomp(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    pairs = zip(reversed(grid.unbind(-1)), x.shape[2:], strict=True)
    taps = [_grid_taps(coordinate, size, mode, padding, align_corners) for coordinate, size in pairs]
    return sample(x.movedim(1, -1), along(positions(x.shape[0]), 0, x.ndim - 1), taps).movedim(-1, 1)


@register_decomp(aten.affine_grid_generator)
def affine_grid(theta: Tensor, shape: Sequence[Size], align_corners: bool) -> Tensor:
    rank = len(shape) - 2
    *columns, grid = theta.view([theta.shape[0], *[1] * rank, rank, rank + 1]).unbind(-1)
    for axis, (size, column) in enumerate(zip(shape[2:], reversed(columns), strict=True), 1):
        steps = (2 * positions(size) + 1 - size) / (greatest(size - 1, 1) if align_corners else size)
        grid = grid + along(steps, axis, grid.ndim) * column
    return grid
