"""Views. The tracer links each result to its input, so that a write to either shows in both."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import axis_of, replaced
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing.tensor import emit
from torch2tfl.ir import sizes as symbolic
from torch2tfl.ir.sizes import Size, ceil_div, greatest, is_one, known, least, numel, same, same_shape, static
from torch2tfl.ops import tfl

TO_THE_END = 2**62  # export writes an open end as the largest int64


def _moved(op: Any, x: Tensor, **attrs: Any) -> Tensor:
    """A view of a constant keeps the constant's precision, for the folding that may follow."""
    return emit(op, [x], narrow=False, **attrs)[0]


@register_decomp(aten.alias.default, aten.detach.default, aten.lift_fresh.default, aten.contiguous.default)
def alias(x: Tensor, **_: Any) -> Tensor:
    return x


@register_decomp(aten.view.default)
def view(x: Tensor, shape: Sequence[Size]) -> Tensor:
    given = [size for size in shape if not same(size, -1)]
    shape = [numel(x.shape) // numel(given) if same(size, -1) else size for size in shape]
    return x if same_shape(x.shape, shape) else _moved(tfl.reshape, x, shape=shape)


@register_decomp(aten.reshape.default, aten._unsafe_view.default, aten._reshape_alias.default, aten.view_copy.default)
def reshape(x: Tensor, shape: Sequence[Size], *_: Any) -> Tensor:
    return x.view(shape)


@register_decomp(aten.flatten.using_ints)
def flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    start, end = axis_of(start, x.ndim), axis_of(end, x.ndim) + 1
    return x.view([*x.shape[:start], numel(x.shape[start:end]), *x.shape[end:]])


@register_decomp(aten.unflatten.int)
def unflatten(x: Tensor, dim: int, sizes: Sequence[Size]) -> Tensor:
    axis, given = axis_of(dim, x.ndim), numel([size for size in sizes if not same(size, -1)])
    sizes = [x.shape[axis] // given if same(size, -1) else size for size in sizes]
    return x.view([*x.shape[:axis], *sizes, *x.shape[axis + 1 :]])


@register_decomp(aten.unsqueeze.default)
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis = dim % (x.ndim + 1)
    return x.view([*x.shape[:axis], 1, *x.shape[axis:]])


@register_decomp(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {axis_of(dim, x.ndim) for dim in dims}
    return x.view([size for axis, size in enumerate(x.shape) if not (axis in axes and is_one(size))])


@register_decomp(aten.permute.default)
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    perm = [axis_of(dim, x.ndim) for dim in dims]
    return x if perm == sorted(perm) else _moved(tfl.transpose, x, perm=perm)


@register_decomp(aten.transpose.int, aten.t.default)
def transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swap = {axis_of(first, x.ndim): axis_of(second, x.ndim), axis_of(second, x.ndim): axis_of(first, x.ndim)}
    return x.permute([swap.get(axis, axis) for axis in range(x.ndim)])


@register_decomp(aten.expand.default)
def expand(x: Tensor, shape: Sequence[Size], *, implicit: bool = False) -> Tensor:
    own = [*[1] * (len(shape) - x.ndim), *x.shape]
    shape = [size if is_one(old) and not same(size, -1) else old for old, size in zip(own, shape, strict=True)]
    x = x.view(own)
    return x if same_shape(own, shape) else _moved(tfl.broadcast_to, x, shape=shape)


@register_decomp(aten.broadcast_tensors.default)
def broadcast_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = symbolic.broadcast_shapes(*(x.shape for x in tensors))
    return [x.expand(shape) for x in tensors]


def from_the_start(index: Size, size: Size) -> Size:
    """An index that may be negative, as one that is not."""
    if known(index >= 0):
        return index
    return index + size * (1 if known(index < 0) else least(greatest(-index, 0), 1))


def slice_bounds(size: Size, start: Size | None, end: Size | None) -> tuple[Size, Size]:
    def clamped(index: Size | None, default: Size) -> Size:
        if index is None or (static(index) and index >= TO_THE_END):
            return default if index is None else size
        return least(index, size) if known(index >= 0) else least(greatest(from_the_start(index, size), 0), size)

    begin = clamped(start, 0)
    return begin, greatest(clamped(end, size), begin)


def window(x: Tensor, axis: int, begin: Size, length: Size) -> Tensor:
    if same(length, x.shape[axis]):
        return x
    return _moved(tfl.slice, x, begin=replaced([0] * x.ndim, axis, begin), size=replaced(x.shape, axis, length))


@register_decomp(aten.slice.Tensor)
def slice_(x: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1) -> Tensor:
    axis = axis_of(dim, x.ndim)
    begin, end = slice_bounds(x.shape[axis], start, end)
    if same(step, 1) or known(end - begin <= step):
        return window(x, axis, begin, end - begin if same(step, 1) else least(end - begin, 1))
    lists = {"begin": ([0] * x.ndim, begin), "end": (x.shape, end), "strides": ([1] * x.ndim, step)}
    return _moved(tfl.strided_slice, x, **{name: replaced(idle, axis, own) for name, (idle, own) in lists.items()})


@register_decomp(aten.select.int)
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    axis = axis_of(dim, x.ndim)
    row = window(x, axis, from_the_start(index, x.shape[axis]), 1)
    return _moved(tfl.reshape, row, shape=[*x.shape[:axis], *x.shape[axis + 1 :]])


@register_decomp(aten.narrow.default)
def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    start = from_the_start(start, x.shape[dim])
    return aten.slice.Tensor(x, dim, start, start + length)


@register_decomp(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default, aten.split.sizes)
def split_with_sizes(x: Tensor, sizes: Sequence[Size], dim: int = 0) -> list[Tensor]:
    starts = itertools.accumulate(sizes, initial=0)
    if not static(*sizes):  # they add up, and the clamps of a slice would nest without end
        return [window(x, axis_of(dim, x.ndim), start, size) for start, size in zip(starts, sizes, strict=False)]
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@register_decomp(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: Size, dim: int = 0) -> list[Tensor]:
    count = max(ceil_div(x.shape[dim], size), 1) if not same(size, 0) else 1
    return [aten.slice.Tensor(x, dim, i * size, (i + 1) * size) for i in range(count)]


@register_decomp(aten.chunk.default)
def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    if static(x.shape[dim]):
        return NotImplemented
    size = ceil_div(x.shape[dim], chunks)
    return [aten.slice.Tensor(x, dim, i * size, (i + 1) * size) for i in range(chunks)]


@register_decomp(aten.tensor_split.sections)
def tensor_split(x: Tensor, count: int, dim: int = 0) -> list[Tensor]:
    """The first parts are one longer, as far as the remainder goes."""
    starts = [x.shape[dim] // count * i + least(x.shape[dim] % count, i) for i in range(count)]
    return [aten.slice.Tensor(x, dim, *bounds) for bounds in itertools.pairwise([*starts, None])]


register_decomp(aten.vsplit.int)(lambda x, count: x.tensor_split(count, 0))
register_decomp(aten.hsplit.int)(lambda x, count: x.tensor_split(count, min(x.ndim - 1, 1)))
register_decomp(aten.dsplit.int)(lambda x, count: x.tensor_split(count, 2))


@register_decomp(aten.unbind.int)
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@register_decomp(aten.as_strided.default)
def as_strided(x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None = None) -> Tensor:
    index = torch.scalar_tensor(0 if offset is None else offset, dtype=torch.int32)
    for size, stride in zip(shape, strides, strict=True):
        index = index[..., None] + torch.arange(size, dtype=torch.int32) * stride
    return tfl.gather(x.flatten(), index, axis=0)
