"""Operators that combine the elements along some axes. Axes are never negative."""

from __future__ import annotations

import functools

from tflite import BuiltinOperator as Code
from tflite import TensorType

from torch2tfl.ir import IntegerKernel, Layout, Node, Scale, op
from torch2tfl.ir.declaration import Declare, Result
from torch2tfl.ir.dtypes import BOOL, FLOAT, INT32, NUMBER
from torch2tfl.ir.lazy import Tensor, torch


def _reduced(node: Node) -> Result:
    kept = [(axis, size) for axis, size in enumerate(node.x.shape) if node.keep_dims or axis not in node.axes]
    return [1 if axis in node.axes else size for axis, size in kept], node.x.dtype


def _reduction(code: int, dtypes: frozenset[str], integer: IntegerKernel | None = None) -> Declare:
    return op(
        code,
        result=_reduced,
        dtypes=dtypes,
        max_rank=6,
        layout=Layout.AXES,
        operands=("x", "axes"),
        options=lambda node: ("ReducerOptions", {"KeepDims": node.keep_dims}),
        integer=integer,
    )


def _position(code: int, table: str) -> Declare:
    return op(
        code,
        result=lambda node: (node.x.shape[: node.axis] + node.x.shape[node.axis + 1 :], torch.int32),
        dtypes=FLOAT | INT32,
        operands=("x", "axis"),
        options=lambda node: (table, {"OutputType": TensorType.INT32}),
        integer=IntegerKernel(Scale.FREE, 2, None),
    )


@_reduction(Code.SUM, NUMBER, IntegerKernel(Scale.SUM, 2, None))
def sum(x: Tensor, *, axes: list[int], keep_dims: bool = True) -> Tensor:
    return x.sum(axes, keep_dims, dtype=x.dtype)


@_reduction(Code.MEAN, FLOAT, IntegerKernel(Scale.SUM))
def mean(x: Tensor, *, axes: list[int], keep_dims: bool = True) -> Tensor:
    return x.mean(axes, keep_dims)


@_reduction(Code.REDUCE_MAX, NUMBER, IntegerKernel(Scale.PICKED))
def reduce_max(x: Tensor, *, axes: list[int], keep_dims: bool = True) -> Tensor:
    return x.amax(axes, keep_dims)


@_reduction(Code.REDUCE_MIN, NUMBER, IntegerKernel(Scale.PICKED))
def reduce_min(x: Tensor, *, axes: list[int], keep_dims: bool = True) -> Tensor:
    return x.amin(axes, keep_dims)


@_reduction(Code.REDUCE_PROD, NUMBER)
def reduce_prod(x: Tensor, *, axes: list[int], keep_dims: bool = True) -> Tensor:
    return functools.reduce(lambda y, axis: y.prod(axis, keep_dims, dtype=x.dtype), sorted(axes, reverse=True), x)


@_reduction(Code.REDUCE_ANY, BOOL)
def reduce_any(x: Tensor, *, axes: list[int], keep_dims: bool = True) -> Tensor:
    return x.any(axes, keep_dims)


@_reduction(Code.REDUCE_ALL, BOOL)
def reduce_all(x: Tensor, *, axes: list[int], keep_dims: bool = True) -> Tensor:
    return x.all(axes, keep_dims)


@_position(Code.ARG_MAX, "ArgMaxOptions")
def arg_max(x: Tensor, *, axis: int) -> Tensor:
    """The first of equal elements wins. Drops the axis."""
    return (x.int() if x.dtype == torch.bool else x).argmax(axis).int()


@_position(Code.ARG_MIN, "ArgMinOptions")
def arg_min(x: Tensor, *, axis: int) -> Tensor:
    return (x.int() if x.dtype == torch.bool else x).argmin(axis).int()


@op(Code.CUMSUM, dtypes=NUMBER, layout=Layout.AXES, operands=("x", "axis"), options=lambda node: ("CumsumOptions", {}))
def cumsum(x: Tensor, *, axis: int) -> Tensor:
    return x.cumsum(axis, dtype=x.dtype)


@op(
    Code.TOPK_V2,
    result=lambda node: [((*node.x.shape[:-1], node.k), dtype) for dtype in (node.x.dtype, torch.int32)],
    dtypes=NUMBER,
    operands=("x", "k"),
    integer=IntegerKernel(Scale.KEPT),
)
def topk(x: Tensor, *, k: int) -> tuple[Tensor, Tensor]:
    """Over the last axis, in descending order, with the lower index first among equals."""
    values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k].int()


@op(
    Code.SOFTMAX,
    max_rank=6,
    layout=Layout.LAST_AXIS,
    options=lambda node: ("SoftmaxOptions", {"Beta": 1.0}),
    integer=IntegerKernel(Scale.FIXED, fixed=(1 / 256, -128)),
)
def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


@op(
    Code.LOG_SOFTMAX,
    max_rank=6,
    layout=Layout.LAST_AXIS,
    integer=IntegerKernel(Scale.FIXED, 2, None, fixed=(1 / 16, 127), coarse=True),
)
def log_softmax(x: Tensor) -> Tensor:
    return x.log_softmax(-1)
