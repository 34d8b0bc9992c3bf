"""The model and the task of a `.litertlm` bundle."""

from pathlib import Path

from torch2tfl.generation import read_bundle
from torch2tfl.options import BUNDLE_SUFFIX
from torch2tfl.runtime import ModelFile
from torch2tfl.tasks.base import BaseTask
from torch2tfl.tasks.record import task_in
from torch2tfl.tasks.text_generation import TextGeneration


def is_bundle(path: Path) -> bool:
    return path.suffix.lower() == BUNDLE_SUFFIX


def in_bundle(path: Path) -> tuple[ModelFile, BaseTask]:
    """The bundle's own template and stop tokens hold, as in LiteRT-LM. So its model needs no record of a task."""
    file, chat = read_bundle(path)
    recorded = task_in(file.path) if chat else None
    task = recorded if isinstance(recorded, TextGeneration) else TextGeneration()
    return file, task.with_chat(chat) if chat else task
