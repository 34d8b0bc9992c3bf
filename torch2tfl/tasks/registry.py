"""Finding a task by its name, or from the model."""

import dataclasses
import importlib

from torch2tfl.errors import ConversionError
from torch2tfl.options import AUTO, TASKS
from torch2tfl.tasks.base import BaseTask, Given


def task_named(name: str) -> type[BaseTask]:
    return importlib.import_module(f"{__package__}.{name.replace('-', '_')}").TASK


def recognised(given: Given) -> type[BaseTask] | None:
    return next((task for task in map(task_named, TASKS) if task.recognises(given)), None)


def task_for(given: Given) -> type[BaseTask]:
    options = given.options
    task = recognised(given) if options.name == AUTO else task_named(options.name)
    if task is None:
        raise ConversionError(
            f"--task auto cannot tell what {type(given.model).__name__} is for, as no library says so.\n"
            f"Name its task: {', '.join(TASKS)}."
        )
    for setting in (one.name for one in dataclasses.fields(options)[1:]):
        if getattr(options, setting) is not None and setting not in task.settings:
            raise ConversionError(f"{setting} has no effect on {task.name}: leave it out")
    return task
