"""Failures of torch.export and of the model itself, in the user's terms."""

import dataclasses
import re
import traceback
from collections.abc import Sequence
from typing import Any

import torch

from torch2tfl.errors import ConversionError, Problem, one_line
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.pytorch import locate
from torch2tfl.pytorch.decisions import Undecidable

_VALUE_DEPENDENT = ("GuardOnDataDependentSymNode", "DataDependentOutputException")

CHECKS_SHOWN = 4

_VALUE_HINT = "This step needs a tensor's values while the model is traced. Write it with PyTorch's operators."


def refusal(summary: str, place: Problem, hint: str) -> ConversionError:
    return ConversionError(summary, [dataclasses.replace(place, hint=hint)])


def depends_on_values(error: BaseException) -> bool:
    if isinstance(error, Undecidable):
        return True
    return type(error).__name__ in _VALUE_DEPENDENT or "Could not guard on data-dependent" in str(error)


def on_checks(places: Sequence[Problem]) -> list[str]:
    """The notice of the checks that the file does not make."""
    lines = list(dict.fromkeys(f"{place.file}:{place.line}   {place.code}" for place in places))
    if len(lines) > CHECKS_SHOWN + 1:
        lines[CHECKS_SHOWN:] = [f"and {len(lines) - CHECKS_SHOWN} more"]
    heading = "The file cannot raise, so it does not make these checks. Where one would fail, its results mean nothing."
    return ["\n  ".join([heading, *map(one_line, lines)])] if lines else []


def export_failure(error: Exception, module: torch.nn.Module, name: str) -> ConversionError:
    place, message = _place(error, module), str(error)
    if isinstance(error, Undecidable):
        return refusal(f"{name} {error.reason}", error.place, error.hint)
    if depends_on_values(error):
        return refusal(f"{name} reads a tensor's value in a way that cannot be followed", place, _VALUE_HINT)
    if unknown := re.search(r"Found <class '(?:.*\.)?(\w+)'> in output", message):
        hint = "Return tensors, in tuples, lists, dicts or dataclasses."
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
    shapes = ", ".join(f"{dtype_name(x.dtype)}{list(x.shape)}" for x in tensors)
    return refusal(f"{name} fails in PyTorch on the example input ({shapes})", _place(error, module), gist(error))


def gist(error: BaseException) -> str:
    paragraph = str(error).strip().split("\n\n")[0]
    return f"{type(error).__name__}: " + "\n".join(line[:300] for line in paragraph.splitlines()[:6])


def _place(error: BaseException, module: torch.nn.Module) -> Problem:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return locate(frames, {id(submodule): path for path, submodule in module.named_modules()})
