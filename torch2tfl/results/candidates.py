"""What automatic quantization weighed, and what it chose."""

from dataclasses import dataclass, field

from torch2tfl.results.answers import TaskReport
from torch2tfl.results.formatting import size_text


@dataclass(frozen=True)
class TryOut:
    """A candidate's file. `rejected` counts what its target does not take. `sound` is the verdict of its `task`."""

    bytes: int
    ms: float | None
    rejected: int
    task: TaskReport | None = None
    sound: bool = False


@dataclass(frozen=True)
class Candidate:
    """`raised` counts the operators that the search gave more precision, and `estimate` is a share of float's time.

    The figures after `verdict` are measured, and None for a candidate that was never built.
    """

    mode: str
    raised: int
    estimate: float
    verdict: str
    bytes: int | None = None
    ms: float | None = None
    snr_db: float | None = None
    score: float | None = None  # in the task's measure


@dataclass(frozen=True)
class Selection:
    """It has no candidates where the safe mode was taken. `measure` is the task's, if that judged."""

    reason: str
    candidates: list[Candidate] = field(default_factory=list)
    processor: str | None = None
    measure: str | None = None
    advice: str = ""

    @property
    def basis(self) -> str:
        return (
            f"The choice goes by the estimate, a share of float's time on {self.processor}. "
            "The times in ms are this machine's, on one thread."
        )

    def table(self) -> list[list[str]]:
        """The heads, and then the rows."""
        small = any(one.ms is not None and one.ms < 10 for one in self.candidates)

        def row(one: Candidate) -> list[str]:
            name = f"{one.mode}, {one.raised} raised" if one.raised else one.mode
            size = "-" if one.bytes is None else size_text(one.bytes)
            quality = _figure(one.score, ".3f") if self.measure else _figure(one.snr_db, ".1f")
            return [name, size, f"{one.estimate:.2f}", _figure(one.ms, ".3f" if small else ".1f"), quality, one.verdict]

        return [["candidate", "size", "estimate", "ms", self.measure or "SNR (dB)", ""], *map(row, self.candidates)]

    def lines(self) -> list[str]:
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        weighed = [*("  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows), f"  {self.basis}"]
        return [self.reason, *weighed * bool(self.candidates), *[self.advice] * bool(self.advice)]


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
