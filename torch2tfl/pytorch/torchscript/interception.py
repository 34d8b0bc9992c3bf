"""Finding TorchScript in a model. Most have none, so the translator is imported only once some turns up."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from torch2tfl.pytorch.dispatch import outside_export

PACKAGE = "torchscript"  # of the written code, which counts as the user's
OUR_NAME = "torch2tfl_function"


def without_torchscript(module: nn.Module) -> nn.Module:
    """The module itself if it has none. Otherwise a copy that shares its tensors, and its other submodules."""
    if not any(isinstance(one, torch.jit.ScriptModule) for one in module.modules()):
        return module
    from torch2tfl.pytorch.torchscript.modules import translated_module

    return translated_module(module)


@contextlib.contextmanager
def translated_functions() -> Iterator[None]:
    """Within it, on this thread, a scripted or traced function runs as its translation."""
    original, thread = torch.jit.ScriptFunction.__call__, threading.get_ident()

    @functools.cache
    def translated(function: Any) -> Callable[..., Any]:
        with outside_export():
            from torch2tfl.pytorch.torchscript.modules import translated_function

            return translated_function(function)

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or function.name == OUR_NAME:
            return original(function, *args, **kwargs)
        return translated(function)(*args, **kwargs)

    with mock.patch.object(torch.jit.ScriptFunction, "__call__", call):
        yield
