"""Fault localization: from the errors of the steps that could be compared, to the steps that may be at fault.

A step is one tensor operation of the source, and its error is measured against the tensor of the file that seems to be
its counterpart. A fault shows as a step whose error is far above that of its inputs, and that lasts to an output.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch2tfl.verification.eager_trace import Step
from torch2tfl.verification.intermediates import Probe
from torch2tfl.verification.tensor_matching import RELATED, Counterparts, Match

FLOAT_ROUNDING = 1e-11
FLOAT_TOLERANCE = 1e-9  # cancellation can raise rounding to this, so it counts only where the outputs are no worse
FLOAT_JUMP = 30
QUANTIZED_JUMP = 3
FADING = 1.5  # by which a real error may shrink from step to step, as pooling and residual sums dilute it
STEADY = 2  # a step that raises the error by less than this is cleared


@dataclass(frozen=True)
class ErrorBounds:
    """A step's error is known only within bounds, as the converter moves factors and transposes between tensors.

    `high` is the error against the file's tensor as it is. `low` is what remains after undoing such moves.
    """

    low: float
    high: float
    reliable: bool = True  # the tensor is surely this step's, so a small error shows that its inputs were right too
    rescaled: bool = False  # the factors that `low` undoes were moved into this layer's weights, and stop there


def bounds_of(steps: Sequence[Step], matches: Mapping[Step, Match], file: Counterparts) -> dict[Step, ErrorBounds]:
    """Being near to a tensor always clears a step. Being far counts only if the tensor is surely the step's own."""
    owners: dict[Probe, Step] = {}
    for step, match in matches.items():
        rival = owners.get(match.probe)
        if not step.rearranges and match.least < RELATED and not (rival and _rank(matches[rival]) <= _rank(match)):
            owners[match.probe] = step
    owning = set(owners.values())
    leaving = [step for step in steps if any(reader.place.module != step.place.module for reader in step.readers)]
    counts = Counter((step.place.module, step.size) for step in leaving)
    held = {step: file.sizes[matches[step].probe] for step in leaving if step in matches}
    named = {s for s in held if len(file.leaving[s.place.module, held[s]]) >= counts[s.place.module, s.size]}
    bounds = {}
    disordered: set[Step] = set()  # they follow a transpose that the file has put off
    for step in steps:
        found = matches.get(step)
        if found and step in owning and not found.overfits:
            bounds[step] = ErrorBounds(found.least, found.error, rescaled=found.probe.may_be_scaled)
            continue
        if (step.rearranges or disordered.intersection(step.parents)) and not (found and found.error < RELATED):
            disordered.add(step)
        if found:
            sure = step in owning or (step in named and not step.rearranges)
            low = 0.0 if not sure else found.unordered if step in disordered else found.least
            reliable = sure and step not in disordered and not found.overfits
            bounds[step] = ErrorBounds(low, found.error, reliable)
    return bounds


def _rank(match: Match) -> tuple[float, float]:
    """Rounding makes no difference between two fits."""
    return 0 if match.overfits else max(match.least, FLOAT_ROUNDING), match.error


class FaultSearch:
    """`outputs` has the errors of the steps that give wrong outputs.

    `rounding` is the error that quantizing one layer usually adds, or None for a float file.
    """

    def __init__(
        self, steps: list[Step], bounds: dict[Step, ErrorBounds], outputs: dict[Step, float], rounding: float | None
    ) -> None:
        self.steps, self.bounds, self.rounding = steps, bounds, rounding or FLOAT_ROUNDING
        self.is_float, final = rounding is None, min(max(outputs.values(), default=0), 1)
        self.floor = max(self.rounding, min(final / 1000, FLOAT_TOLERANCE) if self.is_float else final / 30)
        # An error matters as far as it lasts: along its best path to a wrong output, the least that it falls to.
        self.lasting: dict[Step, float] = {}
        for step in reversed(steps):
            onward = 1.0 if step in outputs else max((self.lasting[r] for r in step.readers), default=0.0)
            self.lasting[step] = min(FADING * onward, bounds[step].high) if step in bounds else onward
        self.inherited: dict[Step, float] = {}
        self.cleared: set[Step] = set()
        carried: dict[Step, float] = {}
        for step in steps:
            carried[step] = self.inherited[step] = max((carried[parent] for parent in step.parents), default=0.0)
            if (one := bounds.get(step)) and self._is_steady(step, one.high):
                self.cleared.add(step)
            if one and ((one.reliable and one.high <= STEADY * one.low) or one.low > carried[step]):
                carried[step] = min(one.low, self.lasting[step] or 1)

    def _is_steady(self, step: Step, error: float) -> bool:
        return min(error, 1) <= (FLOAT_JUMP if self.is_float else STEADY) * (self.inherited[step] + self.floor)

    def jumps(self) -> list[Step]:
        """The first steps at which the error leaps, and lasts."""
        rises = {}
        for step, one in self.bounds.items():
            before = self.inherited[step] + self.floor
            if self.lasting[step] > STEADY * before:
                rises[step] = min(one.low, 1, 100 * self.lasting[step]) / before
        greatest = max(rises, key=rises.__getitem__, default=None)
        if greatest is None:
            return []
        # In a float file any leap is a fault. Quantization makes small ones of its own.
        least = FLOAT_JUMP if self.is_float else max(QUANTIZED_JUMP, rises[greatest] / 3)
        found = []
        spoilt: set[Step] = set()
        for step in self.steps:
            if spoilt.intersection(step.parents):
                spoilt.add(step)
            elif rises.get(step, 0) >= least:
                found.append(step)
                spoilt.update([step] * (self.is_float or step is greatest))
        return found

    def suspects(self, jumps: Iterable[Step]) -> list[Step]:
        """The jumps, and all before them back to the steps that agree."""
        vouched: dict[Step, bool] = defaultdict(bool)  # read whole by a step that agrees
        for step in reversed(self.steps):
            agrees = step in self.cleared and self.inherited[step] <= self.floor and self.is_float
            vouched[step] = agrees or any(vouched[r] and r.size >= step.size for r in step.readers)
        found, ends = set(jumps), set()  # the latter agree but for a factor, which only their own fused steps can give
        for step in reversed(self.steps):
            for parent in step.parents if step in found else ():
                one = self.bounds.get(parent)
                fits = bool(one and one.rescaled and self._is_steady(parent, one.low))
                if not (parent in self.cleared or vouched[parent] or (fits and step in ends)):
                    found.add(parent)
                    ends.update([parent] * (fits or step in ends))
        return [step for step in self.steps if step in found]
