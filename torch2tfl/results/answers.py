"""How a file's answers to real samples compare with PyTorch's, in the measure of its task."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from torch2tfl.errors import counted


@dataclass(frozen=True)
class ChangedSample:
    """One sample, with both answers as lines for people. `text` is the sample's own, if it has any.

    `thumbnails` are JPEGs: the picture alone, or PyTorch's and the file's boxes or mask drawn on it.
    """

    name: str
    score: float
    pytorch: list[str]
    file: list[str]
    text: str | None = None
    thumbnails: tuple[bytes, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class TaskReport:
    """`score` is the mean of the `measure` over the samples, and a file needs `least`. 1 is full agreement.

    `held_out` says whether the samples were kept out of calibration, and is None where this run calibrated nothing.
    Where the answers are `decisive`, they judge a quantized file in place of its signal-to-noise ratios.
    """

    name: str
    measure: str
    score: float
    least: float
    samples: int
    held_out: bool | None
    decisive: bool
    changed_most: list[ChangedSample]

    def __str__(self) -> str:
        which = {True: " that did not calibrate", False: " that also calibrated", None: ""}[self.held_out]
        return f"{self.measure}: {self.score:.3f} on {counted(self.samples, 'sample')}{which} (needs {self.least:g})"

    def to_dict(self) -> dict[str, Any]:
        report = dataclasses.asdict(self)
        for sample in report["changed_most"]:
            del sample["thumbnails"]
        return report
