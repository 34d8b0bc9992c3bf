"""Operators that connect symbolic sizes with the tensors that hold them when the file runs."""

from __future__ import annotations

from tflite import BuiltinOperator as Code
from tflite import TensorType

from torch2tfl.ir import op
from torch2tfl.ir.dtypes import ANY
from torch2tfl.ir.lazy import Tensor, torch


@op(None, dtypes=ANY, folds=False)
def define(x: Tensor, *, size: int) -> Tensor:
    """From here on, the symbol `size` is the one element of `x`, which has rank 0."""
    return x


@op(None, result=lambda node: ((), torch.int32), folds=False)
def number(*, size: int) -> Tensor:
    """A symbolic number as a tensor, for the serializer to compute as it does an operator's sizes."""
    return torch.tensor(size, dtype=torch.int32)


@op(
    Code.SHAPE,
    result=lambda node: ((node.x.ndim,), torch.int32),
    dtypes=ANY,
    max_rank=64,
    options=lambda node: ("ShapeOptions", {"OutType": TensorType.INT32}),
)
def shape(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int32)


@op(Code.RANGE, result=lambda node: ((node.length,), torch.int32), operands=lambda node: [0, node.length, 1])
def range(*, length: int) -> Tensor:
    return torch.arange(length, dtype=torch.int32)
