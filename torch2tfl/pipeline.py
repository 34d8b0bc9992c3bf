"""The stages of a conversion, in order."""

import contextlib
import dataclasses
import os
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch2tfl import metadata, progress
from torch2tfl.capture import Source, as_arguments, as_source, capture, name_of
from torch2tfl.errors import ConversionError, Problem
from torch2tfl.lower import lower
from torch2tfl.model import Model, OwnedFile, load
from torch2tfl.passes import optimise
from torch2tfl.quantize import Quantization, Summary
from torch2tfl.quantize.samples import Samples, stored
from torch2tfl.quantize.stages import Host, quantize
from torch2tfl.serialize import Signature, write
from torch2tfl.targets import fit, without_overwrites
from torch2tfl.verify import Report, Settings
from torch2tfl.verify.judge import judge
from torch2tfl.verify.ratios import LEAST_SNR

VERIFIED_SAMPLES = 8


@dataclass(frozen=True)
class Conversion:
    model: Model
    report: Report | None
    notices: list[str]
    seconds: dict[str, float]
    lowerings: Counter[str]
    quantization: Summary | None


class Mismatch(ConversionError):
    """The new file does not compute what its source does."""

    def __init__(self, name: str, report: Report) -> None:
        super().__init__(f"the converted file does not match {name}", [Problem("", str(report))])
        self.args = (name, report)  # what pickle calls the class with
        self.report = report


def convert(
    source: Source,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    quantize: str | Quantization | None = None,
    calibration: Iterable[Any] | None = None,
    verify: bool = True,
) -> Model:
    """Convert a module, given example inputs, or an `ExportedProgram`.

    `dynamic_shapes` is as `torch.export.export` takes it. `quantize` is a mode or a `Quantization`, and `calibration`
    gives real inputs for it. With `verify`, the file is run in LiteRT against the source before it is returned.
    Every refusal, and a mismatch, is a `ConversionError`.
    """
    settings = Settings() if verify else None
    options = quantize if quantize is None or isinstance(quantize, Quantization) else Quantization(quantize)
    with progress.on_terminal(calibration is not None) as show:
        conversion = run_conversion(
            source,
            args,
            kwargs,
            dynamic_shapes=dynamic_shapes,
            quantization=options,
            calibration=calibration,
            verification=settings,
            on_stage=show,
        )
    for notice in conversion.notices + (conversion.report.notices if conversion.report is not None else []):
        warnings.warn(notice, stacklevel=2)
    return conversion.model


def verify(
    source: Source,
    model_or_path: Model | str | os.PathLike[str],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    trials: int = Settings.trials,
    seed: int = Settings.seed,
    rtol: float | None = None,
    atol: float | None = None,
    min_snr: float | None = None,
    calibration: Iterable[Any] | None = None,
) -> Report:
    """Run a file against its source, on the example inputs and `trials` fresh ones. The report is true if they match.

    Without example inputs, their shapes and dtypes come from the file. A quantized file is held to `min_snr` dB, and
    best tried on real inputs, from `calibration`.
    """
    settings = Settings(trials, seed, rtol, atol, min_snr)
    model = model_or_path if isinstance(model_or_path, Model) else load(model_or_path)
    with stored(calibration, model._default_signature()._interface) as samples:
        return judge(as_source(source), model, *as_arguments(args, kwargs), settings, _some(samples))


def run_conversion(
    source: Source,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    *,
    dynamic_shapes: Any = None,
    quantization: Quantization | None = None,
    calibration: Iterable[Any] | None = None,
    verification: Settings | None,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Conversion:
    """`convert`, with all that a summary needs. The notices of verifying are in the report."""
    seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def stage(name: str) -> Iterator[None]:
        on_stage(name)
        start = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - start

    def advance(label: str, done: int, total: int) -> None:
        on_stage(progress.bar(label, done, total))

    source = as_source(source)
    args, kwargs = as_arguments(args, kwargs)
    name = name_of(source)
    with stage("capture"):
        captured = capture(source, args, kwargs, dynamic_shapes)
    with stage("lower"):
        lowered = lower(captured.program, captured.symbols, name)
    with stage("optimise"):
        graph = fit(optimise(lowered.graph), name)
    random = tuple(captured.interface.outputs.tensors[position].name for position in lowered.random_outputs)
    interface = dataclasses.replace(captured.interface, random_outputs=random)
    host = Host(lambda trial: _runner(trial, interface), advance, lowered.random_outputs)
    with (
        stage("quantize") if quantization else contextlib.nullcontext(),
        stored(calibration, interface, advance) as samples,
    ):
        graph, summary = quantize(graph, quantization, samples, host)
        real = _some(samples)
    with stage("serialize"):
        file = _write(graph, interface)
    model = Model(file, captured.program.call_spec.out_spec)
    notices, counts = captured.notices + lowered.notices, lowered.counts
    del captured, lowered, graph  # folded constants would otherwise sit in memory beside the interpreter's

    report = None
    if verification is not None:
        if quantization and quantization.min_snr and quantization.min_snr < LEAST_SNR["int8"]:
            # A budget that low is the user's word that it will do. Other samples than judged it give a little less.
            verification = dataclasses.replace(verification, min_snr=quantization.min_snr / 2)
        with stage("verify"):
            report = judge(source, model, args, kwargs, verification, real)
        if not report:
            file.remove()
            raise Mismatch(name, dataclasses.replace(report, notices=notices + report.notices))
    if summary:
        lines = [summary.heading(file.path.stat().st_size), *([str(report)] if report else []), *summary.lines(True)]
        model.summary = "\n".join(lines)
    return Conversion(model, report, notices, seconds, counts, summary)


def _some(samples: Samples | None) -> list[Any]:
    return list(samples.spread(VERIFIED_SAMPLES)) if samples else []


def _runner(graph: Any, interface: metadata.Interface) -> Callable[[Sequence[Any]], list[Any]]:
    """The graph as a file in the interpreter, from flat inputs to flat outputs."""
    file = _write(graph, interface)
    signature, names = Model(file)._default_signature(), [leaf.name for leaf in interface.inputs.tensors]
    return lambda inputs: list(signature._run(file.session, dict(zip(names, inputs, strict=True))).values())


def _write(graph: Any, interface: metadata.Interface) -> OwnedFile:
    inputs, outputs = ([leaf.name for leaf in tree.tensors] for tree in (interface.inputs, interface.outputs))
    record = metadata.encode({metadata.DEFAULT_SIGNATURE: interface})
    graph = without_overwrites(graph)
    try:
        file = OwnedFile()
        with file.path.open("w+b") as stream:
            write(stream, {metadata.DEFAULT_SIGNATURE: Signature(graph, inputs, outputs)}, {metadata.KEY: record})
    except OSError as error:
        reason = error.strerror or error
        raise ConversionError(
            f"cannot write to {tempfile.gettempdir()}: {reason}. Set TMPDIR to use another."
        ) from error
    return file
