"""Operators on boxes."""

from __future__ import annotations

from tflite import BuiltinOperator as Code

from torch2tfl.ir import op
from torch2tfl.ir.lazy import Tensor, torch


@op(
    Code.NON_MAX_SUPPRESSION_V4,
    result=lambda node: [((node.most or node.scores.shape[0],), torch.int32), ((), torch.int32)],
    operands=("boxes", "scores", lambda node: node.most or node.scores.shape[0], "overlap", "least_score"),
)
def non_max_suppression(
    boxes: Tensor, scores: Tensor, overlap: Tensor, least_score: Tensor, *, most: int = 0
) -> tuple[Tensor, Tensor]:
    """The boxes that stay, best first and padded with zeros, and their number. Equal scores have no set order.

    The search ends after `most` boxes, unless that is 0.
    A box goes if its score is at most `least_score`, or if its IoU with a better one is at least `overlap`.
    The kernel picks a box over and over unless it suppresses itself: each needs an area, and `overlap` is at most 1.
    """
    low, high = boxes[:, :2].minimum(boxes[:, 2:]), boxes[:, :2].maximum(boxes[:, 2:])
    area, waiting = (high - low).prod(1), scores.argsort(descending=True)[: int((scores > least_score).sum())]
    kept, count = torch.zeros(most or len(scores), dtype=torch.int32), 0
    while len(waiting) and count < len(kept):
        best, waiting = waiting[0], waiting[1:]
        shared = (high[waiting].minimum(high[best]) - low[waiting].maximum(low[best])).clamp(min=0).prod(1)
        waiting = waiting[(shared / (area[best] + area[waiting] - shared)).nan_to_num(0) < overlap]
        kept[count], count = best, count + 1
    return kept, torch.tensor(count, dtype=torch.int32)
