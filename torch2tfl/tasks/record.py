"""A task in a file: our record of its fields, the standard metadata, and calling the file for it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat import associated_files, standard_metadata
from torch2tfl.fileformat.metadata import DEFAULT_SIGNATURE, TASK_KEY
from torch2tfl.fileformat.reader import reading
from torch2tfl.options import TASKS
from torch2tfl.runtime import LocalSession, ModelFile, Session
from torch2tfl.tasks.base import Arrays, BaseTask, Call
from torch2tfl.tasks.registry import task_named

VERSION = 1


def records_of(task: BaseTask, model_name: str) -> dict[str, bytes]:
    """The file's metadata entries. `task.files` go into its zip."""
    names = [one.name for one in dataclasses.fields(task) if one.metadata.get("stored", True)]
    fields = {name: getattr(task, name) for name in names} | {"files": sorted(task.files)}
    record = {"version": VERSION, "task": task.name, "fields": fields}
    records = {TASK_KEY: json.dumps(record, separators=(",", ":"), allow_nan=False).encode()}
    if metadata := task.metadata():
        records[standard_metadata.KEY] = standard_metadata.encode(metadata, model_name, task.name)
    return records


def task_in(path: Path) -> BaseTask | None:
    with reading(path) as reader:
        data = bytes(reader.metadata().get(TASK_KEY, b""))
    if not data:
        return None
    try:
        record = json.loads(data)
        if record["version"] > VERSION or record["task"] not in TASKS:
            raise ConversionError("the file's task was written by a newer torch2tfl: upgrade to run it")
        fields = {name: _with_tuples(value) for name, value in record["fields"].items()}
        form = task_named(record["task"]).form_with(fields)
        return form(**fields | {"files": associated_files.read(path, list(fields["files"]))})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ConversionError(f"the file's task record is damaged ({type(error).__name__}: {error})") from error


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def caller(file: ModelFile, session: Session | LocalSession) -> Call:
    def call(inputs: Arrays, signature: str = DEFAULT_SIGNATURE) -> Arrays:
        return file.signatures[signature].run_changed(session, inputs)

    return call
