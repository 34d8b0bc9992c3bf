"""Operators that draw random numbers. With seeds of 0, each use in a file seeds itself from the system."""

from __future__ import annotations

from tflite import BuiltinOperator as Code

from torch2tfl.ir import Node, op
from torch2tfl.ir.declaration import Declare, OptionsTable
from torch2tfl.ir.lazy import Tensor, torch


def _unseeded(node: Node) -> OptionsTable:
    return "RandomOptions", {}


def _noise(code: int) -> Declare:
    return op(
        code,
        result=lambda node: (node.shape, torch.float32),
        operands=lambda node: [node.shape],
        options=_unseeded,
        random=True,
    )


@_noise(Code.RANDOM_UNIFORM)
def random_uniform(*, shape: list[int]) -> Tensor:
    """Multiples of 2**-23, from 0 up to but without 1."""
    return torch.randint(2**23, shape) / 2**23


@_noise(Code.RANDOM_STANDARD_NORMAL)
def random_normal(*, shape: list[int]) -> Tensor:
    return torch.randn(shape)


@op(
    Code.MULTINOMIAL,
    result=lambda node: ((node.logits.shape[0], node.count), torch.int64),
    operands=("logits", "count"),
    options=_unseeded,
    random=True,
)
def multinomial(logits: Tensor, *, count: int) -> Tensor:
    """For each row of a matrix, with replacement."""
    return logits.softmax(1).multinomial(count, replacement=True)
