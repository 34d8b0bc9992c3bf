"""The stages of a conversion in order, for every kind of model. The library and the command line both run them here."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from torch2tfl import generation, lowering, quantize, sources, tasks, verification
from torch2tfl.capture import Arguments, Captured, as_exportables, capture, example_tensors, title_of
from torch2tfl.errors import ConversionError, Problem, cannot_convert, counted, problems_of
from torch2tfl.fileformat import associated_files, metadata
from torch2tfl.fileformat.reader import Operator, read_file
from torch2tfl.generation import Generator, WholeModel
from torch2tfl.ir import Graph, Origin
from torch2tfl.model import Model, file_of
from torch2tfl.ops import tfl
from torch2tfl.options import FLOAT, SPEED, Calibration, Options, Quantization, Task, VerifyOptions
from torch2tfl.passes import optimise
from torch2tfl.pytorch import plain_settings
from torch2tfl.quantize import is_quantized
from torch2tfl.results import (
    Findings,
    Mismatch,
    Outcome,
    Report,
    SignatureSpec,
    Summary,
    TryOut,
    Verdict,
    cost_of_speed,
)
from torch2tfl.runtime import ModelFile
from torch2tfl.serialize import NamedGraph, write
from torch2tfl.sources.source import Source
from torch2tfl.targets import Consequence, Runtime, Target, choose, clients
from torch2tfl.tasks.ultralytics import is_ultralytics
from torch2tfl.transforms import run_passes
from torch2tfl.verification import Background

FEW_SAMPLES = 4
WHOLE = "the whole model"  # goes through the stages beside the signatures, until it has calibrated them

Progress = Callable[[str, int, int], None]  # what is being done; and how many are done of how many, or zeros


@dataclass(frozen=True)
class Conversion:
    """A model that may not match its source: look at the outcome, or call `refuse_mismatch`."""

    name: str
    model: Model
    outcome: Outcome

    def refuse_mismatch(self) -> None:
        if (report := self.outcome.verification) is not None and not report:
            file_of(self.model).remove()
            raise Mismatch(self.name, replace(report, notices=self.outcome.all_notices))


@plain_settings()
def convert(source: Source, options: Options, progress: Progress = lambda *_: None) -> Conversion:
    run = _Run(source, options, progress, persevere=False)
    file, subject = run.build(), run.subject
    if refused := run.against(Consequence.REFUSAL):
        file.remove()
        raise ConversionError(f"{subject.name} cannot run on {refused[0].title}", refused[0].rejected)
    report, size = None, file.path.stat().st_size
    if settings := options.verification:
        settings = replace(settings, budget=options.quantization.min_snr if options.quantization else None)
        with run.stage("verify"):
            known = replace(run.background, origins=run.origins)
            report = verification.in_each_precision(file, lambda x: subject.judge(x, settings, known), settings.budget)
            # Without rounding, a fault shows for what it is. A model that came quantized has no such form.
            if report.uneven and not any(map(is_quantized, run.floats.values())):
                unrounded = subject.judge(run.in_float(), VerifyOptions(trials=0, seed=settings.seed), Background())
                report = report if unrounded else unrounded
    model = Model(file, run.output_specs)
    if summary := run.summary:
        model.summary = "\n".join([summary.heading(size), *([str(report)] if report else []), *summary.lines(True)])
    verdicts = list(run.verdicts.values())
    notices = run.notices + [one.rejections_text() for one in run.against(Consequence.FALLBACK)]
    notices += [one.warnings_text() for one in verdicts if one.warnings]
    specs = {key: SignatureSpec(one.inputs, one.outputs) for key, one in file.signatures.items()}
    outcome = Outcome("", size, report, notices, specs, summary, verdicts, run.seconds, dict(run.counts.most_common()))
    return Conversion(subject.name, model, outcome)


@plain_settings()
def check(source: Source, options: Options, progress: Progress = lambda *_: None) -> Findings:
    run = _Run(source, options, progress, persevere=True)
    try:
        run.build().remove()
    except ConversionError as error:
        run.problems += problems_of(error)
    except Exception:  # what is left of a model with problems may be a graph that no stage expects
        if not run.problems:
            raise
        run.notices.append("The check stopped early. Run it again once these are fixed.")
    run.notices += ["\n".join(run.summary.auto.lines())] if run.summary and run.summary.auto else []
    rejected = [one for verdict in run.against(Consequence.REFUSAL, Consequence.FALLBACK) for one in verdict.rejected]
    return Findings(run.problems + rejected, list(run.verdicts.values()), run.notices)


@plain_settings()
def verify(
    source: Source, file: ModelFile, settings: VerifyOptions, calibration: Calibration = None, task: Task | None = None
) -> Report:
    recorded = tasks.task_in(file.path)
    source, calibration = sources.to_verify(source, calibration, file, task, recorded)
    judged = functools.partial(verification.in_each_precision, file)
    if isinstance(model := source.model, Generator):
        if (key := model.judged_on) not in file.signatures or calibration is None:
            return judged(lambda x: model.verify(x, settings))
        own = quantize.per_signature(calibration, list(file.signatures))[key]
        with sources.divided(own, None, {key: file.signatures[key].interface}, False, ()) as data:
            return judged(lambda x: model.verify_on(x, settings, data.background.samples[key]))
    subject = _subject(source)
    interfaces = {key: one.interface for key, one in verification.matched(subject.exportables(False), file).items()}
    # Only a file that was made for this task has the inputs and outputs that its answers are read from.
    judging = source.task if type(source.task) is type(recorded) else None
    with sources.divided(calibration, judging, interfaces, False, interfaces if file.has_branches else ()) as data:
        return judged(lambda x: subject.judge(x, settings, data.background))


@dataclass(frozen=True)
class _Subject:
    """What is exported, and apart from it the eager reference that judges the file."""

    name: str
    exportables: Callable[[bool], Mapping[str, Any]]  # by signature; given whether sizes had better be static
    judge: Callable[[ModelFile, VerifyOptions, Background], Report]
    example: Arguments = ((), {})
    dynamic_shapes: Any = None
    whole: Callable[[], WholeModel | None] = lambda: None


def _subject(source: Source) -> _Subject:
    if isinstance(model := source.model, Generator):
        key = model.judged_on or ""
        return _Subject(
            model.name,
            model.programs,
            lambda file, how, known: model.verify_on(file, how, known.samples.get(key, ())),
            whole=model.whole,
        )
    example = source.args, source.kwargs
    found = as_exportables(source.model, any(example))

    def judge(file: ModelFile, settings: VerifyOptions, known: Background) -> Report:
        pairing = source.task.pairing() if source.task else None
        return verification.verify_signatures(found, example, file, settings, known, pairing)

    return _Subject(title_of(found), lambda static: found, judge, example, source.dynamic_shapes)


class _Run:
    """From a source to a file. With `persevere`, a stage's refusal is noted, and the rest of the model goes on."""

    def __init__(self, source: Source, options: Options, progress: Progress, persevere: bool) -> None:
        if options.task or is_ultralytics(source.model):  # any other model is converted as it is
            source, options = sources.to_convert(source, options)
        self.task, self.files = source.task, source.files
        integer_only = bool(options.quantization and options.quantization.integer_only)
        self.subject = _subject(source)
        self.apart = source.model.apart if isinstance(source.model, Generator) else ()
        self.float16 = bool(options.quantization and options.quantization.fp16_arithmetic)
        self.target = choose(options.target, options.min_runtime, integer_only, self.float16)
        self.options, self.progress, self.persevere = options, progress, persevere
        self.seconds: dict[str, float] = {}
        self.problems: list[Problem] = []
        self.notices = list(source.notices)
        self.counts: Counter[str] = Counter()
        self.background = Background()
        self.summary: Summary | None = None
        self.added_bytes: int | None = None  # to the float graphs, for the sake of speed
        self.verdicts: dict[Runtime, Verdict] = {}

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.progress(name, 0, 0)
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start

    def against(self, *consequences: Consequence) -> list[Verdict]:
        """The verdicts that reject something, with one of these consequences."""
        return [one for runtime, one in self.verdicts.items() if runtime.consequence in consequences and one.rejected]

    def build(self) -> ModelFile:
        subject, target, quantization = self.subject, self.target, self.options.quantization
        for mode in quantization.modes if quantization and not target.kernels.blockwise else ():
            hint = f"{mode.name} crashes {target.devices[0].title}. Use dynamic-int8 or fp16."
            self._refuse([Problem("", hint)] * mode.blockwise)
        with self.stage("capture"):
            whole = subject.whole() if _calibrates(quantization) else None
            static = self.options.target != "cpu" or self.options.min_runtime is not None
            found = {**subject.exportables(static), **({WHOLE: whole.program} if whole else {})}.items()
            self.exportables = {key: one.program if isinstance(one, Captured) else one for key, one in found}
            shapes = subject.dynamic_shapes if self.options.dynamic_shapes is None else self.options.dynamic_shapes
            captured = {key: x if isinstance(x, Captured) else capture(x, *subject.example, shapes) for key, x in found}
            self.output_specs = {key: one.program.call_spec.out_spec for key, one in captured.items()}
            interfaces = {key: one.interface for key, one in captured.items()}
            self.interfaces = lowering.with_channels_last(interfaces, self.options.channels_last)
        with self.stage("lower"):
            self.lowered = self._lowered(captured)
        with self.stage("optimise"):
            self.floats = floats = self._optimised_for(quantization)
        with self.stage("quantize") if quantization else contextlib.nullcontext():
            stand_in = self._stand_in(whole, floats.pop(WHOLE)) if whole else None
            graphs = floats if self.problems else self._quantized(floats, stand_in)
        if self.options.optimize:
            in_float = not quantization or bool(self.summary and self.summary.mode == FLOAT.name)
            self.notices.append(cost_of_speed(self.added_bytes if in_float else None))
        if self.summary and len(graphs) > 1:
            captured.pop(WHOLE, None)
            self.summary = replace(self.summary, float_bytes=lowering.weight_bytes(captured))
        if self.task and self.task.medium is tasks.PICTURES:
            graphs = {key: lowering.with_exact_pixels(one, self.interfaces[key]) for key, one in graphs.items()}
        with self.stage("serialize"):
            records = tasks.records_of(self.task, subject.name) if self.task else {}
            records |= {metadata.PRECISION_KEY: metadata.FLOAT16_PERMISSION} if self.float16 else {}
            parts = {key: _write({key: graphs[key]}, self.interfaces, target) for key in self.apart}
            held = {generation.part_name(key): part.path.read_bytes() for key, (part, _) in parts.items()}
            files = {**self.files, **held}
            graphs = {key: graph for key, graph in graphs.items() if key not in parts}
            file, self.origins = _write(graphs, self.interfaces, target, records=records, files=files)
        with self.stage("check the target") if target.devices else contextlib.nullcontext():
            self._judge_limits([(file, self.origins), *parts.values()], floats)
        return file

    def in_float(self) -> ModelFile:
        """The file that `build` would have written without quantization."""
        return _write(self.floats, self.interfaces, self.target)[0]

    def _refuse(self, problems: list[Problem], cause: Exception | None = None) -> None:
        if problems and not self.persevere:
            raise cannot_convert(self.subject.name, problems) from cause
        self.problems += problems

    def _lowered(self, captured: Mapping[str, Captured]) -> dict[str, Graph]:
        lowered = lowering.lower_signatures(captured)
        causes = (one.first_cause for one in lowered.values() if one.first_cause)
        self._refuse([problem for one in lowered.values() for problem in one.problems], next(causes, None))
        for key, one in lowered.items():
            interface = self.interfaces[key]
            random = tuple(interface.outputs.tensors[position].name for position in one.random_outputs)
            self.interfaces[key] = replace(interface, random_outputs=random)
            self.notices += [notice for notice in captured[key].notices + one.notices if notice not in self.notices]
            self.counts += one.counts
        return {key: lowering.transposed_at_boundary(one.graph, self.interfaces[key]) for key, one in lowered.items()}

    def _stand_in(self, whole: WholeModel, graph: Graph) -> quantize.StandIn:
        self.notices += whole.notices
        del self.output_specs[WHOLE]
        host = quantize.Host(functools.partial(_runner, interface=self.interfaces.pop(WHOLE)), self.progress, [])
        return quantize.StandIn(graph, whole.samples, whole.held_out, host)

    def _quantized(self, graphs: dict[str, Graph], stand_in: quantize.StandIn | None) -> dict[str, Graph]:
        task, asked, samples, hosts = self.task, self.options.quantization, {}, {}
        if not (asked or self.options.calibration is not None or any(map(is_quantized, graphs.values()))):
            return graphs
        calibrates = _calibrates(asked)
        only_verifies = not (asked or self.persevere) and bool(self.options.verification)
        branching = [key for key, graph in graphs.items() if any(node.op is tfl.if_ for node in graph.walk())]
        try:
            if stand_in and asked:
                graphs, self.summary = quantize.quantize_through(stand_in, graphs, asked, self.target.kernels)
                return graphs
            with sources.divided(
                self.options.calibration, task, self.interfaces, calibrates, branching, self.progress
            ) as data:
                self.background = data.background
                few = [notice for given in data.calibration.values() for notice in _on_few_samples(given, asked)]
                self.notices += few or data.notices
                for key, given in data.calibration.items():
                    interface = self.interfaces[key]
                    fitted = functools.partial(lowering.as_graph_takes, interface=interface, graph=graphs[key])
                    samples[key] = given.mapped(fitted) if given and not only_verifies else None
                    random = [i for i, y in enumerate(interface.outputs.tensors) if y.name in interface.random_outputs]
                    load = functools.partial(_runner, interface=interface)
                    facts = random, bool(task and task.float_outputs), bool(task)
                    hosts[key] = quantize.Host(load, self.progress, *facts, self._try_out, self._optimised_for)
                graphs, self.summary = quantize.quantize(graphs, asked, self.target.kernels, samples, hosts)
        except ConversionError as error:
            if not self.persevere:
                raise
            self.problems += problems_of(error)
        return graphs

    def _optimised_for(self, quantization: Quantization | None) -> dict[str, Graph]:
        target = self.target
        optimised = optimise(self.lowered, target.xnnpack, quantization, self.options.optimize == SPEED, target.streams)
        self.added_bytes = self.added_bytes if quantization else optimised.added_bytes
        fitting = target.before_fitting + target.before_quantization
        return {key: run_passes(fitting, graph) for key, graph in optimised.graphs.items()}

    def _try_out(self, graph: Graph) -> TryOut:
        file, _ = _write(dict.fromkeys(self.interfaces, graph), self.interfaces, self.target)
        return verification.try_out(file, self.target.runtimes, self.exportables, self.subject.example, self.background)

    def _judge_limits(self, files: Sequence[tuple[ModelFile, list[list[Origin]]]], floats: Mapping[str, Graph]) -> None:
        """The first file holds any others, and a verdict is on them all."""

        def locate(origins: list[list[Origin]], operator: Operator, hint: str) -> Problem:
            problem = origins[operator.subgraph][operator.index].problem(hint)
            return replace(problem, operator=problem.operator or operator.name)

        (written, place), *parts = [(read_file(one.path), functools.partial(locate, at)) for one, at in files]
        if self.target.clients and not self.problems:
            for key, graph in floats.items():
                self.notices += clients.lost_rows(graph, [leaf.name for leaf in self.interfaces[key].outputs.tensors])
            self.notices += clients.missing_dtypes(written)
            self.notices += clients.nested_graphs(written)
        verdicts = {runtime: runtime.verdict(written, place) for runtime in self.target.runtimes}
        for (runtime, verdict), part in itertools.product(verdicts.items(), parts):
            further = runtime.verdict(*part)
            verdict.rejected.extend(further.rejected)
            verdict.warnings.extend(further.warnings)
        self.verdicts = {runtime: verdicts.pop(runtime) for runtime in self.target.devices}
        self._refuse([problem for verdict in verdicts.values() for problem in verdict.rejected])
        for key, graph in () if self.problems or not self.target.lints else floats.items():
            given = self.background.samples.get(key) or example_tensors(self.exportables[key], *self.subject.example)
            examples = [lowering.as_graph_takes(one, self.interfaces[key], graph) for one in given]
            warnings = next(iter(self.verdicts.values())).warnings
            warnings.extend(one for lint in self.target.lints for one in lint(graph, examples) if one not in warnings)


def _calibrates(asked: Quantization | None) -> bool:
    return bool(asked and (asked.min_snr or asked.is_auto or any(mode.bits for mode in asked.modes)))


def _on_few_samples(samples: quantize.Samples | None, quantization: Quantization | None) -> list[str]:
    if not (samples and len(samples) < FEW_SAMPLES and quantization and any(x.integer for x in quantization.modes)):
        return []
    count = counted(len(samples), "sample")
    return [
        f"The ranges are calibrated and verified on only {count}, so other inputs may be clipped. Give a few dozen."
    ]


def _runner(graph: Graph, interface: metadata.Interface) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """The graph as a file in the interpreter, from flat inputs to flat outputs, both as the graph has them."""
    key = metadata.DEFAULT_SIGNATURE
    file, _ = _write({key: graph}, {key: interface}, choose(), recorded=False)
    names = [leaf.name for leaf in interface.inputs.tensors]

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        results = file.signatures[key].run_tensors(file.session, dict(zip(names, inputs, strict=True)))
        return [results[name] for name in _names(interface.outputs, len(graph.outputs) - len(graph.state))]

    return run


def _write(
    graphs: Mapping[str, Graph],
    interfaces: Mapping[str, metadata.Interface],
    target: Target,
    recorded: bool = True,
    records: Mapping[str, bytes] = {},
    files: Mapping[str, bytes] = {},
) -> tuple[ModelFile, list[list[Origin]]]:
    def signature(graph: Graph, interface: metadata.Interface) -> NamedGraph:
        graph = run_passes(target.after_quantization + target.before_writing, graph)
        inputs = _names(interface.inputs, len(graph.inputs) - len(graph.state))
        return NamedGraph(graph, inputs, _names(interface.outputs, len(graph.outputs) - len(graph.state)))

    entries = {key: signature(graph, interfaces[key]) for key, graph in graphs.items()}
    records = {
        **({metadata.KEY: metadata.encode({key: interfaces[key] for key in graphs})} if recorded else {}),
        **records,
    }
    records |= {} if target.optimised_kernels else {metadata.KERNELS_KEY: b"reference"}
    try:
        file = ModelFile()
        with file.path.open("w+b") as stream:
            origins = write(stream, entries, records)
            associated_files.append(stream, files)
        return file, origins
    except OSError as error:
        folder, reason = tempfile.gettempdir(), error.strerror or error
        raise ConversionError(f"cannot write to {folder}: {reason}. Set TMPDIR to use another.") from error


def _names(tree: metadata.Tree, count: int) -> list[str]:
    """A graph that is only checked or measured may have further inputs and outputs, as where its failed nodes were."""
    names = [leaf.name for leaf in tree.tensors]
    return names + [f"loose {position}" for position in range(len(names), count)]
