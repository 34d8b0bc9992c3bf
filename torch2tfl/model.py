"""A converted or loaded model: a file that can be saved and called."""

from __future__ import annotations

import functools
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch2tfl import tasks
from torch2tfl.errors import ConversionError
from torch2tfl.fileformat import C_SUFFIXES, replacing, write_c_array
from torch2tfl.options import BUNDLE_SUFFIX
from torch2tfl.pytorch import pytrees
from torch2tfl.runtime import ModelFile, Runner


class Signature:
    """One entry point of a file. Calling it takes and returns what the module does."""

    def __init__(self, file: ModelFile, runner: Runner, output_spec: pytrees.Spec | None) -> None:
        self._file, self._runner, self._output_spec = file, runner, output_spec
        self.inputs, self.outputs = runner.inputs, runner.outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        interface = self._runner.interface
        with self._file.lock:
            outputs = self._runner.run_tensors(self._file.local_session, pytrees.bind(interface, args, kwargs))
        if self._output_spec is None:
            return pytrees.rebuild(interface.outputs, outputs)
        leaves = [pytrees.rebuild(leaf, outputs) for _, leaf in interface.outputs.leaves()]
        return pytrees.unflatten(leaves, self._output_spec)

    def __repr__(self) -> str:
        return repr(self._runner)


class Model:
    """A `.tflite` file, from `convert` or `load`. It keeps its own copy, so it outlives changes to its source."""

    def __init__(
        self,
        file: ModelFile,
        output_specs: Mapping[str, pytrees.Spec] | None = None,
        task: tasks.BaseTask | None = None,
    ) -> None:
        self._file, self._output_specs, self._bundled_task = file, output_specs or {}, task
        self.summary: str | None = None  # of its quantization, for a model that `convert` has just made

    @functools.cached_property
    def signatures(self) -> dict[str, Signature]:
        runners = self._file.signatures.items()
        return {name: Signature(self._file, runner, self._output_specs.get(name)) for name, runner in runners}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.signatures[self._file.default_signature](*args, **kwargs)

    def run(self, path: Any = None, *, text: str | None = None, max_tokens: int | None = None) -> tasks.Answer:
        """The answer of a file with a task, for a picture, a recording or a text: a dict, as `run --json` has it."""
        if not (task := self._task):
            raise ConversionError("the file has no task. Convert the model with task=, or call it with tensors.")
        decoded = task.decode(sample := tasks.sample_of(task.medium, path, text))
        if notice := task.notice(decoded):
            warnings.warn(f"{sample.name} {notice}", stacklevel=2)
        if max_tokens is not None and not (self._conversation and isinstance(max_tokens, int) and max_tokens > 0):
            raise ConversionError(f"max_tokens is for a language model, and is 1 or more, not {max_tokens!r}")
        with self._file.lock:
            if conversation := self._conversation:
                conversation.restart()
                return conversation.run(decoded, most=max_tokens)
            return task.run(tasks.caller(self._file, self._file.local_session), decoded)

    @functools.cached_property
    def _task(self) -> tasks.BaseTask | None:
        return self._bundled_task or tasks.task_in(self._file.path)

    @functools.cached_property
    def _conversation(self) -> tasks.Conversation | None:
        return self._task.conversation(self._file) if self._task else None

    def __bytes__(self) -> bytes:
        return self._file.path.read_bytes()

    def __repr__(self) -> str:
        return f"<torch2tfl model {'; '.join(f'{name}{signature}' for name, signature in self.signatures.items())}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file, or a C array of it to a `.cc` or `.h` path. On any failure, `path` is left untouched."""
        suffix = Path(_checked(path)).suffix.lower()
        with replacing(_checked(path)) as partial:
            if suffix in C_SUFFIXES:
                write_c_array(self._file.path, partial, Path(path))
            elif suffix != BUNDLE_SUFFIX:
                shutil.copyfile(self._file.path, partial)
            elif self._task:
                self._task.bundler()(self._file, partial)
            else:
                raise ConversionError(f"cannot write {path}: only a language model with its tokenizer makes a bundle")


def load(path: str | os.PathLike[str]) -> Model:
    """Open any `.tflite` file, to call it like a module, or a `.litertlm` bundle."""
    if tasks.is_bundle(Path(_checked(path))):
        file, task = tasks.in_bundle(Path(path))
        return Model(file, task=task)
    return Model(ModelFile.copy_of(_checked(path)))


def file_of(model: Model | str | os.PathLike[str]) -> ModelFile:
    """Also from a bundle's path."""
    return (model if isinstance(model, Model) else load(model))._file


def _checked(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ConversionError(f"expected the path of a .tflite file, not {type(path).__name__}")
    return os.fsdecode(path)
