"""Plain buffers in place of the opaque objects in which quantized layers keep their weights."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torch2tfl.ops.quantized import PACKED_FLOAT16, PACKED_INT8


@dataclass(frozen=True)
class Stored:
    """A buffer. Export swaps buffers for tensors of its own, so it is looked up at each use."""

    owner: nn.Module
    name: str

    def __call__(self) -> Any:
        return self.owner._buffers[self.name]


@dataclass(frozen=True)
class Layer:
    """A dense layer, or a convolution with its settings. Those of a 1-D convolution are 2-D, as in PyTorch."""

    weight: Stored
    bias: Stored
    settings: dict[str, list[int]] = field(default_factory=dict)
    groups: int = 1


@dataclass(frozen=True)
class Table:
    """An embedding, whose rows are symmetric 8-bit weights and a shift for each."""

    weight: Stored
    shifts: Stored


@dataclass(frozen=True)
class Cell:
    """One direction of one recurrent layer."""

    input: Layer
    hidden: Layer


def has_packed_weights(module: nn.Module) -> bool:
    return bool(_places(module))


def unpack_weights(module: nn.Module) -> None:
    """A `Snapshot` undoes it."""
    for owner, variables, name in _places(module):
        variables[name] = _unpacked(variables[name], owner)


def _places(module: nn.Module) -> list[tuple[nn.Module, dict[str, Any], str]]:
    holders = ((owner, variables) for owner in module.modules() for variables in (vars(owner), owner._buffers))
    return [(owner, variables, name) for owner, variables in holders for name, x in variables.items() if _is_packed(x)]


def _is_packed(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and all(map(_is_packed, value))
    if isinstance(value, torch.ScriptObject):
        return _class_of(value).startswith(("quantized.", "rnn."))
    return isinstance(value, Tensor) and value.is_quantized


def _class_of(packed: Any) -> str:
    return packed._type().qualified_name().removeprefix("__torch__.torch.classes.")


def _unpacked(packed: Any, owner: nn.Module) -> Any:
    def stored(x: Tensor | None, kind: str) -> Stored:
        name = f"_{len(owner._buffers)}_{kind}"
        owner._buffers[name] = x if x is None else x.detach()
        return Stored(owner, name)

    if isinstance(packed, list | tuple):
        return type(packed)(_unpacked(one, owner) for one in packed)
    if isinstance(packed, Tensor):
        return packed.dequantize()
    kind = _class_of(packed)
    if kind.startswith("rnn."):
        (*_, layers), _ = packed.__getstate__()
        return Cell(*_unpacked(layers, owner))
    if kind.startswith("quantized.Embedding"):
        table = packed.unpack()
        scales, zero_points = (
            x.float()[:, None] for x in (table.q_per_channel_scales(), table.q_per_channel_zero_points())
        )
        # `int_repr` would give two 4-bit integers in each byte.
        integers = (table.dequantize() / scales + zero_points).round() - 128
        return Table(stored(integers * scales, PACKED_INT8), stored((128 - zero_points) * scales, "shifts"))
    weight, bias = packed.unpack()
    tensors = stored(weight.dequantize(), PACKED_INT8 if weight.is_quantized else PACKED_FLOAT16), stored(bias, "bias")
    if kind.startswith("quantized.Linear"):
        return Layer(*tensors)
    names = ["stride", "padding", "dilation", *["output_padding"] * packed.transpose()]
    return Layer(*tensors, {name: getattr(packed, name)() for name in names}, packed.groups())
