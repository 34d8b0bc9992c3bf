"""PyTorch's settings that the caller may have changed, and that must not change the file."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from torch2tfl.fileformat.nesting import room_for_nesting

_CALLERS_DTYPE: ContextVar[torch.dtype] = ContextVar("the caller's default dtype")


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """For our own arithmetic: no autocast or inference mode, and new tensors are float32 and on the CPU."""
    token = _CALLERS_DTYPE.set(_CALLERS_DTYPE.get(torch.get_default_dtype()))
    try:
        with _settings(torch.float32), room_for_nesting():
            yield
    finally:
        _CALLERS_DTYPE.reset(token)


def model_settings(least: torch.dtype | None = None) -> contextlib.AbstractContextManager[None]:
    """For the model's code: the same, but with the caller's default dtype, which its weights are likely to have."""
    dtype = _CALLERS_DTYPE.get(torch.get_default_dtype())
    return _settings(torch.promote_types(dtype, least or dtype))


@contextlib.contextmanager
def _settings(dtype: torch.dtype) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if torch.get_default_device().type != "cpu":  # naming a device slows every call
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        yield
