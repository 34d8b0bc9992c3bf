"""Finding the parts of a tensor that have unlike ranges, such as boxes in pixels beside scores from 0 to 1.

One scale rounds the quieter part away, and one signal-to-noise ratio does not show it. So the quantizer keeps such
parts apart, and the verifier judges each alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torch2tfl.transforms.masks import MASKED, is_signal

GAP = 6  # between the magnitudes of two parts, with no slice in between
SPAN = 32  # between the magnitudes at the two ends of one part
LEAST_SHARE, SURE_SHARE = 1 / 200, 1 / 50  # of the slices, for a quiet part: one logit of a thousand is none
NEGLIGIBLE = 0.01  # a part with no larger magnitude may be nothing at all, as pruned rows are
FEW_SLICES = 32  # along a longer axis, magnitudes that fall off evenly are one quantity, such as a spectrum


@dataclass(frozen=True, eq=False)
class Part:
    """Some slices along one axis. A `distinct` part is surely a quantity of its own, and not quiet by chance."""

    axis: int
    positions: Tensor
    distinct: bool

    def of(self, x: Tensor) -> Tensor:
        return x.index_select(self.axis, self.positions)

    def __str__(self) -> str:
        at = sorted(self.positions.tolist())
        if len(at) > 1 and at[-1] - at[0] == len(at) - 1:
            return f"{at[0]} to {at[-1]} of axis {self.axis}"
        return f"{', '.join(map(str, at[:4]))}{', ...' * (len(at) > 4)} of axis {self.axis}"


class SliceRanges:
    """The least and greatest value of each slice along each axis, over tensors of one rank.

    An axis whose length changes between them is left out.
    """

    def __init__(self, *tensors: Tensor) -> None:
        self._ranges: dict[int, tuple[Tensor, Tensor, int] | None] = {}
        self.peak = 0.0
        for x in tensors:
            self.add(x)

    def add(self, x: Tensor) -> None:
        if not x.numel():
            return
        if not (peak := peak_of(x)) < MASKED:
            peak = peak_of(x := x.where(is_signal(x), 0))
        self.peak = max(self.peak, peak)
        for axis, length in enumerate(x.shape):
            seen = self._ranges.get(axis, (torch.full([length], torch.inf), torch.full([length], -torch.inf), 0))
            if seen is None or length != len(seen[0]) or length == 1:
                self._ranges[axis] = None
                continue
            others = [other for other in range(x.ndim) if other != axis]
            low, high = (x.amin(others), x.amax(others)) if others else (x, x)
            self._ranges[axis] = seen[0].minimum(low), seen[1].maximum(high), seen[2] + x.numel() // length

    def along(self, axis: int) -> tuple[Tensor, Tensor] | None:
        found = self._ranges.get(axis)
        return found and found[:2]

    def has_narrow_slices(self, axis: int) -> bool:
        """Whether some of a few slices vary by only a few steps of a scale that covers all, as 290 to 291 does."""
        low, high, count = self._ranges.get(axis) or (torch.zeros(1), torch.zeros(1), 0)
        if count < 8 or len(low) > FEW_SLICES or (low.min() >= 0 and high.max() <= 1.001):
            return False
        reach, widths = high.max().clamp(min=0) - low.min().clamp(max=0), high - low
        return bool(((widths > 0) & (widths < reach / (2 * SPAN)) & (high.abs() > NEGLIGIBLE)).any())

    def parts(self) -> list[Part]:
        """Each axis that has unlike parts gives its quieter ones."""
        return [part for axis, found in self._ranges.items() if found for part in _quiet_parts(axis, *found)]


def _quiet_parts(axis: int, low: Tensor, high: Tensor, count: int) -> Iterator[Part]:
    magnitudes, order = torch.maximum(-low, high).sort(descending=True)
    magnitudes, order = magnitudes[magnitudes > 1e-30], order[magnitudes > 1e-30]  # zeros are exact at any scale
    gap = max(GAP, 1e4 ** (1 / count))  # among few values, some are small by chance
    starts = (1 + (magnitudes[:-1] > gap * magnitudes[1:]).nonzero().flatten()).tolist()
    if len(order) <= FEW_SLICES and count > 2:
        top = 0
        for at in range(1, len(order)):
            top = at if at in starts or magnitudes[top] > SPAN * magnitudes[at] else top
            starts = sorted({*starts, top} - {0})
    # Probabilities are of one kind however small some are, so they are never parted from each other.
    above_one = ((low < 0) | (high > 1.001))[order].nonzero().flatten()
    starts = [at for at in starts if len(above_one) and at <= above_one[-1] + 1]
    for start, stop in zip(starts, [*starts[1:], len(order)], strict=False):
        share, quieter = (stop - start) / len(low), float(magnitudes[start - 1] / magnitudes[start])
        if share >= SURE_SHARE or (share >= LEAST_SHARE and quieter > SPAN):
            louder, own = ((high - low)[some].max() for some in (order[:start], order[start:stop]))
            # A lone slice that varies as the others do is near zero by chance.
            its_own = (share >= 1 / 4 and stop - start > 1) or bool(louder > 4 * own or not louder)
            sure = share >= SURE_SHARE and float(magnitudes[start]) > NEGLIGIBLE
            yield Part(axis, order[start:stop], quieter > gap and its_own and sure)


def peak_of(x: Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    low, high = x.aminmax()
    return float(torch.maximum(-low, high))
