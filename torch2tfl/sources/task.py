"""A source wrapped for its task, with calibration data to match."""

import fnmatch
import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch2tfl.capture import as_exportable, is_signatures
from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.metadata import DEFAULT_SIGNATURE
from torch2tfl.options import AUTO, Options, Task
from torch2tfl.sources.arguments import ARRAY_SUFFIXES
from torch2tfl.sources.calibration import Adapted, ArrayFiles, FromFunction
from torch2tfl.sources.source import Source
from torch2tfl.tasks import PICTURES, BaseTask, Given, TaskSamples, files_in, recognised, samples_in, task_for
from torch2tfl.tasks.pictures import are_pixels

MOST_SAMPLES = 1000  # of a folder or a text file, which may well be a whole training set


def for_task(source: Source, options: Task, calibration: Any, target: str = "cpu") -> tuple[Source, Any]:
    if is_signatures(source.model):
        raise ConversionError("a task applies to one module or program, not to several signatures")
    given = _given(source, options, target)
    wrapped = task_for(given).wrap(given)
    sampler = wrapped.sampled_as or wrapped.task
    calibration, notices = calibration_of(sampler, calibration)
    if wrapped.takes_samples and calibration is not None:
        if not isinstance(calibration, TaskSamples):
            raise ConversionError(
                f"{wrapped.task.name} is calibrated on {sampler.medium.noun}, and the data holds none. "
                "Give the path of a text file, or in Python a list of strings."
            )
        wrapped.takes_samples(list(map(sampler.decode, calibration.samples)))
        calibration = None
    if wrapped.from_own and calibration is not None and not isinstance(calibration, TaskSamples):
        calibration = Adapted(calibration, wrapped.from_own)
    notices = [*source.notices, *wrapped.notices, *notices]
    example = wrapped.args, wrapped.kwargs, wrapped.dynamic_shapes
    result = Source(wrapped.model, *example, notices=notices, task=wrapped.task, files=wrapped.task.files)
    return replace(result, precise=wrapped.precise), calibration


def hint(source: Source) -> list[str]:
    """For a model that is converted without a task."""
    task = recognised(Given(source.model, source.args, source.kwargs, Task(AUTO), location=source.location))
    return [f"Add --task auto for a file that an app can use as it is, for {task.name}."] if task else []


def with_wrapped_paths(options: Options, model: Any) -> Options:
    """A wrapper has the model's modules under `model.`. Patterns of layers may go by either path."""
    if not (quantization := options.quantization) or not quantization.layers or not hasattr(model, "named_modules"):
        return options
    paths = [path for path, _ in as_exportable(model).named_modules()]  # type: ignore[union-attr]
    layers = {
        "model." * bool(glob != "*" and fnmatch.filter(paths, glob)) + glob: mode
        for glob, mode in quantization.layers.items()
    }
    return replace(options, quantize=replace(quantization, layers=layers))


def _given(source: Source, options: Task, target: str) -> Given:
    example = source.args, source.kwargs
    given = Given(
        as_exportable(source.model), *example, options, source.dynamic_shapes, source.location, source.weights
    )
    return replace(given, sized=source.sized, untrained=source.untrained, target=target, recorded=source.task)


def calibration_of(task: BaseTask, data: Any) -> tuple[Any, list[str]]:
    """The task's samples, from a path or from an iterable of paths, strings or pictures. Arrays stay as they are."""
    if isinstance(data, str | os.PathLike):
        data = ArrayFiles(Path(data))
    if isinstance(data, ArrayFiles):
        return (data, []) if _holds_arrays(data.path, task) else _from_path(data.path, task)
    if isinstance(data, FromFunction) and isinstance(found := data.by_signature([DEFAULT_SIGNATURE]), Iterator):
        data = found
    first = []
    if isinstance(data, Iterator):
        first = list(itertools.islice(data, 1))
        data = itertools.chain(first, data)
    elif isinstance(data, Collection) and not isinstance(data, Mapping) and getattr(data, "ndim", None) != 0:
        first = list(itertools.islice(data, 1))
    return (TaskSamples.of(task, data) if first and _is_sample(first[0], task) else data), []


def _holds_arrays(path: Path, task: BaseTask) -> bool:
    """A folder that has the task's samples too is one of samples."""
    if not os.path.exists(path):
        raise ConversionError(f"the calibration data {path} does not exist")
    if not path.is_dir():
        return path.suffix.lower() in ARRAY_SUFFIXES
    return any(file.suffix.lower() in ARRAY_SUFFIXES for file in path.iterdir()) and not files_in(path, task.medium)[0]


def _from_path(path: Path, task: BaseTask) -> tuple[TaskSamples, list[str]]:
    samples, notices = samples_in(path, task.medium)
    if (count := len(samples)) > MOST_SAMPLES:
        samples = [samples[at * count // MOST_SAMPLES] for at in range(MOST_SAMPLES)]
        notices.append(f"Of the {count:,} samples in {path}, {MOST_SAMPLES:,} from all over are used.")
    return TaskSamples(task, samples), notices


def _is_sample(item: object, task: BaseTask) -> bool:
    is_picture = type(item).__module__.startswith("PIL.") or (task.medium is PICTURES and are_pixels(item))
    return is_picture or isinstance(item, str | os.PathLike)
