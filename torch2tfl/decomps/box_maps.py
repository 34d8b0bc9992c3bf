"""torchvision's functions that resize a map to its own box's size, as products with interpolation matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch2tfl.decomps.images import positions
from torch2tfl.decomps.registry import register_by_name
from torch2tfl.decomps.resizing import cubic
from torch2tfl.decomps.tracing import regions
from torch2tfl.decomps.tracing.symbols import item
from torch2tfl.ir.sizes import Size, same

CUBIC_REACH = 2  # how far beyond a map's edge the taps of bicubic interpolation go


def _sources(at: Tensor, size: Size, length: Tensor) -> Tensor:
    """Where on an axis of `size` the elements `at` lie, once it is resized to `length`."""
    return torch.scalar_tensor(size) / length * (at + 0.5) - 0.5


@register_by_name("torch2tfl_capture::paste_masks_in_image")
def paste_masks_in_image(masks: Tensor, boxes: Tensor, image: Sequence[Size], padding: int = 1) -> Tensor:
    """All boxes at once. The matrices have a row for each of the image's, which is zero outside the box."""
    padded = pad(masks[:, 0], [padding] * 4)
    halves = (boxes[:, 2:] - boxes[:, :2]) * 0.5 * (torch.scalar_tensor(padded.shape[-1]) / masks.shape[-1])
    centres = (boxes[:, 2:] + boxes[:, :2]) * 0.5
    (left, top), (right, bottom) = (
        corner.int()[..., None].unbind(1) for corner in (centres - halves, centres + halves)
    )

    def matrices(first: Tensor, last: Tensor, size: Size, pixels: Size) -> Tensor:
        at, length = positions(pixels) - first, last - first + 1
        sources = _sources(at, size, length.clamp(min=1)).clamp(0, size - 1)
        sources = torch.where((at >= 0) & (at < length), sources, -1.0)
        return (1 - (sources[..., None] - positions(size)).abs()).clamp(min=0)

    rows, columns = matrices(top, bottom, padded.shape[1], image[0]), matrices(left, right, padded.shape[2], image[1])
    return (rows @ (padded @ columns.mT))[:, None]


@register_by_name("torch2tfl_capture::heatmaps_to_keypoints")
def heatmaps_to_keypoints(maps: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """One box at a time, as each has its own size, and all together could take gigabytes."""
    if same(boxes.shape[0], 0):
        return torch.zeros(0, maps.shape[1], 3), torch.zeros(0, maps.shape[1])

    def matrix(size: Size, length: Tensor) -> Tensor:
        sources = _sources(positions(item(length, low=1)), size, length)
        return cubic(sources[:, None] - (positions(size + 2 * CUBIC_REACH) - CUBIC_REACH))

    def peaks(_: Sequence[Tensor], row: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        own, (width, height) = pad(row[0], [CUBIC_REACH] * 4, "replicate"), row[1].unbind()
        resized = matrix(maps.shape[2], height) @ (own @ matrix(maps.shape[3], width).t())
        scores, at = resized.flatten(1).max(1)
        return [], [torch.stack([at.int() % width, at.int() // width], -1), scores]

    extents = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
    _, (pixels, scores) = regions.scan(peaks, [], [maps, extents.ceil().int()])
    points = (pixels + 0.5) * (extents / extents.ceil())[:, None] + boxes[:, None, :2]
    return pad(points, [0, 1], value=1.0), scores
