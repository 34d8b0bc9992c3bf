"""Where a file first departs from its source: run both once more, and compare them all along the way."""

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch2tfl.errors import ConversionError, Problem
from torch2tfl.fileformat import reader
from torch2tfl.fileformat.metadata import KeyPath, Tree
from torch2tfl.results import Divergence, LayerReport
from torch2tfl.runtime import Session
from torch2tfl.verification.eager_trace import Step, Trace
from torch2tfl.verification.fault_localization import ErrorBounds, FaultSearch, bounds_of
from torch2tfl.verification.intermediates import MOST_BYTES, Probes, ProbingSession
from torch2tfl.verification.job import Job
from torch2tfl.verification.reference import Arguments, eager
from torch2tfl.verification.snr import rounding_of
from torch2tfl.verification.tensor_matching import Counterparts, Match, error_of
from torch2tfl.verification.trials import Trial
from torch2tfl.verification.ways import Branches

_XNNPACK = "The fault is in XNNPACK: LiteRT's built-in kernels do not have it."


@dataclass(frozen=True)
class Case:
    """What a verification ran. The last trial is the one to look into, and `got` has the wrong outputs of it."""

    job: Job
    module: torch.nn.Module
    arguments: Arguments
    leaves: Sequence[Tree]
    paths: Mapping[str, KeyPath]
    trials: Sequence[Trial]
    got: Mapping[str, Tensor]

    def run(self, session: Session, trial: Trial) -> dict[str, Tensor]:
        return self.job.signature.run_tensors(session, trial.feed(self.leaves))

    def errors(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        want = self.trials[-1].outputs
        return {name: error_of(outputs[name], torch.as_tensor(want[self.paths[name]])) for name in self.got}

    def shows_in(self, outputs: Mapping[str, Tensor]) -> bool:
        return max(self.errors(outputs).values()) > min(max(self.errors(self.got).values()), 1) / 30


def examine(case: Case) -> tuple[Divergence | None, list[LayerReport]]:
    """Raises a ConversionError with the reason, if the inside cannot be compared."""
    if not case.job.signature.is_recorded:
        raise ConversionError("torch2tfl did not write this file, so its tensors are not named after the modules")
    file = reader.read_file(case.job.file.path)
    stateful = any(operator.name == "VAR_HANDLE" for operator in file.operators())
    steps, bounds, outputs, shows = _compared(case, file, stateful)
    search = FaultSearch(steps, bounds, outputs, rounding_of(*case.job.file.quantized_types))
    jumps = search.jumps() if shows else []
    layers = _layers(steps, bounds, jumps)
    if not case.got:
        return None, layers
    places = list(dict.fromkeys(step.place for step in search.suspects(jumps)))
    notes = [_summary(places, shows, search.is_float)]
    if case.job.file.kernels == "xnnpack" and not _shows_without_xnnpack(case, stateful):
        notes.append(_XNNPACK)
    elif places and len(file.signatures) > 1 and stateful:
        notes.append("Another signature may have left wrong state for it.")
    return Divergence(" ".join(notes), places), layers


def insides_of(job: Job, leaves: Sequence[Tree], trials: Sequence[Trial]) -> Iterator[Callable[[int], list[Tensor]]]:
    """After each trial, a function that gives the file's float tensors with so many elements, in order."""
    probes = Probes(reader.read_file(job.file.path), job.signature.entry.subgraph, Branches.of(job))

    def with_elements(count: int) -> list[Tensor]:
        floats = (one for one in probes.of_last_call(session) if one.tensor.dtype == "float32")
        values = (session.values(one) for one in floats if one.tensor.dynamic or math.prod(one.tensor.shape) == count)
        return [x for x in values if x.numel() == count]

    with contextlib.suppress(ConversionError):  # the difference then stands as it is
        if sum(one.tensor.nbytes for one in probes.all if one.tensor.dtype == "float32") <= MOST_BYTES:
            session = ProbingSession(job.file.path, job.file.kernels)
            job.prelude(session)
            for trial in trials:
                job.signature.run_tensors(session, trial.feed(leaves))
                yield with_elements


def _compared(
    case: Case, file: reader.File, stateful: bool
) -> tuple[list[Step], dict[Step, ErrorBounds], dict[Step, float], bool]:
    """The steps, their errors, those of the wrong outputs, and whether the fault showed in this run."""
    probes, last = Probes(file, case.job.signature.entry.subgraph, Branches.of(case.job)), case.trials[-1]
    usual = sum(math.prod(x.example) for x in case.job.signature.entry.inputs)
    growth = sum(x.numel() for x in last.inputs) / (usual or 1)
    if (size := sum(probe.tensor.nbytes for probe in probes.all) * growth) > MOST_BYTES:
        raise ConversionError(f"the file's tensors would take {size / 2**30:.0f} GB. Try a smaller input")
    first = {id(module): path for path, module in case.module.named_modules()}
    names = {path: first[id(module)] for path, module in case.module.named_modules(remove_duplicate=False)}
    session = ProbingSession(case.job.file.path, case.job.file.kernels)
    case.job.prelude(session)
    matches: dict[Step, Match] = {}
    bounds: dict[Step, ErrorBounds] = {}

    def observe(step: Step, values: Tensor) -> None:
        if match := counterparts.match(step, values):
            matches[step] = match

    trace = Trace(case.module, observe)
    with eager(case.module, case.arguments, case.job.settings.seed) as reference:
        for trial in case.trials:
            if trial is not last and not stateful:
                reference(trial.inputs)
                continue
            got, start = case.run(session, trial), len(trace.steps)
            counterparts = Counterparts(probes.of_last_call(session), session.values, names)
            with trace:
                want = reference(trial.inputs) or {}
            bounds |= bounds_of(trace.steps[start:], matches, counterparts)
            matches.clear()
    outputs = {}
    for name, error in case.errors(got).items():
        for step in trace.behind(x) if isinstance(x := want[case.paths[name]], Tensor) else ():
            outputs[step], bounds[step] = error, ErrorBounds(error, error)
    return trace.steps, bounds, outputs, bool(case.got) and case.shows_in(got)


def _shows_without_xnnpack(case: Case, stateful: bool) -> bool:
    try:
        session = ProbingSession(case.job.file.path, "builtin")
        case.job.prelude(session)
        return case.shows_in([case.run(session, trial) for trial in case.trials[0 if stateful else -1 :]][-1])
    except ConversionError:  # some files need XNNPACK
        return True


def _layers(steps: Sequence[Step], bounds: Mapping[Step, ErrorBounds], jumps: Sequence[Step]) -> list[LayerReport]:
    """An entry for each stretch that the run spends in one module."""
    layers = []
    compared = dict.fromkeys(step for step in steps if step in jumps or (step in bounds and bounds[step].reliable))
    for module, stretch in itertools.groupby(compared, lambda step: _layer_of(step, compared)):
        shown = max(enumerate(stretch), key=lambda entry: (entry[1] in jumps, entry[0]))[1]
        error = bounds[shown].low
        layers.append(LayerReport(module, -10 * math.log10(error) if error else math.inf, shown in jumps))
    return layers


def _layer_of(step: Step, compared: Container[Step]) -> str:
    """A function that is fused into a submodule, as in `relu(self.conv(x))`, counts as that submodule."""
    module = step.place.module
    while step.place.module == module and len(step.parents) == 1 and next(iter(step.parents)) not in compared:
        (step,) = step.parents
    return step.place.module if not module or step.place.module.startswith(f"{module}.") else module


def _summary(places: Sequence[Problem], shows: bool, is_float: bool) -> str:
    modules = [module or "the model's own forward" for module in dict.fromkeys(place.module for place in places)]
    if not shows:
        return "No module can be named: the difference goes away when LiteRT runs the operators one at a time."
    if not modules:
        return f"No module stands out: the error builds up gradually{'' if is_float else ', as rounding does'}."
    if len(modules) == 1:
        return f"The first divergence is in {modules[0]}."
    some, last = ", ".join(modules[:-1]), modules[-1]
    where = f"in {some} or {last}" if len(modules) < 5 else f"between {modules[0]} and {last}"
    return f"The first divergence is {where}. They are fused, or could not be compared one by one."
