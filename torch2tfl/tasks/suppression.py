"""From a detector's many boxes to a fixed number of the best, with no size that depends on the data.

Boxes are left, top, right and bottom, as shares of the picture. A score of 0 marks a row that holds no box.
"""

from typing import NamedTuple

import torch
from torch import Tensor

CANDIDATES = 1000  # the best so many enter non-maximum suppression
MARGIN = 1.0  # how far outside the picture a box still counts towards an overlap


class Scored(NamedTuple):
    """`scores` is [N, classes]. `boxes` is [N, 4], or [N, classes, 4] where each class has its own."""

    boxes: Tensor
    scores: Tensor


class Candidates(NamedTuple):
    """`boxes` is [N, 4], and the others are [N]."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor

    def best(self, count: int) -> "Candidates":
        scores, rows = self.scores.topk(count)
        return Candidates(self.boxes.index_select(0, rows), scores, self.classes.index_select(0, rows))


def best_class(boxes: Tensor, scores: Tensor) -> Candidates:
    """Each box once."""
    return Candidates(boxes, scores.amax(1), scores.argmax(1).float())


def every_class(boxes: Tensor, scores: Tensor) -> Candidates:
    """The best pairs of a box and a class."""
    count = scores.shape[1]
    if len(scores) > CANDIDATES:  # the best pairs are all among the boxes with the best first class
        rows = scores.amax(1).topk(CANDIDATES).indices
        boxes, scores = boxes.index_select(0, rows), scores.index_select(0, rows)
    scores, pairs = scores.flatten().topk(min(CANDIDATES, scores.numel()))
    rows = pairs if boxes.ndim == 3 else pairs // count
    return Candidates(boxes.reshape(-1, 4).index_select(0, rows), scores, (pairs % count).float())


def overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """The intersection over the union, for boxes along the last axis that broadcast."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        sides = (high - low).relu()
        return sides[..., 0] * sides[..., 1]

    (low, high), (other_low, other_high) = boxes.split(2, -1), others.split(2, -1)
    shared = area(low.maximum(other_low), high.minimum(other_high))
    return shared / (area(low, high) + area(other_low, other_high) - shared).clamp(min=1e-12)


def nms_survivors(boxes: Tensor, eligible: Tensor, overlap: float, most: int) -> Tensor:
    """1 for each of the first `most` boxes that no earlier survivor overlaps by more than `overlap`, and otherwise 0.

    The eligible boxes have an area. The converter claims this function whole, for LiteRT's kernel.
    """
    waiting, marks = eligible.clone(), torch.zeros(len(boxes))
    for _ in range(most):
        if not waiting.any():
            break
        first = int(waiting.int().argmax())
        marks[first], waiting[first] = 1, False
        waiting &= overlaps(boxes, boxes[first]) <= overlap
    return marks


def selected(found: Candidates, count: int, overlap: float | None) -> Candidates:
    """`count` rows, best first and clipped to the picture. Within a class, none overlaps another by over `overlap`."""
    found = _visible(found)
    if overlap is not None and overlap < 1:
        boxes, scores, classes = found.best(min(CANDIDATES, len(found.scores)))
        marks = nms_survivors(_apart(boxes, classes), scores > 0, overlap, min(count, len(scores)))
        found = Candidates(boxes, scores * marks, classes)
    return _finished(_padded(found, count).best(count))


def picked(found: Candidates, count: int, overlap: float | None) -> Candidates:
    """As `selected`, a row at a time, for a runtime that has no kernel to sort or to suppress."""
    boxes, scores, classes = _visible(found)
    positions, rows = torch.arange(len(scores)).float(), []
    table = torch.cat([boxes, _apart(boxes, classes), classes[:, None], positions[:, None]], 1)
    apart = table[:, 4:8]
    for _ in range(count):
        row = table.index_select(0, scores.argmax(0, keepdim=True))
        rows.append(torch.cat([row, scores.amax().reshape(1, 1)], 1))
        stays = positions != row[:, 9]
        scores = scores * (stays if overlap is None else stays & (overlaps(apart, row[:, 4:8]) <= overlap))
    table = torch.cat(rows)
    return _finished(Candidates(table[:, :4], table[:, 10], table[:, 8]))


def _visible(found: Candidates) -> Candidates:
    low, high = found.boxes.clamp(0, 1).split(2, 1)
    return found._replace(scores=found.scores * ((high - low).amin(1) > 1e-4))


def _apart(boxes: Tensor, classes: Tensor) -> Tensor:
    """Each class in a cell of its own. A grid keeps the coordinates smaller, and so more precise, than a row would."""
    row = (classes / 16).floor()
    cell = torch.stack([classes - 16 * row, row] * 2, 1)
    return boxes.clamp(-MARGIN, 1 + MARGIN) + cell * (1 + 2 * MARGIN)


def _padded(found: Candidates, count: int) -> Candidates:
    """A model may give fewer rows, or a number that depends on the data."""
    rows = found.scores.shape[0]
    if isinstance(rows, int) and rows >= count:
        return found
    return Candidates(*(torch.cat([x, x.new_zeros(count, *x.shape[1:])]) for x in found))


def _finished(found: Candidates) -> Candidates:
    used = (found.scores > 0).float()
    return Candidates(found.boxes.clamp(0, 1) * used[:, None], found.scores, found.classes * used)
