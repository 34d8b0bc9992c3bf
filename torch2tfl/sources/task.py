"""A source wrapped for its task, with calibration data to match."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch2tfl.capture import as_exportable, is_signatures
from torch2tfl.errors import ConversionError
from torch2tfl.options import AUTO, Calibration, Task
from torch2tfl.sources.arguments import ARRAY_SUFFIXES
from torch2tfl.sources.calibration import ArrayFiles
from torch2tfl.sources.source import Source
from torch2tfl.tasks import BaseTask, Given, TaskSamples, recognised, samples_in, task_for


def for_task(source: Source, options: Task, calibration: Calibration, target: str = "cpu") -> tuple[Source, Any]:
    if is_signatures(source.model):
        raise ConversionError("a task applies to one module or program, not to several signatures")
    given = _given(source, options, target)
    wrapped = task_for(given).wrap(given)
    calibration, notices = _calibration(wrapped.task, calibration)
    notices = [*source.notices, *wrapped.notices, *notices]
    example = wrapped.args, wrapped.kwargs, wrapped.dynamic_shapes
    result = Source(wrapped.model, *example, notices=notices, task=wrapped.task, files=wrapped.task.files)
    return replace(result, precise=wrapped.precise), calibration


def hint(source: Source) -> list[str]:
    """For a model that is converted without a task."""
    task = None if is_signatures(source.model) else recognised(_given(source, Task(AUTO), "cpu"))
    return [f"With --task auto, this becomes a file for {task.name} that an app can use as it is."] if task else []


def _given(source: Source, options: Task, target: str) -> Given:
    example = source.args, source.kwargs
    given = Given(as_exportable(source.model), *example, options, source.dynamic_shapes, target=target)
    return replace(given, location=source.location, weights=source.weights, sized=source.sized)


def _calibration(task: BaseTask, data: Any) -> tuple[Any, list[str]]:
    """A path that has no arrays has the task's samples, and so has a list of paths, strings or pictures."""
    if isinstance(data, str | os.PathLike):
        data = ArrayFiles(Path(data))
    if isinstance(data, ArrayFiles):
        if not data.path.exists():
            raise ConversionError(f"the calibration data {data.path} does not exist")
        files = list(data.path.glob("*")) if data.path.is_dir() else [data.path]
        try:
            if data.path.suffix.lower() not in ARRAY_SUFFIXES:
                samples, notices = samples_in(data.path, task.medium)
                return TaskSamples(task, samples), notices
        except ConversionError:
            if not any(file.suffix.lower() in ARRAY_SUFFIXES for file in files):
                raise
    if isinstance(data, list | tuple) and data and all(map(_is_sample, data)):
        return TaskSamples.of(task, data), []
    return data, []


def _is_sample(item: object) -> bool:
    return isinstance(item, str | os.PathLike) or type(item).__module__.startswith("PIL.")
