"""The float forms of the operators in `torch.ops.quantized`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch2tfl.pytorch.ao.packed_weights import Cell, Layer, Table


def _linear(x: Tensor, layer: Layer, reduce_range: bool = False) -> Tensor:
    return F.linear(x, layer.weight(), layer.bias())


def _convolution(function: Callable[..., Tensor], axes: int, x: Tensor, layer: Layer, reduce: bool = False) -> Tensor:
    weight = layer.weight().squeeze(2) if axes == 1 else layer.weight()
    settings = {name: sizes[-axes:] for name, sizes in layer.settings.items()}
    return function(x, weight, layer.bias(), groups=layer.groups, **settings)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


def _embedding(table: Table, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    return F.embedding(indices, table.weight()) + F.embedding(indices, table.shifts())


def _embedding_bag(
    table: Table,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """PyTorch's kernel sums, whatever the mode."""
    rows, positions = _embedding(table, indices.flatten()), torch.arange(indices.numel()).view(indices.shape)
    options: Any = {"per_sample_weights": per_sample_weights, "include_last_offset": include_last_offset}
    return F.embedding_bag(positions, rows, offsets, mode="sum", **options)


def _recurrent(function: Callable[..., Any], *args: Any, dtype: Any = None, use_dynamic: bool = True) -> Any:
    """The cells come after the input and the state, and for a packed sequence after its batch sizes too."""
    at = next(at for at, x in enumerate(args) if isinstance(x, list | tuple) and isinstance(x[0], Cell))
    cells: Sequence[Cell] = args[at]
    tensors = [get() for one in cells for get in (one.input.weight, one.hidden.weight, one.input.bias, one.hidden.bias)]
    return function(*args[:at], tensors, True, *args[at + 2 :])


def _cell(function: Callable[..., Any], x: Tensor, state: Any, input: Layer, hidden: Layer, *_: Any) -> Any:
    return function(x, state, input.weight(), hidden.weight(), input.bias(), hidden.bias())


_CONVOLUTIONS = {
    f"{kind}{axes}d": functools.partial(_convolution, getattr(F, f"{kind}{axes}d"), axes)
    for kind in ("conv", "conv_transpose")
    for axes in (1, 2, 3)
}
_LAYERS: dict[str, Callable[..., Tensor]] = {"linear": _linear, **_CONVOLUTIONS}

# Each takes the operator's arguments but for the result's scale and zero point. A name may also have `_relu` in it.
QUANTIZED_RESULT: dict[str, Callable[..., Tensor]] = {
    **_LAYERS,
    **{f"batch_norm{axes}": _batch_norm for axes in ("", "1d", "2d", "3d")},
    **dict.fromkeys(("add", "add_scalar"), lambda x, y: x + y),
    **dict.fromkeys(("mul", "mul_scalar"), lambda x, y: x * y),
    "cat": torch.cat,
    "celu": F.celu,
    "clamp": torch.clamp,
    "conv2d_add": lambda x, other, layer: _LAYERS["conv2d"](x, layer) + other,
    "dropout": lambda x, *_: x.clone(),
    "elu": torch.ops.aten.elu,
    "group_norm": F.group_norm,
    "hardswish": F.hardswish,
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
    "layer_norm": F.layer_norm,
    "leaky_relu": lambda x, slope, inplace: F.leaky_relu(x, slope),
    "linear_leaky_relu": lambda x, layer, slope: F.leaky_relu(_linear(x, layer), slope),
    "linear_tanh": lambda x, layer: _linear(x, layer).tanh(),
    "matmul": torch.matmul,
    "max_pool1d": F.max_pool1d,
    "max_pool2d": F.max_pool2d,
    "prelu": lambda x, weight: F.prelu(x, weight.flatten()),
    "relu6": F.relu6,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "threshold": F.threshold,
}

FLOAT_RESULT: dict[str, Callable[..., Any]] = {
    **{f"{name}_dynamic": function for name, function in _LAYERS.items()},
    **dict.fromkeys(("embedding_byte", "embedding_4bit"), _embedding),
    **dict.fromkeys(("embedding_bag_byte", "embedding_bag_4bit"), _embedding_bag),
    **dict.fromkeys(("linear_unpack", "linear_unpack_fp16"), lambda layer: (layer.weight(), layer.bias())),
    **{f"quantized_{kind}": functools.partial(_recurrent, getattr(torch, kind)) for kind in ("lstm", "gru")},
    **{
        f"quantized_{kind}_cell_dynamic": functools.partial(_cell, getattr(torch, f"{kind}_cell"))
        for kind in ("lstm", "gru", "rnn_relu", "rnn_tanh")
    },
    "linear_dynamic_fp16": _linear,
}
