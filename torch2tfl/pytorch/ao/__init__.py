"""Exporting models that torch.ao has quantized, which torch.export cannot trace.

During export a quantized tensor is the floats that it stands for, rounded by `tfl.fake_quantize`, and a quantized
operator is its float form. The quantizer turns these back into integer kernels with the model's own scales.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch2tfl.pytorch.ao.fake_quantizers import fake_quantizers_of, freeze_observers, observer_notices
from torch2tfl.pytorch.ao.packed_weights import has_packed_weights, unpack_weights
from torch2tfl.pytorch.ao.quantized_tensors import QuantizedTensors

_QUANTIZED = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")


def rounds(module: torch.nn.Module) -> bool:
    """Whether it has quantized layers or fake quantizers."""
    return _has_quantized_layers(module) or bool(fake_quantizers_of(module))


def _has_quantized_layers(module: torch.nn.Module) -> bool:
    return has_packed_weights(module) or any(type(one).__module__.startswith(_QUANTIZED) for one in module.modules())


@contextlib.contextmanager
def as_floats(module: torch.nn.Module) -> Iterator[WeakIdKeyDictionary]:
    """It needs `in_eval_mode` round it, which puts the module back. Yields the grid of each quantized tensor."""
    freeze_observers(module)
    if not _has_quantized_layers(module):
        yield WeakIdKeyDictionary()
        return
    unpack_weights(module)
    tensors = QuantizedTensors(module)
    vars(module)["_call_impl"] = functools.partial(tensors.call, module._call_impl)
    yield tensors.grids
