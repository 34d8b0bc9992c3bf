"""Random weights: the same on every run, and noticed."""

import contextlib
import random
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode


def seed() -> None:
    """Always the same seed, whatever --seed says, so that `convert` and `verify` build the same model."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


@contextlib.contextmanager
def kept_generators() -> Iterator[None]:
    """Undoes `seed`, and all draws."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        yield


class RandomDraws(TorchFunctionMode):
    """Watches a model being built, and remembers the memory that was drawn at random and never loaded or trained."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "backward":
            self._drawn.clear()
        elif name == "copy_" and _plain(result):
            self._drawn.discard(result.untyped_storage())
        elif name.endswith(("uniform_", "normal_", "rand", "randn")) and _plain(result):
            self._drawn.add(result.untyped_storage())
        return result

    def parameters_of(self, model: nn.Module) -> list[str]:
        return [name for name, value in model.named_parameters() if _plain(value) and self._holds(value)]

    def _holds(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._drawn


def _plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
