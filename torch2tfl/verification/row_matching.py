"""Pairing the rows of outputs that are ranked or selected, such as detections, whose order rounding may change."""

from collections.abc import Mapping

import torch
from torch import Tensor

MOST_ROWS = 4096  # of each side; the first ones stand for the rest
NEAR = 0.5  # of the distance from a row of PyTorch's to its usual other row

Outputs = Mapping[str, Tensor]


def matched_rows(got: Outputs, want: Outputs, axes: Mapping[str, int]) -> tuple[Tensor, Tensor]:
    """The positions of the file's rows and of PyTorch's that are each other's nearest, over all the outputs."""
    sides: list[list[Tensor]] = [[], []]
    for name, axis in axes.items():
        rows = [x[name].movedim(axis, 0)[:MOST_ROWS].double().nan_to_num(0, 0, 0) for x in (got, want)]
        if not all(x.numel() for x in rows):
            return torch.zeros(0, dtype=torch.long), torch.zeros(0, dtype=torch.long)
        rows = [x.reshape(len(x), -1) for x in rows]
        spread = (rows[1].std(0, correction=0) + rows[1].abs().mean(0) / 10).clamp(min=1e-20)
        for side, x in zip(sides, rows, strict=True):
            side.append(x / spread)
    ours, theirs = (torch.cat(side, 1) for side in sides)
    distances, between = torch.cdist(ours, theirs), torch.cdist(theirs[:256], theirs[:256])
    usual = float(between[between > 1e-6].median().nan_to_num(2.0))
    distances += 1e-6 * (torch.arange(len(ours))[:, None] - torch.arange(len(theirs))).abs()  # equal rows stay in order
    nearest, back = distances.argmin(0), distances.argmin(1)
    at = torch.arange(len(theirs))
    kept = (back[nearest] == at) & (distances[nearest, at] <= NEAR * usual)
    return nearest[kept], at[kept]
