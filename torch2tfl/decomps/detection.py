"""torchvision's operators. The rules go by name, so that torchvision may be imported later, or never."""

import functools
import operator
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torch2tfl.decomps.images import along, positions
from torch2tfl.decomps.pooling import Window
from torch2tfl.decomps.registry import register_by_name
from torch2tfl.decomps.tracing import regions
from torch2tfl.decomps.warping import Taps, linear_taps, sample, zero_outside
from torch2tfl.errors import Unsupported
from torch2tfl.ir.sizes import Size, known, same
from torch2tfl.ops import tfl

FLOAT32 = np.finfo(np.float32)
FEW_BOXES = 1000
FEW_SAMPLES = 2  # up to this sampling ratio, roi_align needs no loop


def _marks(boxes: Tensor, priority: Tensor, threshold: float, most: int = 0) -> Tensor:
    """1 for each box that has a positive priority and survives, or for the first `most` of them."""
    above, size = np.float32(threshold), boxes.shape[0]
    if float(above) <= threshold:  # PyTorch drops a box above the threshold, and the kernel at it
        above = np.nextafter(above, FLOAT32.max) if above else FLOAT32.tiny
    kept, count = tfl.non_max_suppression(boxes, priority, float(above), 0.0, most=most)
    return tfl.scatter_nd(kept[:, None], (positions(kept.shape[0]) < count).int(), shape=[size])


@register_by_name("torch2tfl_capture::nms_survivors")
def nms_survivors(boxes: Tensor, eligible: Tensor, overlap: float, most: int) -> Tensor:
    size = boxes.shape[0]
    return _marks(boxes, ((size - positions(size)) * eligible).float(), overlap, most).float()


@register_by_name("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor | None = None) -> Tensor:
    """With `classes`, the kernel runs once for each that occurs."""
    if threshold < 0:
        raise Unsupported("An IoU is never negative. Give nms a threshold from 0 to 1.")
    size, order = scores.shape[0], scores.sort(descending=True, stable=True)[1]
    if threshold >= 1 or same(size, 0):
        return order
    # The kernel gets ranks for scores, as it breaks ties anyhow. Boxes without an area overlap nothing, and skip it.
    boxes = tfl.gather(boxes, order, axis=0)
    width, height = (boxes[:, 2:] - boxes[:, :2]).unbind(1)
    proper = (width > 0) & (width * height > 0) & (width * height < float(FLOAT32.max) / 2)
    priority = ((size - positions(size)) * proper).float()
    if classes is None:
        return order[_marks(boxes, priority, threshold) + ~proper > 0]
    ranked = tfl.gather(classes, order, axis=0)

    def next_class(waiting: Tensor, marks: Tensor) -> list[Tensor]:
        members = ranked == torch.where(waiting > 0, ranked, ranked.min()).max()
        return [waiting * ~members, marks + _marks(boxes, waiting * members, threshold)]

    _, marks = regions.loop(lambda waiting, _: (waiting > 0).any(), next_class, [priority, (~proper).int()])
    return order[marks > 0]


@register_by_name("torch2tfl_capture::batched_nms")
def batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """As in torchvision, a few boxes are moved apart by class, and many are taken class by class."""
    is_few = scores.shape[0] <= FEW_BOXES
    few = torch.scalar_tensor(is_few, dtype=torch.bool)
    spacing = torch.cat([boxes.flatten(), torch.full([1], float(FLOAT32.min))]).max() + 1
    boxes = boxes + (classes * torch.where(few, spacing, 0))[:, None]
    return nms(boxes, scores, threshold, None if known(is_few) else classes.long() * ~few)


def _over_grid(rows: Tensor, columns: Tensor, step: Callable[..., Tensor], start: Tensor) -> Tensor:
    """`start = step(row, column, start)` over a grid with the most `rows` and `columns` that any box has."""
    height, width = (torch.cat([counts.flatten().int(), torch.ones(1).int()]).max() for counts in (rows, columns))
    return regions.loop(
        lambda at, _: at < height * width,
        lambda at, state: [at + 1, step((at // width).float(), (at % width).float(), state)],
        [torch.zeros((), dtype=torch.int32), start],
    )[1]


def _columns(rois: Tensor) -> tuple[Tensor, ...]:
    """Image, left, top, right and bottom, each shaped [boxes, 1, 1]."""
    return rois[:, None, None].unbind(-1)


@register_by_name("torchvision::roi_align")
def roi_align(x: Tensor, rois: Tensor, scale: float, height: Size, width: Size, ratio: int, aligned: bool) -> Tensor:
    """Adds up one sample of every bin at a time, so that memory stays in proportion to the result."""
    which, *corners = _columns(rois)
    left, top, right, bottom = (corner * scale - 0.5 * aligned for corner in corners)

    def sampler(axis: int, start: Tensor, end: Tensor, bins: Size) -> tuple[Tensor, Callable[[Tensor | int], Taps]]:
        size, step = x.shape[axis + 1], (end - start if aligned else (end - start).clamp(min=1)) / bins
        count = torch.scalar_tensor(ratio) if ratio > 0 else step.ceil()
        edges, divisor = start + along(positions(bins), axis, 3) * step, count.clamp(min=1)

        def taps(number: Tensor | int) -> Taps:
            at = edges + (number + 0.5) * step / divisor
            share = ((at >= -1) & (at <= size) & (count > number)) / divisor
            return [(tap, weight * share) for tap, weight in linear_taps(at.clamp(0, size - 1))]

        return count, taps

    (rows, row_taps), (columns, column_taps) = sampler(1, top, bottom, height), sampler(2, left, right, width)
    images, which = x.movedim(1, -1), which.int()

    def term(row: Tensor | int, column: Tensor | int) -> Tensor:
        return sample(images, which, [row_taps(row), column_taps(column)])

    if 0 < ratio <= FEW_SAMPLES:
        total = functools.reduce(operator.add, (term(i, j) for i in range(ratio) for j in range(ratio)))
    else:
        zeros = torch.zeros(rois.shape[0], height, width, x.shape[1])
        total = _over_grid(rows, columns, lambda i, j, total: total + term(i, j), zeros)
    return total.movedim(-1, 1)


@register_by_name("torchvision::roi_pool")
def roi_pool(x: Tensor, rois: Tensor, scale: float, height: Size, width: Size) -> tuple[Tensor, Tensor]:
    which, *corners = _columns(rois)
    left, top, right, bottom = (((corner * scale).abs() + 0.5).floor() * corner.sign() for corner in corners)

    def bounds(axis: int, start: Tensor, end: Tensor, bins: Size) -> list[Tensor]:
        at, step = along(positions(bins), axis, 3), (end - start + 1).clamp(min=1) / bins
        return [(edge + start).clamp(0, x.shape[axis + 1]) for edge in ((at * step).floor(), ((at + 1) * step).ceil())]

    (top, bottom), (left, right) = bounds(1, top, bottom, height), bounds(2, left, right, width)
    pixels, area = x.movedim(1, -1).flatten(0, 2), x.shape[2] * x.shape[3]

    def read(row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        """A bin that is smaller than others repeats its last row and column."""
        spans = (top, bottom, row), (left, right, column)
        i, j = ((start + n).minimum(end - 1).clamp(min=0).int() for start, end, n in spans)
        return tfl.gather(pixels, which.int() * area + i * x.shape[3] + j, axis=0), (i * x.shape[3] + j)[..., None]

    def first_largest(row: Tensor, column: Tensor, found: Tensor) -> Tensor:
        values, index = read(row, column)
        return torch.where(values == y, found.minimum(index), found)

    sweep = functools.partial(_over_grid, bottom - top, right - left)
    first, _ = read(torch.zeros(()), torch.zeros(()))
    y = sweep(lambda row, column, best: best.maximum(read(row, column)[0]), first)
    index = sweep(first_largest, torch.full_like(y, area, dtype=torch.int32))  # goes if nothing reads it
    empty = ((bottom <= top) | (right <= left))[..., None]
    return y.masked_fill(empty, 0).movedim(-1, 1), index.masked_fill(empty, -1).movedim(-1, 1)


@register_by_name("torchvision::deform_conv2d")
def deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *numbers: int) -> Tensor:
    stride, padding, dilation, (groups, parts, use_mask) = numbers[:2], numbers[2:4], numbers[4:6], numbers[6:]
    kernel = weight.shape[2:]
    # Samples are [batch, height, width, kernel row, kernel column, part]. Each part of the channels has its offsets.
    shifts = offset.unflatten(1, (parts, *kernel, 2)).movedim((1, 2, 3, 4), (6, 4, 5, 3)).unbind(3)
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        window = Window(kernel[axis], stride[axis], padding[axis], dilation[axis])
        regular = along(window.taps(size).t()[:, None] - window.padding, axis + 1, 6)
        taps.append(zero_outside(linear_taps(regular + shifts[axis]), size))
    if use_mask:
        mask = mask.unflatten(1, (parts, *kernel)).permute(0, 4, 5, 2, 3, 1)
        taps[0] = [(at, share * mask) for at, share in taps[0]]
    images = x.unflatten(1, (parts, -1)).flatten(0, 1).movedim(1, -1)
    samples = sample(images, positions(images.shape[0]).view(x.shape[0], 1, 1, 1, 1, parts), taps).flatten(5)
    columns = samples.flatten(3, 4).unflatten(4, (groups, -1)).transpose(3, 4).flatten(3)
    return torch.conv2d(columns.movedim(-1, 1), weight.movedim(1, -1).flatten(1)[..., None, None], bias, groups=groups)
