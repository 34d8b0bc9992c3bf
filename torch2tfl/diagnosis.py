"""Failures of torch.export and of the model itself, in the user's terms."""

import dataclasses
import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from torch2tfl import nesting
from torch2tfl.errors import ConversionError, Problem, shown_path

_PLUMBING = {"torch", "torch2tfl", "sympy", "numpy", "typing_extensions"}
_VALUE_DEPENDENT = ("GuardOnDataDependentSymNode", "DataDependentOutputException")

_BRANCH_HINT = """\
A graph cannot hold a Python `if`, loop or `int()` on a tensor's value. Use torch.cond or torch.where for a branch,
and torch.while_loop for a loop. If the condition always holds, say so ahead of this line with torch._check."""


def in_model_code(frame: FrameType) -> bool:
    """Whether the frame is the user's, a model library's, or one of PyTorch's ready-made layers."""
    return _is_users(frame) or _is_layer(frame)


def locate(frames: Iterable[tuple[FrameType, int]], module_paths: Mapping[int, str]) -> Problem:
    """The place in the model of a stack that is given innermost first."""
    # Beyond torch.export is whoever called the converter.
    stack = list(itertools.takewhile(lambda entry: entry[0].f_globals.get("__name__") != "torch.export", frames))
    places = [entry for entry in stack if _is_users(entry[0])] or [entry for entry in stack if _is_layer(entry[0])]
    if not places:
        return Problem("", "")
    owners = (id(frame.f_locals.get("self")) for frame, _ in stack if in_model_code(frame))
    module = next((module_paths[owner] for owner in owners if owner in module_paths), "")
    file, line = places[0][0].f_code.co_filename, places[0][1]
    return Problem("", "", module, shown_path(file), line, linecache.getline(file, line).strip())


def refusal(summary: str, place: Problem, hint: str) -> ConversionError:
    return ConversionError(summary, [dataclasses.replace(place, hint=hint)])


def depends_on_values(error: BaseException) -> bool:
    return type(error).__name__ in _VALUE_DEPENDENT or "Could not guard on data-dependent" in str(error)


def export_failure(error: Exception, module: torch.nn.Module, name: str) -> ConversionError:
    place, message = _place(error, module), str(error)
    locals_ = (value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values())
    if any(type(value) is torch.nn.utils.rnn.PackedSequence for value in locals_):
        hint = "Run the layer on the padded batch, and mask its outputs or pick each sequence's last step."
        return refusal(f"{name} uses a packed sequence, which torch.export cannot capture", place, hint)
    if depends_on_values(error):
        return refusal(f"{name} decides in Python on a tensor's value", place, _BRANCH_HINT)
    if unknown := re.search(r"Found <class '(?:.*\.)?(\w+)'> in output", message):
        hint = "Return tensors, in tuples, lists or dicts, or register the class: torch.export.register_dataclass."
        if "Cache" in unknown[1]:
            hint = "Pass use_cache=False, or set it in the model's config, so that it returns only tensors."
        return refusal(f"{name} returns a value of type {unknown[1]}, which a file cannot hold", place, hint)
    if ".numpy()" in message:
        hint = "Only PyTorch operators are captured. Write this step with them, or move it out of the model."
        return refusal(f"{name} hands a tensor to NumPy", place, hint)
    return refusal(f"torch.export cannot capture {name}", place, gist(error))


def rejection(error: Exception, module: torch.nn.Module, name: str, inputs: Sequence[Any]) -> ConversionError:
    """The model raised when it was simply called."""
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    shapes = ", ".join(f"{nesting.dtype_name(x.dtype)}{list(x.shape)}" for x in tensors)
    return refusal(f"{name} fails in PyTorch on the example input ({shapes})", _place(error, module), gist(error))


def gist(error: BaseException) -> str:
    paragraph = str(error).strip().split("\n\n")[0]
    return f"{type(error).__name__}: " + "\n".join(line[:300] for line in paragraph.splitlines()[:6])


def _place(error: BaseException, module: torch.nn.Module) -> Problem:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return locate(frames, {id(submodule): path for path, submodule in module.named_modules()})


def _is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's code.py or test.py has such a name too
        return not frame.f_code.co_filename.startswith((sys.base_prefix, "<frozen"))
    generated = not package or frame.f_code.co_filename.startswith("<eval_with_key>")
    return package not in _PLUMBING and not generated


def _is_layer(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__", ""))
    return name.startswith(("torch.nn.modules.", "torch.nn.functional")) and name != "torch.nn.modules.module"
