"""The names of classes: the user's, or else the library's, as the file that clients read."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch2tfl.errors import ConversionError, counted
from torch2tfl.options import Task
from torch2tfl.tasks.samples import lines_of

LABELS_FILE = "labels.txt"


def label_files(options: Task, count: int, own: Sequence[str] | None = None) -> tuple[dict[str, bytes], list[str]]:
    """A task's `files` for `count` classes, and notices. `own` are the library's labels. Without any, numbers serve."""
    notices = []
    if (labels := given_labels(options)) is not None:
        if len(labels) != count:
            where = os.fspath(options.labels) if isinstance(options.labels, str | os.PathLike) else "the list"
            classes = f"{count} class{'es' * (count != 1)}"
            form = "" if where == "the list" else ". Give each on a line of its own, with no header."
            raise ConversionError(f"{where} has {counted(len(labels), 'label')}, but the model has {classes}{form}")
    elif own is not None and len(own) == count:
        labels = [" ".join(str(label).split()) or str(number) for number, label in enumerate(own)]
    else:
        labels = list(map(str, range(count)))
        notices.append("The classes have no names, so the file gives their numbers. Name them with --labels FILE.")
    return {LABELS_FILE: "".join(f"{label}\n" for label in labels).encode(errors="replace")}, notices


def given_labels(options: Task) -> list[str] | None:
    if not isinstance(options.labels, str | os.PathLike):
        return None if options.labels is None else list(options.labels)
    return [line for _, line in lines_of(Path(options.labels))]


def transformers_labels(model: Any) -> list[str] | None:
    """None where the configuration has only its placeholders."""
    names = getattr(getattr(model, "config", None), "id2label", None)
    if not isinstance(names, dict) or all(label == f"LABEL_{number}" for number, label in names.items()):
        return None
    return [names.get(number, str(number)) for number in range(max(names) + 1)]
