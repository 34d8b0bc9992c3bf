"""Reading at positions that a tensor gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import axis_of, replaced
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing.tensor import untraced, value_of, wrap
from torch2tfl.ir import Constant, Value
from torch2tfl.ir.sizes import Size, broadcast_shapes, is_one, numel, same
from torch2tfl.ops import tfl

Indices = Sequence[Tensor | None]


def positions(length: Size) -> Tensor:
    return torch.arange(length, dtype=torch.int32)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector as a tensor that broadcasts over all axes but one."""
    return vector.view(replaced([1] * rank, axis, vector.shape[0]))


def is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _never_negative(value: Value, depth: int = 8) -> bool:
    if isinstance(value, Constant):
        with untraced():
            return bool((value.tensor() >= 0).all())
    node = value.node
    if node is None or not depth or value.dtype not in (torch.int32, torch.int64):
        return False
    if node.op in (tfl.range, tfl.where, tfl.arg_max, tfl.arg_min) or (node.op is tfl.topk and value is not node.out):
        return True
    keeps_sign = node.op.moves or node.op in (tfl.cast, tfl.add, tfl.mul, tfl.floor_div)
    return keeps_sign and all(_never_negative(node.inputs[i], depth - 1) for i in node.op.data(node.inputs))


def wrapped(index: Tensor, size: Size) -> Tensor:
    """An index that may count from the end, as an int32 that does not."""
    index = index.int()
    return index if _never_negative(value_of(index)) else torch.where(index < 0, index + size, index)


def unexpanded(x: Tensor) -> Tensor:
    """What `x` is an expansion of, with the same rank."""
    node = value_of(x).made_by(tfl.broadcast_to)
    return wrap(node.x) if node else x


@dataclass(frozen=True)
class Located:
    """Advanced indices as one: `x.permute(order)`, with the indexed axes merged, is read at `index` along `axis`."""

    order: list[int]
    merged: Tensor
    axis: int
    index: Tensor


def locate(x: Tensor, indices: Indices) -> Located:
    axes: list[int] = []
    flat, axis = None, 0
    for index in indices:
        if index is None:
            axis += 1
            continue
        span = index.ndim if is_mask(index) else 1
        size = numel(x.shape[axis : axis + span])
        index = index.flatten().nonzero().flatten().int() if is_mask(index) else wrapped(index, size)
        flat = index if flat is None else flat * size + index
        axes += range(axis, axis + span)
        axis += span
    assert flat is not None
    # The indexed axes keep their place if they are neighbours, and otherwise come first.
    first = axes[0] if axes and axes[-1] - axes[0] < len(axes) else 0
    others = [axis for axis in range(x.ndim) if axis not in axes]
    order, sizes = others[:first] + axes + others[first:], [x.shape[axis] for axis in others]
    merged = x.permute(order).reshape([*sizes[:first], numel([x.shape[axis] for axis in axes]), *sizes[first:]])
    return Located(order, merged, first, flat)


@register_decomp(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: Indices) -> Tensor:
    found = locate(x, indices)
    return tfl.gather(found.merged, found.index, axis=found.axis)


@register_decomp(aten.embedding.default)
def embedding(table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return tfl.gather(table, ids, axis=0)


@register_decomp(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return tfl.gather(x, index.flatten(), axis=axis_of(dim, x.ndim)) if x.ndim else x


@register_decomp(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    return tfl.gather(x.flatten(), wrapped(index, numel(x.shape)), axis=0)


def cropped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """The corner of `x` that has this shape, which is no larger."""
    return x if all(map(same, x.shape, shape)) else tfl.slice(x, begin=[0] * x.ndim, size=list(shape))


@register_decomp(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    shape = index.shape
    if same(numel(shape), 0):
        return x.new_zeros(shape)
    x, index = torch.atleast_1d(x, index)
    axis = axis_of(dim, x.ndim)
    x = cropped(x, replaced(index.shape, axis, x.shape[axis]))
    source = unexpanded(index)
    if all(map(is_one, source.shape[axis + 1 :])):  # whole rows move together
        return _read_rows(x, source.view(source.shape[: axis + 1]).expand(index.shape[: axis + 1])).view(shape)
    return _read_rows(x.movedim(axis, -1), index.movedim(axis, -1)).movedim(-1, axis)


def _read_rows(x: Tensor, index: Tensor) -> Tensor:
    """Along the axis of `x` that is the last of `index`."""
    axis, source = index.ndim - 1, unexpanded(index)
    if all(map(is_one, source.shape[:-1])):
        return tfl.gather(x, source.flatten().expand(index.shape[-1]), axis=axis)
    return tfl.batch_gather(x, index, batch_dims=axis)


@register_decomp(aten.take_along_dim.default)
def take_along_dim(x: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return take(x, index.flatten())
    axis = axis_of(dim, x.ndim)
    shape = broadcast_shapes(replaced(x.shape, axis, 1), index.shape)
    return gather(x.expand(replaced(shape, axis, -1)), axis, wrapped(index, x.shape[axis]).expand(shape))
