"""Verifying one signature: run the same inputs through the source and the file, and decide."""

import contextlib
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.capture import gist, name_of, parameter_names, rejection
from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.metadata import KeyPath, Tree
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.pytorch import pytrees, replace_tensors
from torch2tfl.results import Divergence, OutputReport, Report, Status, Ways
from torch2tfl.verification import inputs, own_rounding, snr, tolerance
from torch2tfl.verification.divergence import Case, examine, insides_of
from torch2tfl.verification.far_inputs import far_inputs
from torch2tfl.verification.flips import Flips, follow_flips
from torch2tfl.verification.job import Job
from torch2tfl.verification.perturbation import JITTER, Jitter
from torch2tfl.verification.quantized import judge_quantized
from torch2tfl.verification.reference import ModelError, Reference, eager
from torch2tfl.verification.tensor_matching import error_of
from torch2tfl.verification.ties import TiesAsIn
from torch2tfl.verification.trials import Candidate, Trial, fresh_trials, has_nan, made_up_examples, shape_at
from torch2tfl.verification.way_search import Search, seek
from torch2tfl.verification.ways import Branches

JITTERED_PAIRS = 4
FEW = 1000  # wrong values that one flipped threshold may cause

Outputs = dict[str, Tensor]

_SHOWS_NOTHING = "Output {name} is {reason} in PyTorch, so comparing it shows nothing."
_SIZE_ONE_HINT = (
    "Only sizes of 1 differ. torch.export assumes that no size is 1, so it misses a branch on one, and a squeeze(). "
    "Rewrite that, or declare a larger minimum, as in Dim(name, min=2)."
)
_FLIPPED = (
    "On {labels}, rounding makes the file decide otherwise than PyTorch. "
    "It was compared with a run of PyTorch whose weights and inputs were moved as rounding moves them."
)
_UNSTABLE = "On {labels}, the file differs, but rounding changes PyTorch's own result as much, so that was not judged."
_FAR = "That input was made up to reach another way, so it does not decide. Check that way on real data."
_OVERRULED = (
    "The answers hold, but the values of {names} differ much from PyTorch's. Check any threshold that your app sets."
)
_SEEK_WITH_DATA = "Give calibration data that goes there: integer ranges hold for no other input."
_SEEK_BY_HAND = "Verify it with an example that goes there."


def verify_signature(job: Job) -> Report:
    verification = _Verification(job)
    verification.run_source()
    if not verification.failures:
        verification.run_file()
    if verification.marks is None:
        verification.allow_for_ties_and_rounding()
    else:
        verification.allow_for_flips()
    return verification.with_layers(verification.report())


class _Verification:
    def __init__(self, job: Job) -> None:
        source, settings = job.source, job.settings
        self.job, self.source, self.signature = job, source, job.signature
        self.name, self.settings = name_of(source), settings
        own = source if isinstance(source, torch.nn.Module) or job.module is not None else source.module()
        self.module: Any = own if job.module is None else job.module
        self.signature.refuse_other_dtypes()
        self.interface = self.signature.interface
        self.random = set(self.interface.random_outputs)
        weights, activations = job.file.quantized_types
        self.marks = snr.marks_for(weights, activations, settings)
        if self.marks and (settings.rtol, settings.atol) != (None, None):
            reason = "a quantized file is judged by its signal-to-noise ratio"
            raise ConversionError(f"{reason}, so rtol and atol do not apply")
        self.failures: list[str] = []
        self.notices: list[str] = []
        self.outliers: set[str] = set()
        self.usual: dict[str, float] = {}  # each float output's typical value, once some trial differs
        self.branches = Branches.of(job)
        self.search: Search | None = None
        self.far: set[int] = set()  # the trials that were made up to reach a way
        self.left_out: set[int] = set()
        self.flips = Flips()
        # Each of these has an entry per trial.
        self.trials: list[Trial] = []
        self.got: list[Outputs] = []
        self.want: list[Outputs] = []
        self.also_right: list[list[Outputs]] = []
        self.wrong: list[int] = []

    def run_source(self) -> None:
        """All of PyTorch's answers come first, so that its copy of the weights is gone before LiteRT makes one.

        Only the search for further ways needs both at once.
        """
        (args, kwargs), samples = self.job.arguments, self.job.samples
        if not (args or kwargs) and not isinstance(self.source, torch.nn.Module):
            args, kwargs = self.source.example_inputs or ((), {})
        candidates = [(args, kwargs)] if args or kwargs else list(made_up_examples(self.interface, self.settings.seed))
        for self.arguments in candidates:
            is_last = self.arguments is candidates[-1]
            self.leaves, sizes, tensors = self._match_inputs()
            real = [self._real_input(number, sample, tensors) for number, sample in enumerate(samples, 1)]
            label, sizes, tensors = real[0] if real else ("the example input", sizes, tensors)
            with eager(self.module, self.arguments, self.settings.seed) as reference:
                random_state = torch.get_rng_state()
                try:
                    outputs = reference(tensors) or {}
                except ModelError as error:
                    if is_last:
                        raise rejection(error.error, self.module, self.name, tensors) from error
                    continue
                if has_nan(outputs) and not is_last:
                    continue
                draws = not torch.equal(random_state, torch.get_rng_state())
                example = Trial(label, sizes, tensors, outputs)
                try:
                    others = [Trial(*given, reference(given[2]) or {}) for given in real[1:]]
                except ModelError as error:
                    raise ConversionError(f"{self.name} fails on the calibration data: {error}") from error
                settings = dataclasses.replace(self.settings, trials=0) if others else self.settings
                near = bool(self.marks and self.marks.shared_scales)  # calibrated
                fresh, self.notices = fresh_trials(reference, example, self.leaves, self.interface, settings, near)
                self.trials, self.real = [example, *others, *fresh], len(real)
                if self.branches:
                    self._seek_other_ways(self.branches, reference, near)
            self.ranked = reference.hints.ranked
            break
        if self.marks:
            usual = [example, *others, *fresh]
            self.marks = own_rounding.marks_for(self.marks, self.module, self.arguments, self.settings.seed, usual)
        self.paths = self._match_outputs(example.outputs)
        self.want = [self._named(trial.outputs) for trial in self.trials]
        self.also_right = [[] for _ in self.trials]
        if draws and not self.signature.is_recorded:
            for want, again in zip(self.want, self._replay(seed=self.settings.seed + 1), strict=False):
                self.random |= {name for name in again if not torch.equal(want[name], again[name])}

    def _seek_other_ways(self, branches: Branches, reference: Reference, near: bool) -> None:
        """Among further real inputs, and then, unless they must stay `near` to those, among made-up ones."""
        example, seed = self.trials[0], self.settings.seed
        numbered = enumerate(self.job.spare_samples, self.real + 1)
        spare = [Candidate(*self._real_input(number, sample, example.inputs)) for number, sample in numbered]
        spare = [one for one in spare if not any(all(map(torch.equal, one.inputs, x.inputs)) for x in self.trials)]
        far = far_inputs(example, self.leaves, self.interface, reference.hints.table_rows, branches.thresholds(), seed)
        candidates = itertools.chain(spare, () if near else far) if self.settings.trials else ()
        try:
            self.search = seek(branches, reference, self.trials, self.leaves, candidates)
        except ConversionError as error:
            self.notices.append(f"The ways through the file could not be followed: {error.summary}.")
            return
        real = {one.label for one in spare}
        self.far = {i for i, one in enumerate(self.search.trials, len(self.trials)) if one.label not in real}
        self.real += len(self.search.trials) - len(self.far)
        self.trials += self.search.trials

    def run_file(self) -> None:
        """In an interpreter of its own, so that the model's state is neither used nor changed."""
        label = "loading"
        try:
            session = self.job.file.new_session()
            self.job.prelude(session)
            for trial in self.trials:
                label = trial.label
                self.got.append(self.signature.run_tensors(session, trial.feed(self.leaves)))
            label = "closing"  # a corrupted heap often shows only when it is freed
            session.close()
        except ConversionError as error:
            self.failures.append(f"On {label}: {error}")

    def allow_for_ties_and_rounding(self) -> None:
        """Only a difference pays for these further runs of the source."""
        self.wrong = [self._count_wrong(i, self.want[i]) for i in range(len(self.got))]
        if not any(self.wrong):
            return
        for name in (name for name, x in self.want[0].items() if x.is_floating_point()):
            self.usual[name] = statistics.median_low(tolerance.typical(want[name]) for want in self.want)
        self.wrong = [count and self._count_wrong(i, self.want[i]) for i, count in enumerate(self.wrong)]
        for probing in (False, True)[: 1 + bool(self.ranked)]:
            for i, outputs in enumerate(self._replay(ties=True, probing=probing) if any(self.wrong) else ()):
                # Outputs agree with one order of ties or the other as a whole.
                if self.wrong[i] and (count := self._count_wrong(i, outputs)) < self.wrong[i]:
                    self.want[i], self.wrong[i] = outputs, count
        self.allow_for_flips()
        for pair in range(1, JITTERED_PAIRS + 1):
            before = sum(self.wrong)
            if not before or self.settings.atol is not None:
                return
            for jitter in (pair, -pair):
                for i, outputs in enumerate(self._replay(ties=True, jitter=jitter)):
                    if _shapes(self.want[i]) != _shapes(self.got[i]) == _shapes(outputs):
                        self.want[i] = outputs  # a value on a threshold changed how many rows there are
                    elif self.wrong[i] and _shapes(self.want[i]) == _shapes(outputs):
                        self.also_right[i].append(outputs)
            self.wrong = [count and self._count_wrong(i, self.want[i]) for i, count in enumerate(self.wrong)]
            if sum(self.wrong) > max(before / 2, FEW):
                return  # rounding would have explained most of them

    def allow_for_flips(self) -> None:
        if not (self.branches and self.got) or self.settings.atol is not None:
            return
        names, marks = [name for name in self.paths if name not in self.random], self.marks
        floats = [name for name in names if self.want[0][name].is_floating_point()]

        def differs() -> bool:
            if marks is None:
                return any(self._count_wrong(i, self.want[i]) for i, count in enumerate(self.wrong) if count)
            groups = [self._usual_trials(), *([i] for i in self.far if i < len(self.got))]
            judgements = (one for group in groups for one in self._judged(group, marks).values())
            return any(one.fault or (one.doubt and one.outliers) for one in judgements)

        rounding = snr.rounding_of(*self.job.file.quantized_types) or JITTER**2
        compared = floats or names if marks else names
        self.flips = follow_flips(self.got, self.want, compared, rounding, lambda by: self._replay(moved=by), differs)
        self.wrong = [count and self._count_wrong(i, self.want[i]) for i, count in enumerate(self.wrong)]
        if marks and self.flips.flipped:
            self.notices.append(_FLIPPED.format(labels=self._labels(self.flips.flipped)))
        if marks and marks.warns:
            self._leave_out_unstable(marks)

    def _leave_out_unstable(self, marks: snr.Marks) -> None:
        """Where several decisions hang on rounding, no run of PyTorch may flip just those that the file does."""

        def fails(chosen: Sequence[int]) -> bool:
            return any(one.fault for one in self._judged(chosen, marks).values())

        usual = self._usual_trials()
        unstable = {i for i in usual if i in self.flips.unstable and fails([i])}
        if unstable and 2 * len(unstable) < len(usual) and fails(usual):
            self.left_out = unstable
            self.notices.append(_UNSTABLE.format(labels=self._labels(unstable)))

    def _labels(self, chosen: set[int]) -> str:
        return " and ".join(self.trials[i].label for i in sorted(chosen))

    def report(self) -> Report:
        outputs = self._by_ratio(self.marks) if self.marks and self.got else {}
        outputs = {name: outputs.get(name) or self._report_on(name) for name in (self.paths if self.got else ())}
        wrong = list(itertools.compress(self.trials, self.wrong))
        if wrong and all(1 in trial.sizes.values() for trial in wrong) and len(wrong) < len(self.got):
            self.notices.append(_SIZE_ONE_HINT)
        sizes = list({tuple(trial.sizes.items()): trial.sizes for trial in self.trials if trial.sizes}.values())
        figures = list(outputs.values()), len(self.got), sizes
        least = self.marks.least if self.marks else None
        uneven = any(t.label in self.outliers for t in self.trials if 1 in t.sizes.values())
        ways = self._ways()
        return Report(*figures, self.failures, self.notices, least, real_inputs=self.real, ways=ways, uneven=uneven)

    def _ways(self) -> Ways | None:
        if not (self.branches and self.search):
            return None
        compared = (taken for i, taken in enumerate(self.search.taken[: len(self.got)]) if i not in self.left_out)
        ways = self.branches.report(set().union(*compared), self.search.tried)
        if len(self.got) == len(self.trials):
            self.notices += ways.notices(_SEEK_WITH_DATA if self.marks and self.marks.shared_scales else _SEEK_BY_HAND)
        return ways

    def with_layers(self, report: Report) -> Report:
        """Only a difference, or a request, pays for looking inside. The verdict stands even if that is impossible."""
        names = [output.name for output in report.outputs if output.status == "mismatch"]
        if not (names or (self.settings.by_layer and self.got)):
            return report
        try:
            i, wrong = self._trial_to_examine(names)
            ran = self.job, self.module, self.arguments, self.leaves, self.paths, self.trials[: i + 1]
            divergence, layers = examine(Case(*ran, {name: self.got[i][name] for name in wrong}))
        except (ConversionError, ModelError, MemoryError) as error:
            reason = error.summary if isinstance(error, ConversionError) else gist(getattr(error, "error", error))
            if names:
                return dataclasses.replace(report, divergence=Divergence(f"The fault cannot be located: {reason}."))
            return dataclasses.replace(report, notices=[*report.notices, f"The layers were not compared: {reason}."])
        return dataclasses.replace(report, divergence=divergence, layers=layers)

    def _trial_to_examine(self, names: list[str]) -> tuple[int, list[str]]:
        """The first that failed, or in a quantized file the first that is about the worst; and its wrong outputs."""
        if not names:
            return 0, []
        if self.marks is None:
            i = next(i for i, count in enumerate(self.wrong) if count)
            return i, [name for name in names if self._count_wrong(i, {name: self.want[i][name]})]
        pairs = zip(self.got, self.want, strict=False)
        errors = [max(error_of(got[name], want[name]) for name in names) for got, want in pairs]
        return next(i for i, error in enumerate(errors) if error >= max(errors) / 2), names

    def _real_input(
        self, number: int, sample: Sequence[Tensor], like: list[Tensor]
    ) -> tuple[str, dict[str, int], list[Tensor]]:
        named = {leaf.name: x for leaf, x in zip(self.interface.inputs.tensors, sample, strict=True)}
        sizes = self.interface.sizes_of({name: tuple(x.shape) for name, x in named.items()})
        tensors = [named[leaf.name].to(x.dtype) for leaf, x in zip(self.leaves, like, strict=True)]
        return f"real input {number}", sizes, tensors

    def _match_inputs(self) -> tuple[list[Tree], dict[str, int], list[Tensor]]:
        """For the example's tensors: the file's input that each is, the dynamic sizes, and the tensors themselves."""
        args, kwargs = self.arguments
        names = [*parameter_names(self.source, len(args)), *map(str, range(len(args)))][: len(args)]
        given = pytrees.by_path(dict(zip(names, args, strict=True)) | kwargs)
        tensors = {path: x.detach().cpu().contiguous() for path, x in given.items() if isinstance(x, Tensor)}
        by_name = {leaf.name: leaf for leaf in self.interface.inputs.tensors}
        if len(tensors) != len(by_name):
            raise ConversionError(f"{len(tensors)} example tensors were given, but the file is {self.signature}")
        leaves = [by_name[name] for name in _pair(pytrees.input_names(tensors), list(by_name))]
        values = list(tensors.values())
        if self.interface.sizes and any(not x.numel() for x in values):  # dynamic sizes start at 1
            examples = {size.name: size.example for size in self.interface.sizes}
            values = [inputs.resized(x, shape_at(leaf, examples)) for leaf, x in zip(leaves, values, strict=True)]
        sizes = self.interface.sizes_of({leaf.name: tuple(x.shape) for leaf, x in zip(leaves, values, strict=True)})
        return leaves, sizes, values

    def _match_outputs(self, outputs: Mapping[KeyPath, Any]) -> dict[str, KeyPath]:
        """Where each of the file's outputs is among the source's."""
        numbers = {path for path, leaf in self.interface.outputs.leaves() if leaf.kind == "number"}
        paths = [path for path, x in outputs.items() if isinstance(x, Tensor) or path in numbers]
        names = [spec.name for spec in self.signature.outputs]
        if len(paths) != len(names):
            self.failures.append(f"{self.name} returns {len(paths)} tensors, but the file is {self.signature}.")
            return {}
        return dict(zip(_pair(pytrees.output_names(paths), names), paths, strict=True))

    def _named(self, outputs: Mapping[KeyPath, Any]) -> Outputs:
        absent = torch.empty(0)  # the source may return something else at another size
        values = {name: outputs.get(path) for name, path in self.paths.items()}
        return {name: absent if value is None else torch.as_tensor(value) for name, value in values.items()}

    def _replay(
        self,
        seed: int | None = None,
        ties: bool = False,
        jitter: int = 0,
        probing: bool = False,
        moved: Jitter | None = None,
    ) -> list[Outputs]:
        """The trials once more from the initial state, as far as the source accepts them.

        `moved` errs on weights and inputs alone, and by any amount.
        """
        results, seed = [], self.settings.seed if seed is None else seed
        trials = self.trials[: len(self.got) if ties else None]
        insides = insides_of(self.job, self.leaves, trials) if probing else itertools.repeat(None)
        with eager(self.module, self.arguments, seed, jitter) as reference, contextlib.suppress(ModelError):
            if moved:
                replace_tensors(self.module, moved.moved, parameters=True)
            for i, (trial, inside) in enumerate(zip(trials, insides, strict=False)):
                with TiesAsIn(list(self.got[i].values()), inside) if ties else contextlib.nullcontext():
                    outputs = reference([moved.moved(x) if moved else x for x in trial.inputs]) or {}
                results.append(self._named(outputs))
        return results

    def _differing(self, i: int, name: str, want: Tensor) -> Tensor | str:
        """A mask of the wrong elements, or how the tensors cannot be compared."""
        got = self.got[i][name]
        if got.shape != want.shape:
            return f"has shape {list(got.shape)} for PyTorch's {list(want.shape)}"
        if not tolerance.same_kind(got, want):
            return f"is {dtype_name(got.dtype)} for PyTorch's {dtype_name(want.dtype)}"
        others, usual = [other[name] for other in self.also_right[i]], self.usual.get(name, 0)
        return tolerance.differing(got, want, self.settings, others, usual)

    def _count_wrong(self, i: int, want: Outputs) -> int:
        verdicts = [self._differing(i, name, x) for name, x in want.items() if name not in self.random]
        return sum(1 if isinstance(wrong, str) else int(wrong.sum()) for wrong in verdicts)

    def _report_on(self, name: str) -> OutputReport:
        if name in self.random:
            self.notices.append(f"Output {name} is random, so its values were not compared.")
            return OutputReport(name, "random")
        figures, faults = [], []
        for i, trial in enumerate(self.trials[: len(self.got)]):
            got, want = self.got[i][name], self.want[i][name]
            wrong = self._differing(i, name, want) if self.wrong[i] else torch.tensor(False)
            if isinstance(wrong, str):
                faults.append(f"On {trial.label}, {name} {wrong}.")
                continue
            figures.append(tolerance.errors(got, want))
            if wrong.any():
                at = tuple(wrong.nonzero()[0].tolist()[: want.dim()])
                faults.append(
                    f"On {trial.label}, {name} differs in {int(wrong.sum())} of {wrong.numel()} values: "
                    f"at {list(at)} the file gives {got[at].item():.7g} for PyTorch's {want[at].item():.7g}."
                )
        status: Status = "mismatch" if faults else "match"
        self.failures += faults[:1]
        if not faults and (reason := self._why_uninformative(name)):
            self.notices.append(_SHOWS_NOTHING.format(name=name, reason=reason))
            status = "inconclusive"
        if not figures:
            return OutputReport(name, status)
        absolute, relative = max(f.absolute for f in figures), max(f.relative for f in figures)
        return OutputReport(name, status, absolute, relative, min(f.snr_db for f in figures))

    def _by_ratio(self, marks: snr.Marks) -> dict[str, OutputReport]:
        """Rounding may change which indices win while their scores agree, so beside floats those only get a notice."""
        judgements, reports = self._judged(self._usual_trials(), marks), {}
        for i in sorted(self.far.intersection(range(len(self.got)))):
            judgements |= {name: one for name, one in self._far_faults(i, marks).items() if not judgements[name].fault}
        has_floats = any(one.report.snr_db is not None for one in judgements.values())
        if self.job.answers_pass:
            judgements = self._overruled(judgements)
        for name, one in judgements.items():
            reports[name] = one.report
            minor = has_floats and one.report.snr_db is None and one.report.agreement is not None
            self.outliers.update(one.outliers)
            if one.fault and not minor:
                self.failures += [one.fault] * (one.fault not in self.failures)
            elif reason := one.fault or self._why_uninformative(name):
                why = _SHOWS_NOTHING.format(name=name, reason=reason)
                self.notices.append(f"{one.fault} The float outputs decide." if one.fault else why)
                reports[name] = dataclasses.replace(one.report, status="inconclusive")
            elif one.doubt and not minor:
                self.notices.append(one.doubt)
        self.failures += [snr.ADVICE] * any(one.status == "mismatch" for one in reports.values())
        return reports

    def _overruled(self, judgements: Mapping[str, snr.Judgement]) -> dict[str, snr.Judgement]:
        """A ratio says little of probabilities, or of reordered boxes. Wrong shapes and NaN stay faults."""
        pairs = list(zip(self.got, self.want, strict=False))
        nans = {name for got, want in pairs for name in want if got[name].isnan().any() > want[name].isnan().any()}
        kept = {name: one for name, one in judgements.items() if one.malformed or name in nans}
        if names := [name for name, one in judgements.items() if one.fault and name not in kept]:
            self.notices.append(_OVERRULED.format(names=", ".join(names)))
        return {
            name: kept.get(name)
            or snr.Judgement(
                dataclasses.replace(one.report, status="match") if one.fault else one.report, outliers=one.outliers
            )
            for name, one in judgements.items()
        }

    def _usual_trials(self) -> list[int]:
        return [i for i in range(len(self.got)) if i not in self.far | self.left_out]

    def _judged(self, chosen: Sequence[int], marks: snr.Marks) -> dict[str, snr.Judgement]:
        by_name = {leaf.name: leaf.shape for leaf in self.interface.outputs.tensors}
        shapes = {name: by_name[name] for name in self.paths if name not in self.random}
        trials = [(self.trials[i].label, self.got[i], self.want[i]) for i in chosen]
        made_up = not self.real or not self.far.isdisjoint(chosen)
        if pairing := self.job.pairing:
            trials, shapes = [(label, *pairing(*both)) for label, *both in trials], dict.fromkeys(shapes, ())
        return judge_quantized(trials, shapes, self.ranked, dataclasses.replace(marks, made_up=made_up))

    def _far_faults(self, i: int, marks: snr.Marks) -> dict[str, snr.Judgement]:
        """A sound file may fare badly far from real data, so there only a result with no likeness at all is a fault."""
        faults = {name: one for name, one in self._judged([i], marks).items() if one.fault}
        if faults and marks.warns:
            lenient = {} if i in self.flips.unstable else self._judged([i], dataclasses.replace(marks, least=0))
            excused = [name for name in faults if name not in lenient or not lenient[name].fault]
            self.notices += [f"{faults.pop(name).fault} {_FAR}" for name in excused]
        return faults

    def _why_uninformative(self, name: str) -> str | None:
        answers = [want[name] for want in self.want]
        rows = [(x if x.is_floating_point() or x.is_complex() else x.long()).flatten() for x in answers if x.numel()]

        def everywhere(holds: Callable[[Tensor], Tensor]) -> bool:
            return all(holds(row).all() for row in rows)

        if not rows:
            return "empty"
        if everywhere(torch.isnan):
            return "all NaN"
        if everywhere(torch.logical_not):
            return "all zero"
        lengths = (n for x in self.want[0].values() for n in x.shape if n > 1)
        if answers[0].numel() == 1 and any(everywhere(functools.partial(torch.eq, other=n)) for n in lengths):
            return None  # the count of a table whose rows are all in use
        if sum(map(len, rows)) > 1 and everywhere(rows[0][0].eq):
            return "constant"
        first, *others = (trial.inputs for trial in self.trials)
        varied = any(not all(map(torch.equal, first, other)) for other in others)
        return "constant" if varied and all(torch.equal(x, answers[0]) for x in answers) else None


def _pair(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    """For each of the source's names, the file's: the same where it has it, and otherwise the next in order."""
    rest = iter(name for name in theirs if name not in ours)
    return [name if name in theirs else next(rest) for name in ours]


def _shapes(outputs: Outputs) -> dict[str, torch.Size]:
    return {name: x.shape for name, x in outputs.items()}
