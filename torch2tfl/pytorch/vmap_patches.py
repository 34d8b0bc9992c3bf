"""Patches, during export only, for code under `torch.vmap`, such as the attention masks of transformers."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing


@contextlib.contextmanager
def vmap_patches() -> Iterator[None]:
    with (
        mock.patch("torch._dynamo._trace_wrapped_higher_order_op.mod_index", _index),
        mock.patch("torch._functorch.predispatch._remove_batch_dim_impl", _remove_batch_dim),
    ):
        yield


def _index(x: Tensor, indices: list[Tensor]) -> Tensor:
    """The original only adds a gradient, and export records it as a call of an opaque function."""
    return torch.ops.aten.index(x, indices) if indices else x


def _remove_batch_dim(*args: Any) -> Tensor:
    """Export records this call whole. It would record the steps inside too, on a tensor that it has never seen."""
    with disable_proxy_modes_tracing():
        return torch._C._functorch._remove_batch_dim(*args)
