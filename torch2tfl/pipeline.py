"""The stages of a conversion, in order."""

import contextlib
import dataclasses
import functools
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch2tfl import boundary, metadata, progress, signatures
from torch2tfl.capture import Source, as_arguments, capture, example_tensors
from torch2tfl.errors import ConversionError, Problem, cannot_convert
from torch2tfl.findings import Findings, binding, notices_of
from torch2tfl.model import Model, OwnedFile
from torch2tfl.ops.graph import Graph, Origin
from torch2tfl.passes import optimise
from torch2tfl.quantize import Quantization, Summary
from torch2tfl.quantize.samples import Samples, stored
from torch2tfl.quantize.stages import Host
from torch2tfl.quantize.together import quantize_together
from torch2tfl.reader import Operator, read_file
from torch2tfl.serialize import Signature, write
from torch2tfl.targets.fitting import fit, obstacles
from torch2tfl.targets.limits import Role
from torch2tfl.targets.overwrites import without_overwrites
from torch2tfl.targets.subgraphs import with_own_results
from torch2tfl.targets.target import Target
from torch2tfl.targets.verdicts import Verdict, verdict
from torch2tfl.verify import Report, Settings
from torch2tfl.verify.ratios import LEAST_SNR
from torch2tfl.verify.signatures import judge_signatures, matched

VERIFIED_SAMPLES = 8


@dataclass(frozen=True)
class Options:
    dynamic_shapes: Any = None
    quantization: Quantization | None = None
    calibration: Any = None
    target: Target = field(default_factory=Target)
    channels_last: boundary.Choice = False


@dataclass(frozen=True)
class Conversion:
    name: str
    model: Model
    report: Report | None
    notices: list[str]
    seconds: dict[str, float]
    lowerings: Counter[str]
    quantization: Summary | None
    verdicts: list[Verdict]

    def refuse_mismatch(self) -> None:
        if self.report is not None and not self.report:
            self.model._file.remove()
            raise Mismatch(self.name, dataclasses.replace(self.report, notices=self.notices + self.report.notices))


class Mismatch(ConversionError):
    """The new file does not compute what its source does."""

    def __init__(self, name: str, report: Report) -> None:
        super().__init__(f"the converted file does not match {name}", [Problem("", str(report))])
        self.args = (name, report)  # what pickle calls the class with
        self.report = report


def run_conversion(
    source: signatures.Sources,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    options: Options | None = None,
    *,
    verification: Settings | None,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Conversion:
    """`convert`, with all that a summary needs. The caller must look at the report, or call `refuse_mismatch`."""
    run = _Run(source, args, kwargs, options or Options(), on_stage, persevere=False)
    model = run.build()
    runtimes, quantization = run.options.target.runtimes, run.options.quantization
    if refused := binding(runtimes, run.verdicts, Role.REQUIRED):
        model._file.remove()
        raise ConversionError(f"{run.name} cannot run on {refused[0].title}", refused[0].rejected)
    report = None
    if verification is not None:
        if quantization and quantization.min_snr and quantization.min_snr < LEAST_SNR["int8"]:
            # A budget that low is the user's word that it will do. Other samples than judged it give a little less.
            verification = dataclasses.replace(verification, min_snr=quantization.min_snr / 2)
        with run.stage("verify"):
            report = judge_signatures(run.sources, model, run.args, run.kwargs, verification, run.real)
    if summary := run.summary:
        heading = summary.heading(model._file.path.stat().st_size)
        model.summary = "\n".join([heading, *([str(report)] if report else []), *summary.lines(True)])
    notices = run.notices + notices_of(runtimes, run.verdicts)
    return Conversion(run.name, model, report, notices, run.seconds, run.counts, summary, run.verdicts)


def run_check(
    source: signatures.Sources,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    options: Options,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Findings:
    run = _Run(source, args, kwargs, options, on_stage, persevere=True)
    try:
        run.build()._file.remove()
    except ConversionError as error:
        run.problems += problems_of(error)
    except Exception:
        if not run.problems:
            raise
        run.notices.append("The check stopped early. Run it again once these are fixed.")
    against = binding(options.target.runtimes, run.verdicts, Role.REQUIRED, Role.ACCELERATOR)
    return Findings(run.problems + [problem for one in against for problem in one.rejected], run.verdicts, run.notices)


def run_verification(
    source: signatures.Sources,
    model: Model,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    settings: Settings,
    calibration: Any = None,
) -> Report:
    args, kwargs = as_arguments(args, kwargs)
    sources = signatures.as_sources(source, bool(args or kwargs))
    real = {}
    for key, data in signatures.per_signature(calibration, sources).items():
        with stored(data, matched(sources, model)[key]._interface) as samples:
            real[key] = _some(samples)
    return judge_signatures(sources, model, args, kwargs, settings, real)


class _Run:
    """From sources to a file. With `persevere`, a stage's refusal is noted, and the rest of the model goes on."""

    def __init__(
        self, source: Any, args: Any, kwargs: Any, options: Options, on_stage: Callable[[str], None], persevere: bool
    ) -> None:
        self.args, self.kwargs = as_arguments(args, kwargs)
        self.sources: dict[str, Source] = signatures.as_sources(source, bool(self.args or self.kwargs))
        self.name = signatures.title_of(self.sources)
        self.options, self.on_stage, self.persevere = options, on_stage, persevere
        self.seconds: dict[str, float] = {}
        self.problems: list[Problem] = []
        self.notices: list[str] = []
        self.counts: Counter[str] = Counter()
        self.real: dict[str, list[Any]] = {}
        self.summary: Summary | None = None
        self.verdicts: list[Verdict] = []

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.on_stage(name)
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start

    def build(self) -> Model:
        target, quantization = self.options.target, self.options.quantization
        if quantization and "dynamic-int4" in quantization.modes and not target.int4:
            self._refuse([Problem("", f"dynamic-int4 crashes {target.runtimes[0].title}. Use dynamic-int8 or fp16.")])
        with self.stage("capture"):
            shapes = self.options.dynamic_shapes
            captured = {key: capture(one, self.args, self.kwargs, shapes) for key, one in self.sources.items()}
            interfaces = {key: one.interface for key, one in captured.items()}
            self.interfaces = boundary.with_channels_last(interfaces, self.options.channels_last)
        with self.stage("lower"):
            graphs = self._lowered(captured)
        with self.stage("optimise"):
            graphs = {key: boundary.exposed(graph, self.interfaces[key]) for key, graph in graphs.items()}
            graphs = signatures.optimise_together(graphs, functools.partial(optimise, xnnpack=target.xnnpack))
            graphs = {key: with_own_results(fit(target.adapt(fit(graph)))) for key, graph in graphs.items()}
            self._refuse([problem for graph in graphs.values() for problem in obstacles(graph)])
        floats = dict(graphs)
        if not self.problems:
            with self.stage("quantize") if quantization else contextlib.nullcontext():
                graphs = self._quantized(graphs)
        if self.summary and len(graphs) > 1:
            self.summary = dataclasses.replace(self.summary, float_bytes=signatures.weight_bytes(captured))
        if self.summary and not target.mixes:
            self.summary = self.summary.with_float_weights()
        with self.stage("serialize"):
            file, origins = _write(graphs, self.interfaces, target)
        if target.runtimes:
            with self.stage("check the target"):
                self._assess(file, origins, floats)
        return Model(file, {key: one.program.call_spec.out_spec for key, one in captured.items()})

    def _lowered(self, captured: Mapping[str, Any]) -> dict[str, Graph]:
        lowered = signatures.lower_together(captured)
        causes = (one.first_cause for one in lowered.values() if one.first_cause)
        self._refuse([problem for one in lowered.values() for problem in one.problems], next(causes, None))
        for key, one in lowered.items():
            interface = self.interfaces[key]
            random = tuple(interface.outputs.tensors[position].name for position in one.random_outputs)
            self.interfaces[key] = dataclasses.replace(interface, random_outputs=random)
            self.notices += [notice for notice in captured[key].notices + one.notices if notice not in self.notices]
            self.counts += one.counts
        return {key: one.graph for key, one in lowered.items()}

    def _refuse(self, problems: list[Problem], cause: Exception | None = None) -> None:
        if problems and not self.persevere:
            raise cannot_convert(self.name, problems) from cause
        self.problems += problems

    def _quantized(self, graphs: dict[str, Graph]) -> dict[str, Graph]:
        def advance(label: str, done: int, total: int) -> None:
            self.on_stage(progress.bar(label, done, total))

        samples, hosts = {}, {}
        try:
            with contextlib.ExitStack() as files:
                for key, data in signatures.per_signature(self.options.calibration, self.sources).items():
                    interface = self.interfaces[key]
                    given = files.enter_context(stored(data, interface, advance))
                    self.real[key] = _some(given)
                    fitted = functools.partial(boundary.as_graph_takes, interface=interface, graph=graphs[key])
                    samples[key] = given and given.mapped(fitted)
                    random = [i for i, y in enumerate(interface.outputs.tensors) if y.name in interface.random_outputs]
                    hosts[key] = Host(functools.partial(_runner, interface=interface), advance, random)
                graphs, self.summary = quantize_together(graphs, self.options.quantization, samples, hosts)
        except ConversionError as error:
            if not self.persevere:
                raise
            self.problems += problems_of(error)
        return graphs

    def _assess(self, file: OwnedFile, origins: list[list[Origin]], floats: Mapping[str, Graph]) -> None:
        def locate(operator: Operator, hint: str) -> Problem:
            problem = origins[operator.subgraph][operator.index].problem(hint)
            return dataclasses.replace(problem, operator=problem.operator or operator.name)

        target, written = self.options.target, read_file(file.path)
        self.verdicts = [verdict(runtime, written, locate) for runtime in target.runtimes]
        for key, graph in () if self.problems else floats.items():
            found = target.doubts(graph)
            if target.watch:
                for example in self.real[key] or example_tensors(self.sources[key], self.args, self.kwargs):
                    found += target.watch(graph, boundary.as_graph_takes(example, self.interfaces[key], graph))
            self.verdicts[0].warnings.extend(one for one in found if one not in self.verdicts[0].warnings)


def problems_of(error: ConversionError) -> list[Problem]:
    """Its summary is a problem too, unless the others name operators."""
    named = any(problem.operator for problem in error.problems)
    first, *rest = error.problems or [Problem("", "")]
    return [first if named else dataclasses.replace(first, hint=f"{error.summary}\n{first.hint}".strip()), *rest]


def _some(samples: Samples | None) -> list[Any]:
    return list(samples.spread(VERIFIED_SAMPLES)) if samples else []


def _runner(graph: Graph, interface: metadata.Interface) -> Callable[[Sequence[Any]], list[Any]]:
    """The graph as a file in the interpreter, from flat inputs to flat outputs, both as the graph has them."""
    key = metadata.DEFAULT_SIGNATURE
    file, _ = _write({key: graph}, {key: interface}, Target(), recorded=False)
    signature, names = Model(file)._default_signature(), [leaf.name for leaf in interface.inputs.tensors]
    outputs = [leaf.name for leaf in interface.outputs.tensors]

    def run(inputs: Sequence[Any]) -> list[Any]:
        results = signature._run(file.session, dict(zip(names, inputs, strict=True)))
        return [results[name] for name in outputs]

    return run


def _write(
    graphs: Mapping[str, Graph], interfaces: Mapping[str, metadata.Interface], target: Target, recorded: bool = True
) -> tuple[OwnedFile, list[list[Origin]]]:
    def signature(graph: Graph, interface: metadata.Interface) -> Signature:
        graph = target.finish(graph)
        graph = target.arrange(without_overwrites(graph) if target.in_place else graph)
        inputs = _names(interface.inputs, len(graph.inputs) - len(graph.state))
        return Signature(graph, inputs, _names(interface.outputs, len(graph.outputs) - len(graph.state)))

    entries = {key: signature(graph, interfaces[key]) for key, graph in graphs.items()}
    try:
        file = OwnedFile()
        with file.path.open("w+b") as stream:
            return file, write(stream, entries, {metadata.KEY: metadata.encode(interfaces)} if recorded else {})
    except OSError as error:
        reason = error.strerror or error
        raise ConversionError(
            f"cannot write to {tempfile.gettempdir()}: {reason}. Set TMPDIR to use another."
        ) from error


def _names(tree: metadata.Tree, count: int) -> list[str]:
    """A graph that is only checked has further inputs and outputs, where its failed nodes were."""
    names = [leaf.name for leaf in tree.tensors]
    return names + [f"loose {position}" for position in range(len(names), count)]
