"""Pairing a quantized detector's boxes with PyTorch's. Rounding changes their order, and which faint ones stay."""

import torch
from torch import Tensor

from torch2tfl.tasks.suppression import overlaps

Outputs = dict[str, Tensor]

OF_THE_BEST, OF_THE_LAST = 0.5, 1.5  # the least score of a box that stands out, as a multiple of that row's


def paired(got: Outputs, want: Outputs) -> tuple[Outputs, Outputs]:
    """PyTorch's boxes that stand out, each with the file's that is most like it. Where none does, only the scores."""
    ours, theirs = got["score"][0], want["score"][0]
    rows = (theirs > torch.maximum(OF_THE_BEST * theirs[0], OF_THE_LAST * theirs[-1])).nonzero()[:, 0]
    likeness = overlaps(want["location"][0, rows, None], got["location"][0]) + 0.01
    likeness *= ours.minimum(theirs[rows, None]) / ours.maximum(theirs[rows, None])
    likeness *= 1 + (want["category"][0, rows, None] == got["category"][0])

    weights = theirs[rows, None]  # in a picture that shows nothing, even the best box matters little

    def chosen(outputs: Outputs, rows: Tensor) -> Outputs:
        scores = outputs["score"][0]
        return {
            "location": (outputs["location"][0, rows] * weights).flatten(),
            "category": outputs["category"][0, rows].round().long(),
            "score": torch.cat([scores[rows], scores[-1:]]) if len(rows) else scores,
            "count": outputs["count"][:0],
        }

    return chosen(got, likeness.argmax(1)), chosen(want, rows)
