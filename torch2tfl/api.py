"""The public functions: their arguments, and their notices as warnings."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch2tfl import pipeline, progress
from torch2tfl.boundary import Choice
from torch2tfl.findings import Findings
from torch2tfl.model import Model, load
from torch2tfl.quantize import Quantization
from torch2tfl.signatures import Sources
from torch2tfl.targets.choosing import choose
from torch2tfl.verify import Report, Settings

Calibration = Iterable[Any] | Mapping[str, Iterable[Any]] | None


def convert(
    source: Sources,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    quantize: str | Quantization | None = None,
    calibration: Calibration = None,
    target: str = "cpu",
    min_runtime: str | None = None,
    channels_last: Choice = False,
    verify: bool = True,
) -> Model:
    """Convert a module, given example inputs; an `ExportedProgram`; or a mapping of signature names to programs.

    `dynamic_shapes` is as `torch.export.export` takes it. `quantize` is a mode or a `Quantization`, and `calibration`
    gives real inputs for it. `target` is "cpu", "gpu" or "micro", and `min_runtime` the oldest TensorFlow Lite that
    must run the file, such as "2.14". `channels_last` exposes all images, or the named ones, as NHWC.
    With `verify`, the file is run in LiteRT against the source before it is returned.
    Every refusal, and a mismatch, is a `ConversionError`.
    """
    options = _options(dynamic_shapes, quantize, calibration, target, min_runtime, channels_last)
    with progress.on_terminal(calibration is not None) as show:
        conversion = pipeline.run_conversion(
            source, args, kwargs, options, verification=Settings() if verify else None, on_stage=show
        )
    conversion.refuse_mismatch()
    for notice in conversion.notices + (conversion.report.notices if conversion.report is not None else []):
        warnings.warn(notice, stacklevel=2)
    return conversion.model


def check(
    source: Sources,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    quantize: str | Quantization | None = None,
    calibration: Calibration = None,
    target: str = "cpu",
    min_runtime: str | None = None,
    channels_last: Choice = False,
) -> Findings:
    """All that stands in the way of `convert` with these options, or keeps part of the model off the target.

    The report is true if nothing does.
    """
    options = _options(dynamic_shapes, quantize, calibration, target, min_runtime, channels_last)
    with progress.on_terminal(calibration is not None) as show:
        return pipeline.run_check(source, args, kwargs, options, on_stage=show)


def verify(
    source: Sources,
    model_or_path: Model | str | os.PathLike[str],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    trials: int = Settings.trials,
    seed: int = Settings.seed,
    rtol: float | None = None,
    atol: float | None = None,
    min_snr: float | None = None,
    calibration: Calibration = None,
) -> Report:
    """Run a file against its source, on the example inputs and `trials` fresh ones. The report is true if they match.

    Without example inputs, their shapes and dtypes come from the file. A quantized file is held to `min_snr` dB, and
    best tried on real inputs, from `calibration`.
    """
    settings = Settings(trials, seed, rtol, atol, min_snr)
    model = model_or_path if isinstance(model_or_path, Model) else load(model_or_path)
    return pipeline.run_verification(source, model, args, kwargs, settings, calibration)


def _options(
    shapes: Any, quantize: Any, calibration: Calibration, target: str, min_runtime: str | None, channels_last: Choice
) -> pipeline.Options:
    quantization = quantize if quantize is None or isinstance(quantize, Quantization) else Quantization(quantize)
    return pipeline.Options(shapes, quantization, calibration, choose(target, min_runtime), channels_last)
