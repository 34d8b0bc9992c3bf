"""Operators that rearrange elements by a pattern that the shapes alone decide."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any

from tflite import BuiltinOperator as Code
from tflite import MirrorPadMode

from torch2tfl.ops.declare import Integer, Layout, Options, Scale, Type, op
from torch2tfl.ops.dtypes import ANY, BOOL, NUMBER
from torch2tfl.ops.graph import Node
from torch2tfl.ops.lazy import torch
from torch2tfl.ops.sizes import Size, ceil_div, same, simplified, static

if TYPE_CHECKING:
    from torch import Tensor


def _shaped(node: Node) -> Type:
    return node.shape, node.x.dtype


def _padded(node: Node) -> Type:
    return [sum(parts) for parts in zip(node.before, node.x.shape, node.after, strict=True)], node.x.dtype


def _paddings(node: Node) -> list[list[int]]:
    return [list(pair) for pair in zip(node.before, node.after, strict=True)]


def _joined(node: Node) -> Type:
    shape = [next(filter(static, sizes), sizes[0]) for sizes in zip(*(x.shape for x in node.parts), strict=True)]
    shape[node.axis] = sum(x.shape[node.axis] for x in node.parts)
    return shape, node.parts[0].dtype


def _in_blocks(node: Node) -> Type:
    (batch, height, width, channels), block = node.x.shape, node.block
    if node.op is depth_to_space:
        return (batch, height * block, width * block, channels // block**2), node.x.dtype
    return (batch, height // block, width // block, channels * block**2), node.x.dtype


def _reshape_operands(node: Node) -> list[Any]:
    """One dynamic size is left to the kernel, as -1. Without the operand, the result has rank 0."""
    dynamic = [size for size in node.shape if not static(size)]
    wildcard = len(dynamic) == 1 and all(size for size in node.shape if static(size))
    return [node.x, [-1 if wildcard and not static(size) else size for size in node.shape]][: 1 + bool(node.shape)]


def from_either_end(position: Size, size: Size) -> Size:
    """A position that lies a fixed distance before the end of a dynamic axis is a negative number."""
    distance = simplified(position - size)
    return distance if not static(position) and static(distance) and distance < 0 else position


def _strided_operands(node: Node) -> list[Any]:
    ends = [
        0 if same(end, size) else from_either_end(end, size) for end, size in zip(node.end, node.x.shape, strict=True)
    ]
    return [node.x, list(map(from_either_end, node.begin, node.x.shape)), ends, node.strides]


def _strided_options(node: Node) -> Options:
    to_the_end = map(same, node.end, node.x.shape)
    return "StridedSliceOptions", {"EndMask": sum(flag << axis for axis, flag in enumerate(to_the_end))}


@op(
    Code.RESHAPE,
    result=_shaped,
    dtypes=ANY,
    max_rank=64,
    moves=True,
    operands=_reshape_operands,
    integer=Integer(Scale.PICKED, 1, 1),
)
def reshape(x: Tensor, *, shape: list[int]) -> Tensor:
    return x.reshape(shape)


@op(
    Code.TRANSPOSE,
    result=lambda node: ([node.x.shape[axis] for axis in node.perm], node.x.dtype),
    dtypes=ANY,
    max_rank=6,
    moves=True,
    operands=lambda node: [node.x, node.perm],
    version=lambda node: {6: 6, 5: 4}.get(node.x.ndim, {torch.bool: 3, torch.int16: 5}.get(node.x.dtype, 1)),
    integer=Integer(Scale.PICKED, 2, 5),
)
def transpose(x: Tensor, *, perm: list[int]) -> Tensor:
    return x.permute(perm)


@op(
    Code.SLICE,
    result=lambda node: (node.size, node.x.dtype),
    dtypes=NUMBER | BOOL,
    max_rank=5,
    layout=Layout.AXES,
    per_axis={"begin": 0, "size": None},
    moves=True,
    operands=lambda node: [node.x, node.begin, node.size],
    version=lambda node: 5 if node.x.ndim > 4 else 1,
    integer=Integer(Scale.PICKED, 2, 4),
)
def slice(x: Tensor, *, begin: list[int], size: list[int]) -> Tensor:
    return x[tuple(builtins.slice(start, start + length) for start, length in zip(begin, size, strict=True))]


@op(
    Code.STRIDED_SLICE,
    result=lambda node: (
        [ceil_div(end - begin, step) for begin, end, step in zip(node.begin, node.end, node.strides, strict=True)],
        node.x.dtype,
    ),
    dtypes=NUMBER | BOOL,
    max_rank=5,
    layout=Layout.AXES,
    per_axis={"begin": 0, "end": None, "strides": 1},
    moves=True,
    operands=_strided_operands,
    options=_strided_options,
    version=lambda node: 4 if node.x.ndim > 4 else 3 if node.x.dtype == torch.bool else 1,
    integer=Integer(Scale.PICKED, 2, 2),
)
def strided_slice(x: Tensor, *, begin: list[int], end: list[int], strides: list[int]) -> Tensor:
    """Strides are positive, and 0 <= begin <= end <= size."""
    return x[tuple(map(builtins.slice, begin, end, strides))]


@op(
    Code.CONCATENATION,
    result=_joined,
    dtypes=NUMBER | BOOL,
    max_rank=6,
    layout=Layout.AXES,
    moves=True,
    options=lambda node: ("ConcatenationOptions", {"Axis": node.axis}),
    integer=Integer(Scale.PICKED),
)
def concatenation(parts: list[Tensor], *, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@op(
    Code.PAD,
    result=_padded,
    dtypes=NUMBER,
    max_rank=5,
    layout=Layout.AXES,
    per_axis={"before": 0, "after": 0},
    operands=lambda node: [node.x, _paddings(node)],
    version=lambda node: 4 if node.x.ndim > 4 else 1,
    integer=Integer(Scale.PICKED),
)
def pad(x: Tensor, *, before: list[int], after: list[int]) -> Tensor:
    """With zeros. Amounts are never negative."""
    return padv2.kernel(x, torch.zeros(()), before=before, after=after)


@op(
    Code.PADV2,
    result=_padded,
    dtypes=NUMBER,
    max_rank=5,
    layout=Layout.AXES,
    per_axis={"before": 0, "after": 0},
    operands=lambda node: [node.x, _paddings(node), node.value],
    version=lambda node: 4 if node.x.ndim > 4 else 1,
    integer=Integer(Scale.PICKED),
)
def padv2(x: Tensor, value: Tensor, *, before: list[int], after: list[int]) -> Tensor:
    result = value.to(x.dtype).expand([sum(parts) for parts in zip(before, x.shape, after, strict=True)]).clone()
    slice.kernel(result, begin=before, size=x.shape).copy_(x)
    return result


@op(
    Code.MIRROR_PAD,
    result=_padded,
    dtypes=NUMBER,
    max_rank=5,
    layout=Layout.AXES,
    per_axis={"before": 0, "after": 0},
    moves=True,
    operands=lambda node: [node.x, _paddings(node)],
    options=lambda node: ("MirrorPadOptions", {"Mode": MirrorPadMode.REFLECT}),
    integer=Integer(Scale.PICKED),
)
def mirror_pad(x: Tensor, *, before: list[int], after: list[int]) -> Tensor:
    for axis, last in enumerate(size - 1 for size in x.shape):
        x = x.index_select(axis, last - (last - torch.arange(-before[axis], last + 1 + after[axis]).abs()).abs())
    return x


@op(
    Code.BROADCAST_TO,
    result=_shaped,
    dtypes=NUMBER | BOOL,
    layout=Layout.AXES,
    per_axis={"shape": None},
    moves=True,
    operands=lambda node: [node.x, node.shape],
    version=lambda node: 2,
    integer=Integer(Scale.PICKED, 3, 3),
)
def broadcast_to(x: Tensor, *, shape: list[int]) -> Tensor:
    """The input has the result's rank."""
    return x.expand(shape)


@op(
    Code.REVERSE_V2,
    dtypes=NUMBER,
    layout=Layout.AXES,
    moves=True,
    operands=lambda node: [node.x, [node.axis]],
    integer=Integer(Scale.PICKED, 3, 1),
)
def reverse(x: Tensor, *, axis: int) -> Tensor:
    """One axis at a time: old runtimes silently ignore any others."""
    return x.flip(axis)


@op(
    Code.DEPTH_TO_SPACE,
    result=_in_blocks,
    dtypes=NUMBER,
    moves=True,
    options=lambda node: ("DepthToSpaceOptions", {"BlockSize": node.block}),
    integer=Integer(Scale.PICKED, 2, None),
)
def depth_to_space(x: Tensor, *, block: int) -> Tensor:
    return x.unflatten(3, (block, block, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


@op(
    Code.SPACE_TO_DEPTH,
    result=_in_blocks,
    dtypes=NUMBER,
    moves=True,
    options=lambda node: ("SpaceToDepthOptions", {"BlockSize": node.block}),
    integer=Integer(Scale.PICKED, 2, None),
)
def space_to_depth(x: Tensor, *, block: int) -> Tensor:
    return x.unflatten(2, (-1, block)).unflatten(1, (-1, block)).transpose(2, 3).flatten(3)
