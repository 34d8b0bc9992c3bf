"""What a verification answers."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from torch2tfl.errors import ConversionError, Problem, capital
from torch2tfl.results.answers import TaskReport
from torch2tfl.results.ways import Ways

Status = Literal["match", "mismatch", "random", "inconclusive"]
PLACES_SHOWN = 8


@dataclass(frozen=True)
class OutputReport:
    """One output's worst figures over all trials. They are None where nothing was compared.

    For a quantized file the ratio is that of the worst part, about its mean. `agreement` is how often the largest
    entry along the last axis is PyTorch's; or, of integers, how many are equal.
    """

    name: str
    status: Status
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    snr_db: float | None = None
    agreement: float | None = None


@dataclass(frozen=True)
class Divergence:
    """Where the file first departs from its source. The fault is at one of `places`, if there are any."""

    summary: str
    places: list[Problem] = field(default_factory=list)

    def __str__(self) -> str:
        lines = list(dict.fromkeys(place.place for place in self.places if place.place))
        if len(lines) > PLACES_SHOWN:
            lines[PLACES_SHOWN // 2 : -PLACES_SHOWN // 2] = [f"and {len(lines) - PLACES_SHOWN} more places, up to"]
        return "\n  ".join([self.summary, *lines])


@dataclass(frozen=True)
class LayerReport:
    """A module's result in the file against PyTorch's. `diverges` marks where the error leaps."""

    module: str
    snr_db: float
    diverges: bool = False


@dataclass(frozen=True)
class Generation:
    """Of the `steps`, the share with transformers' token, and the mean KL divergence from its distribution, in nats."""

    prompt_lengths: list[int]
    steps: int
    agreement: float
    kl_divergence: float
    held_out_kl_divergence: float | None = None  # on calibration text that was kept back

    def __str__(self) -> str:
        after = f" after prompts of {' and '.join(map(str, self.prompt_lengths))} tokens" * bool(self.prompt_lengths)
        held_out = (
            "" if self.held_out_kl_divergence is None else f", and {self.held_out_kl_divergence:.2g} on held-out text"
        )
        return (
            f"generated {self.steps} tokens{after}: "
            f"{self.agreement:.1%} agree with transformers, mean KL divergence {self.kl_divergence:.2g}{held_out}"
        )


@dataclass(frozen=True)
class Report:
    """True unless something differed or failed to run. `sizes` lists the dynamic sizes that were tried."""

    outputs: list[OutputReport]
    trials: int
    sizes: list[dict[str, int]]
    failures: list[str]
    notices: list[str]
    min_snr_db: float | None = None  # what a quantized file was held to
    divergence: Divergence | None = None  # only where an output differs
    layers: list[LayerReport] = field(default_factory=list)  # then too, or with `VerifyOptions.by_layer`
    generation: Generation | None = None  # of a language model
    real_inputs: int = 0  # how many of the trials came from calibration data
    ways: Ways | None = None  # of a file with IF
    uneven: bool = False  # a quantized file is far worse where a size is 1, which may be no matter of rounding
    task: TaskReport | None = None  # of a file with a task, given real data
    fp16_arithmetic: bool = False  # the file permits it, and these figures were computed so

    def __bool__(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no infinity: the ratio of an exact match becomes null."""
        report = {"ok": bool(self), **dataclasses.asdict(self)}
        del report["uneven"]
        report["task"] = self.task and self.task.to_dict()
        if not self.generation:
            del report["generation"]
        for output in report["outputs"] + report["layers"]:
            output.update({k: None for k, v in output.items() if isinstance(v, float) and not math.isfinite(v)})
        return report

    @property
    def basis(self) -> str:
        """How a quantized file was judged."""
        judged = "judged in float16 arithmetic" if self.fp16_arithmetic else "judged as quantized"
        if self.task and self.task.decisive:
            return f"{judged}: the answers decide, and not the ratios"
        text = f"{judged}: {self.min_snr_db:g} dB or more passes"
        if self.real_inputs or self.generation:
            return text
        return f"{text}. The figures come from the example and random data alone: real data may fare worse"

    def table(self) -> list[list[str]]:
        """The outputs' figures, under a heading."""
        quantized = self.min_snr_db is not None
        rows = [["output", "result", "max abs error", "max rel error", "SNR (dB)"] + ["top-1 agreement"] * quantized]
        for y in self.outputs:
            blank, figures = "exact" if y.max_abs_error == 0 else "-", (y.max_abs_error, y.max_rel_error, y.snr_db)
            cells = (f"{x:.3g}" if x is not None and math.isfinite(x) else blank for x in figures)
            rows.append([y.name, y.status, *cells])
            rows[-1] += ["-" if y.agreement is None else f"{y.agreement:.1%}"] * quantized
        return rows

    def __str__(self) -> str:
        width = max((len(output.name) for output in self.outputs), default=0)
        lines = [f"{output.name:{width}}  {output.status}{_figures(output)}" for output in self.outputs]
        lines += [f"{capital(str(self.task))}."] if self.task else []
        lines += [] if self.min_snr_db is None else [f"{capital(self.basis)}."]
        lines += [f"{self.ways}."] if self.ways else []
        return "\n".join(lines + self.failures + [*map(str, filter(None, [self.divergence]))] + self.notices)


def _figures(output: OutputReport) -> str:
    if output.snr_db is None:
        return "" if output.agreement is None else f"  {output.agreement:.1%} equal"
    ratio = "exact" if output.snr_db == math.inf else f"SNR {output.snr_db:.1f} dB"
    ratio += "" if output.agreement is None else f", top-1 agreement {output.agreement:.1%}"
    return f"  max abs error {output.max_abs_error:.2g}, max rel error {output.max_rel_error:.2g}, {ratio}"


class Mismatch(ConversionError):
    """The new file does not compute what its source does."""

    def __init__(self, name: str, report: Report) -> None:
        super().__init__(f"the converted file does not match {name}", [Problem("", str(report))])
        self.args = (name, report)  # what pickle calls the class with
        self.report = report
