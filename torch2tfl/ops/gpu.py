"""Operators that only files for the GPU have."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tflite import BuiltinOperator as Code

from torch2tfl.ops.declare import Integer, Scale, op
from torch2tfl.ops.dtypes import BOOL, NUMBER

if TYPE_CHECKING:
    from torch import Tensor


@op(
    Code.TILE,
    result=lambda node: ([size * n for size, n in zip(node.x.shape, node.multiples, strict=True)], node.x.dtype),
    dtypes=NUMBER | BOOL,
    moves=True,
    operands=lambda node: [node.x, node.multiples],
    integer=Integer(Scale.PICKED, 3, None),
)
def tile(x: Tensor, *, multiples: list[int]) -> Tensor:
    return x.repeat(multiples)
