"""Putting a task's tensor code round a module. This imports torch, so a task imports it inside `wrap`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch2tfl.capture import as_exportable, name_of, rejection
from torch2tfl.errors import ConversionError
from torch2tfl.pytorch import in_eval_mode, pytrees, replace_tensors
from torch2tfl.tasks.base import Given


def module_of(given: Given) -> nn.Module:
    model = as_exportable(given.model)
    return model if isinstance(model, nn.Module) else model.module()


def wrapper(given: Given, forward: Callable[..., Any]) -> nn.Module:
    """A module whose `forward(self, ...)` finds the model at `self.model`. Messages call it by the model's name.

    The parameters of `forward` name the file's inputs, and the keys of the dict that it returns name the outputs.
    """
    module = type(name_of(as_exportable(given.model)), (nn.Module,), {"forward": forward})()
    module.model = module_of(given)
    return module


def tried(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """What it returns in evaluation mode, to read sizes from. Its state stays as it was."""
    with in_eval_mode(module), torch.no_grad():
        replace_tensors(module, torch.clone, parameters=False)
        try:
            return module(*args, **kwargs)
        except Exception as error:
            raise rejection(error, module, name_of(module), pytrees.flatten((args, kwargs))[0]) from error


def main_output(result: Any, *names: str) -> Tensor:
    """Of what a model returns: the first of these names that it has, or else its first tensor."""
    for name in names:
        found = result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
        if isinstance(found, Tensor):
            return found
    for leaf in pytrees.flatten(result)[0]:
        if isinstance(leaf, Tensor):
            return leaf
    raise ConversionError(f"the model returns no tensor, but {type(result).__name__}")


def are_probabilities(run: Callable[[], Tensor], axis: int) -> tuple[Tensor, bool]:
    """The scores that `run` gives, and whether the model has put them through a softmax or a sigmoid already."""
    with _LastStep() as last:
        scores = run()
    if scores.ndim <= axis or not scores.is_floating_point() or not ((scores >= 0) & (scores <= 1)).all():
        return scores, False
    sum_to_one = scores.shape[axis] > 1 and bool(((scores.float().sum(axis) - 1).abs() < 1e-4).all())
    return scores, sum_to_one or last.is_squashing


class _LastStep(TorchFunctionMode):
    """Whether a softmax or a sigmoid has come after the last layer. A product shows that it was only a gate."""

    is_squashing = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if name.endswith(("sigmoid", "expit")) or name == "softmax":
            self.is_squashing = "log" not in name
        elif name.startswith(("conv", "linear", "matmul", "addmm", "mm", "bmm", "einsum", "mul")):
            self.is_squashing = False
        return func(*args, **kwargs or {})
