"""Operators that rearrange elements by a pattern that the shapes alone decide."""

from __future__ import annotations

import builtins
import operator
from typing import Any

from tflite import BuiltinOperator as Code
from tflite import MirrorPadMode

from torch2tfl.ir import IntegerKernel, Layout, Node, Scale, op
from torch2tfl.ir.declaration import Declare, Index, OptionsTable, Result
from torch2tfl.ir.dtypes import ANY, BOOL, NUMBER
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.ir.sizes import Size, ceil_div, same, simplified, static


def _shaped(node: Node) -> Result:
    return node.shape, node.x.dtype


def _padded(node: Node) -> Result:
    return [sum(parts) for parts in zip(node.before, node.x.shape, node.after, strict=True)], node.x.dtype


def _tiled(node: Node) -> Result:
    return [size * n for size, n in zip(node.x.shape, node.multiples, strict=True)], node.x.dtype


def _paddings(node: Node) -> list[list[int]]:
    return [list(pair) for pair in zip(node.before, node.after, strict=True)]


def _joined(node: Node) -> Result:
    shape = [next(filter(static, sizes), sizes[0]) for sizes in zip(*(x.shape for x in node.parts), strict=True)]
    shape[node.axis] = sum(x.shape[node.axis] for x in node.parts)
    return shape, node.parts[0].dtype


def _in_blocks(node: Node) -> Result:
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


def _strided_options(node: Node) -> OptionsTable:
    to_the_end = map(same, node.end, node.x.shape)
    return "StridedSliceOptions", {"EndMask": sum(flag << axis for axis, flag in enumerate(to_the_end))}


def moving(code: int, versions: tuple[int, int | None] = (2, 3), **facts: Any) -> Declare:
    """`versions` are those of its int8 and int16 kernels."""
    usual = {"dtypes": NUMBER | BOOL, "moves": True, "layout": Layout.AXES if "per_axis" in facts else Layout.FIXED}
    return op(code, integer=IntegerKernel(Scale.PICKED, *versions), **usual | facts)


def _padding(code: int, *operands: str, **facts: Any) -> Declare:
    facts |= {"per_axis": {"before": 0, "after": 0}, "operands": ("x", _paddings, *operands)}
    return moving(code, result=_padded, dtypes=NUMBER, max_rank=5, **facts)


def _blocks(code: int, table: str) -> Declare:
    facts = {"result": _in_blocks, "options": lambda node: (table, {"BlockSize": node.block})}
    return moving(code, (2, None), dtypes=NUMBER, **facts)


@moving(Code.RESHAPE, (1, 1), result=_shaped, dtypes=ANY, max_rank=64, operands=_reshape_operands)
def reshape(x: Tensor, *, shape: list[int]) -> Tensor:
    return x.reshape(shape)


@op(Code.RESHAPE, dtypes=ANY, max_rank=64, folds=False)
def barrier(x: Tensor, shape: Index) -> Tensor:
    """`x`, whose own shape that is. The runtime prepares what follows only once this has run."""
    return x.reshape(shape.tolist())


@moving(
    Code.TRANSPOSE,
    (2, 5),
    result=lambda node: ([node.x.shape[axis] for axis in node.perm], node.x.dtype),
    dtypes=ANY,
    max_rank=6,
    operands=("x", "perm"),
    version=lambda node: {6: 6, 5: 4}.get(node.x.ndim, {torch.bool: 3, torch.int16: 5}.get(node.x.dtype, 1)),
)
def transpose(x: Tensor, *, perm: list[int]) -> Tensor:
    return x.permute(perm)


@moving(
    Code.SLICE,
    (2, 4),
    result=lambda node: (node.size, node.x.dtype),
    max_rank=5,
    per_axis={"begin": 0, "size": None},
    operands=("x", "begin", "size"),
    version=lambda node: 5 if node.x.ndim > 4 else 1,
)
def slice(x: Tensor, *, begin: list[int], size: list[int]) -> Tensor:
    return x[tuple(builtins.slice(start, start + length) for start, length in zip(begin, size, strict=True))]


@moving(
    Code.STRIDED_SLICE,
    (2, 2),
    result=lambda node: (list(map(ceil_div, map(operator.sub, node.end, node.begin), node.strides)), node.x.dtype),
    max_rank=5,
    per_axis={"begin": 0, "end": None, "strides": 1},
    operands=_strided_operands,
    options=_strided_options,
    version=lambda node: 4 if node.x.ndim > 4 else 3 if node.x.dtype == torch.bool else 1,
)
def strided_slice(x: Tensor, *, begin: list[int], end: list[int], strides: list[int]) -> Tensor:
    """Strides are positive, and 0 <= begin <= end <= size."""
    return x[tuple(map(builtins.slice, begin, end, strides))]


@moving(
    Code.CONCATENATION,
    result=_joined,
    max_rank=6,
    layout=Layout.AXES,
    options=lambda node: ("ConcatenationOptions", {"Axis": node.axis}),
)
def concatenation(parts: list[Tensor], *, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@_padding(Code.PAD, moves=False, version=lambda node: 4 if node.x.ndim > 4 else 1)
def pad(x: Tensor, *, before: list[int], after: list[int]) -> Tensor:
    """With zeros. Amounts are never negative."""
    return padv2.kernel(x, torch.zeros(()), before=before, after=after)


@_padding(Code.PADV2, "value", moves=False, version=lambda node: 4 if node.x.ndim > 4 else 1)
def padv2(x: Tensor, value: Tensor, *, before: list[int], after: list[int]) -> Tensor:
    result = value.to(x.dtype).expand([sum(parts) for parts in zip(before, x.shape, after, strict=True)]).clone()
    slice.kernel(result, begin=before, size=x.shape).copy_(x)
    return result


@_padding(Code.MIRROR_PAD, options=lambda node: ("MirrorPadOptions", {"Mode": MirrorPadMode.REFLECT}))
def mirror_pad(x: Tensor, *, before: list[int], after: list[int]) -> Tensor:
    for axis, last in enumerate(size - 1 for size in x.shape):
        x = x.index_select(axis, last - (last - torch.arange(-before[axis], last + 1 + after[axis]).abs()).abs())
    return x


@moving(
    Code.BROADCAST_TO, (3, 3), result=_shaped, per_axis={"shape": None}, operands=("x", "shape"), version=lambda _: 2
)
def broadcast_to(x: Tensor, *, shape: list[int]) -> Tensor:
    """The input has the result's rank."""
    return x.expand(shape)


@moving(Code.REVERSE_V2, (3, 1), dtypes=NUMBER, layout=Layout.AXES, operands=lambda node: [node.x, [node.axis]])
def reverse(x: Tensor, *, axis: int) -> Tensor:
    """One axis at a time: old runtimes silently ignore any others."""
    return x.flip(axis)


@_blocks(Code.DEPTH_TO_SPACE, "DepthToSpaceOptions")
def depth_to_space(x: Tensor, *, block: int) -> Tensor:
    return x.unflatten(3, (block, block, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


@_blocks(Code.SPACE_TO_DEPTH, "SpaceToDepthOptions")
def space_to_depth(x: Tensor, *, block: int) -> Tensor:
    return x.unflatten(2, (-1, block)).unflatten(1, (-1, block)).transpose(2, 3).flatten(3)


@moving(Code.TILE, (3, None), result=_tiled, operands=("x", "multiples"))
def tile(x: Tensor, *, multiples: list[int]) -> Tensor:
    return x.repeat(multiples)
