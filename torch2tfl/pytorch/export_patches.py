"""Patches, during export only, for functions whose own code export cannot follow, or only slowly."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from torch2tfl.pytorch.claimed_functions import claimed_functions
from torch2tfl.pytorch.dispatch import named_arguments
from torch2tfl.pytorch.packed_sequences import unchecked_packed_arguments
from torch2tfl.pytorch.torchscript import translated_functions

aten = torch.ops.aten


@contextlib.contextmanager
def export_patches() -> Iterator[None]:
    recurrent = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
    shape_rules = {**dict.fromkeys(recurrent, _recurrent_shapes), aten.istft.default: _istft_shape}
    shape_rules[aten.max_pool1d.default] = _max_pool1d
    keys = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
    with contextlib.ExitStack() as stack:
        for operator, rule in shape_rules.items():
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels, dict.fromkeys(keys, rule)))
            operator._dispatch_cache.clear()
        stack.enter_context(claimed_functions())
        stack.enter_context(translated_functions())
        stack.enter_context(unchecked_packed_arguments())
        # Its planner for einsum reads every size as a number. We plan the products ourselves.
        stack.enter_context(mock.patch.object(torch.backends.opt_einsum, "is_available", lambda: False))
        # A distribution checks its arguments with a Python `if` on their values.
        stack.enter_context(mock.patch.object(torch.distributions.Distribution, "_validate_args", False))
        for kind in (torch.SymInt, torch.SymFloat):
            for name in ("__floordiv__", "__rfloordiv__"):
                stack.enter_context(mock.patch.object(kind, name, _floor_division(getattr(kind, name), "rf" in name)))
        yield


def _floor_division(original: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Any, Any], Any]:
    """Export takes `24 // 0.1` for floor(24 / 0.1), which is 240. Python starts from the remainder, and gets 239."""

    def divide(self: Any, other: Any) -> Any:
        a, b = (other, self) if reflected else (self, other)
        if not isinstance(b, float | torch.SymFloat) or (isinstance(b, float) and (b * 1024).is_integer()):
            return original(self, other)
        a = torch.sym_float(a)
        return torch.sym_float(round((a - a % b) / b))

    return divide


def _recurrent_shapes(x: Tensor, state: Any, *options: Any) -> tuple[Tensor, ...]:
    """Export would unroll the layer."""
    *_, bidirectional, batch_first = options
    states = [state] if isinstance(state, Tensor) else state
    steps = x.transpose(0, 1) if batch_first else x
    for part in states:
        torch._check(part.shape[1] == steps.shape[1], lambda: "the state's batch size is not the input's")
    output = x.new_empty(*steps.shape[:2], states[0].shape[2] * (2 if bidirectional else 1))
    return output.transpose(0, 1) if batch_first else output, *(part.new_empty(part.shape) for part in states)


def _max_pool1d(x: Tensor, *options: Any) -> Tensor:
    """Without gradients, PyTorch takes a shortcut that fixes the length."""
    return aten.max_pool1d_with_indices(x, *options)[0]


def _istft_shape(*args: Any, **kwargs: Any) -> Tensor:
    """Export would loop over the samples of a frame."""
    given = named_arguments(aten.istft.default, args, kwargs)
    spectrum, size, length = given["self"], given["n_fft"], given.get("length")
    if length is None:
        margins = size // 2 * 2 if given.get("center", True) else 0
        length = size + (given.get("hop_length") or size // 4) * (spectrum.shape[-1] - 1) - margins
    dtype = spectrum.dtype if given.get("return_complex") else spectrum.dtype.to_real()
    return spectrum.new_empty((*spectrum.shape[:-2], length), dtype=dtype)
