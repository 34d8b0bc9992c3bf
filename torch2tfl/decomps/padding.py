"""Padding. Amounts come in pairs from the last axis backwards, and a negative one crops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import as_tensor, replaced
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.ir.sizes import Size, greatest, same, same_shape
from torch2tfl.ops import tfl


def _sides(x: Tensor, amounts: Sequence[Size]) -> tuple[list[Size], list[Size]]:
    """What is added before, and after, each axis of `x`."""
    added = [greatest(amount, 0) for amount in amounts] + [0] * (2 * x.ndim - len(amounts))
    return added[-2::-2], added[::-2]


def _cropped(padded: Tensor, x: Tensor, amounts: Sequence[Size]) -> Tensor:
    """Take the negative amounts off `padded`, which is `x` with the positive ones."""
    amounts = [*amounts, *[0] * (2 * x.ndim - len(amounts))]
    shape = [sum(parts) for parts in zip(amounts[-2::-2], x.shape, amounts[::-2], strict=True)]
    if same_shape(shape, padded.shape):
        return padded
    return tfl.slice(padded, begin=[greatest(-amount, 0) for amount in amounts[-2::-2]], size=shape)


def _nothing(*amounts: Size) -> bool:
    return all(same(amount, 0) for amount in amounts)


@register_decomp(aten.constant_pad_nd.default)
def constant_pad(x: Tensor, amounts: Sequence[Size], value: Any = 0) -> Tensor:
    before, after = _sides(x, amounts)
    if _nothing(*before, *after):
        padded = x
    elif isinstance(value, (int, float)) and value == 0:
        padded = tfl.pad(x, before=before, after=after)
    else:
        padded = tfl.padv2(x, as_tensor(value, x.dtype), before=before, after=after)
    return _cropped(padded, x, amounts)


@register_decomp(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(x: Tensor, amounts: Sequence[Size]) -> Tensor:
    before, after = _sides(x, amounts)
    return _cropped(x if _nothing(*before, *after) else tfl.mirror_pad(x, before=before, after=after), x, amounts)


@register_decomp(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(x: Tensor, amounts: Sequence[Size]) -> Tensor:
    y = x
    for axis, (before, after) in enumerate(zip(*_sides(x, amounts), strict=True)):
        if not _nothing(before, after):
            first, last = (
                y.select(axis, edge).unsqueeze(axis).expand(replaced(y.shape, axis, count))
                for edge, count in ((0, before), (-1, after))
            )
            y = torch.cat([first, y, last], axis)
    return _cropped(y, x, amounts)


@register_decomp(aten._pad_circular.default)
def circular_pad(x: Tensor, amounts: Sequence[Size]) -> Tensor:
    """Unlike the other modes, this one crops first."""
    x = constant_pad(x, [-greatest(-amount, 0) for amount in amounts])
    for axis, (before, after) in enumerate(zip(*_sides(x, amounts), strict=True)):
        if not _nothing(before, after):
            x = torch.cat([x.narrow(axis, x.shape[axis] - before, before), x, x.narrow(axis, 0, after)], axis)
    return x


@register_decomp(aten.pad.default)
def pad(x: Tensor, amounts: Sequence[Size], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode == "constant":
        return constant_pad(x, amounts, 0 if value is None else value)
    return {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}[mode](x, amounts)
