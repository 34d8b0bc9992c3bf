"""Operators that work element by element, with broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tflite import BuiltinOperator as Code

from torch2tfl.ir import IntegerKernel, Layout, Node, Scale, op
from torch2tfl.ir.declaration import Condition, Declare, Result, activate, broadcasting, fused
from torch2tfl.ir.dtypes import ANY, BOOL, FLOAT, INT32, INT64, NUMBER
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.ir.sizes import same_shape


def _unary(code: int, dtypes: frozenset[str] = FLOAT, **facts: Any) -> Declare:
    return op(code, dtypes=dtypes, layout=Layout.ELEMENTWISE, **{"max_rank": 6} | facts)


def _binary(code: int, dtypes: frozenset[str], max_rank: int = 4, **facts: Any) -> Declare:
    return op(code, dtypes=dtypes, max_rank=max_rank, layout=Layout.ELEMENTWISE, **{"result": broadcasting} | facts)


def _truth(node: Node) -> Result:
    return broadcasting(node)[0], torch.bool


def _version(int64: int = 1, broadcast_5d: int = 1) -> Callable[[Node], int]:
    def version(node: Node) -> int:
        if node.x.dtype == torch.int64 and int64 > 1:
            return int64
        return broadcast_5d if node.out.ndim > 4 and not same_shape(node.x.shape, node.y.shape) else 1

    return version


def _arithmetic(code: int, rank: int, table: str, **facts: Any) -> Declare:
    """It has a fused activation. With PotScaleInt16, 16-bit sums would need scales that are powers of two."""
    fields = {"PotScaleInt16": False} if code in (Code.ADD, Code.SUB) else {}
    return _binary(code, facts.pop("dtypes", NUMBER), rank, options=lambda node: (table, fused(node) | fields), **facts)


@_arithmetic(Code.ADD, 6, "AddOptions", version=_version(4), integer=IntegerKernel(Scale.SUM))
def add(x: Tensor, y: Tensor, *, activation: str = "NONE") -> Tensor:
    return activate(x + y, activation)


@_arithmetic(Code.SUB, 5, "SubOptions", version=_version(4, 3), integer=IntegerKernel(Scale.SUM, 2, 5))
def sub(x: Tensor, y: Tensor, *, activation: str = "NONE") -> Tensor:
    return activate(x - y, activation)


@_arithmetic(Code.MUL, 6, "MulOptions", version=_version(5), integer=IntegerKernel(Scale.PRODUCT, 3, 4))
def mul(x: Tensor, y: Tensor, *, activation: str = "NONE") -> Tensor:
    return activate(x * y, activation)


@_arithmetic(Code.DIV, 5, "DivOptions", dtypes=FLOAT | INT32, version=_version(broadcast_5d=2))
def div(x: Tensor, y: Tensor, *, activation: str = "NONE") -> Tensor:
    """Integers truncate, and an integer divisor of zero fails the call."""
    return activate(torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"), activation)


@_binary(Code.FLOOR_DIV, INT32)
def floor_div(x: Tensor, y: Tensor) -> Tensor:
    """The float kernel is left out: it fails the call on a divisor of zero."""
    return x // y


@_binary(Code.FLOOR_MOD, NUMBER)
def floor_mod(x: Tensor, y: Tensor) -> Tensor:
    return x % y


@_binary(Code.POW, FLOAT)
def pow(x: Tensor, y: Tensor) -> Tensor:
    """The integer kernel is left out: it fails the call on a negative exponent."""
    return x**y


@_binary(Code.MAXIMUM, NUMBER, 5, version=_version(broadcast_5d=3), integer=IntegerKernel(Scale.PICKED, 2, 4))
def maximum(x: Tensor, y: Tensor) -> Tensor:
    return torch.maximum(x, y)


@_binary(Code.MINIMUM, NUMBER, 5, version=_version(broadcast_5d=3), integer=IntegerKernel(Scale.PICKED, 2, 4))
def minimum(x: Tensor, y: Tensor) -> Tensor:
    return torch.minimum(x, y)


@_binary(Code.SQUARED_DIFFERENCE, FLOAT, integer=IntegerKernel(Scale.FREE, 2, None, coarse=True))
def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).square()


@_binary(Code.ATAN2, FLOAT, 8, broadcasts=False)
def atan2(x: Tensor, y: Tensor) -> Tensor:
    return torch.atan2(x, y)


@_binary(Code.PRELU, FLOAT, integer=IntegerKernel(Scale.FREE, 1, None))
def prelu(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(x >= 0, x, x * y)


@_binary(Code.EQUAL, NUMBER | BOOL, result=_truth)
def equal(x: Tensor, y: Tensor) -> Tensor:
    return x == y


@_binary(Code.NOT_EQUAL, NUMBER | BOOL, result=_truth)
def not_equal(x: Tensor, y: Tensor) -> Tensor:
    return x != y


@_binary(Code.LESS, NUMBER, result=_truth)
def less(x: Tensor, y: Tensor) -> Tensor:
    return x < y


@_binary(Code.LESS_EQUAL, NUMBER, result=_truth)
def less_equal(x: Tensor, y: Tensor) -> Tensor:
    return x <= y


@_binary(Code.GREATER, NUMBER, result=_truth)
def greater(x: Tensor, y: Tensor) -> Tensor:
    return x > y


@_binary(Code.GREATER_EQUAL, NUMBER, result=_truth)
def greater_equal(x: Tensor, y: Tensor) -> Tensor:
    return x >= y


@_binary(Code.LOGICAL_AND, BOOL)
def logical_and(x: Tensor, y: Tensor) -> Tensor:
    return x & y


@_binary(Code.LOGICAL_OR, BOOL)
def logical_or(x: Tensor, y: Tensor) -> Tensor:
    return x | y


@_binary(Code.BITWISE_XOR, INT32)
def bitwise_xor(x: Tensor, y: Tensor) -> Tensor:
    return x ^ y


@_binary(Code.STABLEHLO_AND, INT32 | INT64, 8, broadcasts=False)
def bitwise_and(x: Tensor, y: Tensor) -> Tensor:
    return x & y


@_binary(Code.SELECT_V2, NUMBER | BOOL, integer=IntegerKernel(Scale.PICKED, 1, 1))
def select(condition: Condition, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


@_unary(Code.CAST, ANY, result=lambda node: (node.x.shape, node.dtype), max_rank=8)
def cast(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


@_unary(Code.LOGICAL_NOT, BOOL)
def logical_not(x: Tensor) -> Tensor:
    return ~x


@_unary(
    Code.ABS,
    FLOAT | INT32,
    version=lambda node: 5 if node.x.dtype == torch.int32 else 1,
    integer=IntegerKernel(Scale.FREE),
)
def abs(x: Tensor) -> Tensor:
    return x.abs()


@_unary(Code.NEG, NUMBER)
def neg(x: Tensor) -> Tensor:
    return -x


@_unary(Code.SIGN, FLOAT | INT32, version=lambda node: 2 if node.x.dtype == torch.int32 else 1)
def sign(x: Tensor) -> Tensor:
    return x.sign()


@_unary(Code.SQUARE)
def square(x: Tensor) -> Tensor:
    return x * x


@_unary(Code.SQRT, integer=IntegerKernel(Scale.FREE, 2, 2, coarse=True))
def sqrt(x: Tensor) -> Tensor:
    return x.sqrt()


@_unary(Code.RSQRT, integer=IntegerKernel(Scale.FREE, coarse=True))
def rsqrt(x: Tensor) -> Tensor:
    """Only for positive values: XNNPACK gives NaN for zero."""
    return x.rsqrt()


@_unary(Code.EXP, integer=IntegerKernel(Scale.FREE, 2, 2, coarse=True))
def exp(x: Tensor) -> Tensor:
    return x.exp()


@_unary(Code.LOG, integer=IntegerKernel(Scale.FREE, 2, 2, coarse=True))
def log(x: Tensor) -> Tensor:
    return x.log()


@_unary(Code.SIN)
def sin(x: Tensor) -> Tensor:
    return x.sin()


@_unary(Code.COS)
def cos(x: Tensor) -> Tensor:
    return x.cos()


@_unary(Code.FLOOR)
def floor(x: Tensor) -> Tensor:
    return x.floor()


@_unary(Code.CEIL)
def ceil(x: Tensor) -> Tensor:
    return x.ceil()


@_unary(Code.ROUND)
def round(x: Tensor) -> Tensor:
    return x.round()


@_unary(Code.LOGISTIC, integer=IntegerKernel(Scale.FIXED, fixed=(1 / 256, -128)))
def logistic(x: Tensor) -> Tensor:
    return x.sigmoid()


@_unary(Code.TANH, integer=IntegerKernel(Scale.FIXED, fixed=(1 / 128, 0)))
def tanh(x: Tensor) -> Tensor:
    return x.tanh()


@_unary(Code.RELU, integer=IntegerKernel(Scale.SUM))
def relu(x: Tensor) -> Tensor:
    return activate(x, "RELU")


@_unary(Code.RELU6, integer=IntegerKernel(Scale.SUM))
def relu6(x: Tensor) -> Tensor:
    return activate(x, "RELU6")


@_unary(Code.RELU_N1_TO_1, integer=IntegerKernel(Scale.SUM, 1, None))
def relu_n1_to_1(x: Tensor) -> Tensor:
    return activate(x, "RELU_N1_TO_1")


@_unary(
    Code.LEAKY_RELU,
    options=lambda node: ("LeakyReluOptions", {"Alpha": node.alpha}),
    integer=IntegerKernel(Scale.SUM, 1, 2),
)
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return torch.nn.functional.leaky_relu(x, alpha)


@_unary(Code.ELU, integer=IntegerKernel(Scale.FREE, 1, None))
def elu(x: Tensor) -> Tensor:
    return torch.nn.functional.elu(x)


@_unary(Code.HARD_SWISH, integer=IntegerKernel(Scale.FREE, 1, None))
def hard_swish(x: Tensor) -> Tensor:
    return torch.nn.functional.hardswish(x)


@_unary(
    Code.GELU,
    options=lambda node: ("GeluOptions", {"Approximate": node.approximate}),
    integer=IntegerKernel(Scale.FREE),
)
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    return torch.nn.functional.gelu(x, approximate="tanh" if approximate else "none")
