"""Elementwise arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import Operand, as_tensor, common_dtype, promote
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing import regions
from torch2tfl.decomps.tracing.tensor import contents
from torch2tfl.ops import tfl


def _scaled(x: Tensor, factor: Any) -> Tensor:
    return x if isinstance(factor, (int, float)) and factor == 1 else x * as_tensor(factor, x.dtype)


@register_decomp(aten.add)
def add(x: Operand, y: Operand, alpha: Any = 1) -> Tensor:
    x, y = promote(x, y)
    return (tfl.logical_or if x.dtype == torch.bool else tfl.add)(x, _scaled(y, alpha))


@register_decomp(aten.sub)
def sub(x: Operand, y: Operand, alpha: Any = 1) -> Tensor:
    x, y = promote(x, y)
    return tfl.sub(x, _scaled(y, alpha))


@register_decomp(aten.rsub)
def rsub(x: Operand, y: Operand, alpha: Any = 1) -> Tensor:
    return sub(y, x, alpha)


@register_decomp(aten.mul)
def mul(x: Operand, y: Operand) -> Tensor:
    x, y = promote(x, y)
    return (tfl.logical_and if x.dtype == torch.bool else tfl.mul)(x, y)


@register_decomp(aten.div)
def div(x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    quotient = tfl.div(*promote(x, y, floating=rounding_mode is None))
    return quotient.trunc() if rounding_mode else quotient


@register_decomp(aten.floor_divide)
def floor_divide(x: Operand, y: Operand) -> Tensor:
    x, y = promote(x, y)
    if not x.is_floating_point():
        return tfl.floor_div(x, y)
    # As Python does it: 1 // 0.1 is 9, though 1 / 0.1 rounds to 10.
    quotient = ((x - tfl.floor_mod(x, y)) / y).round()
    known = contents(y)
    return quotient if known is not None and known.all() else torch.where(y == 0, x / y, quotient)


@register_decomp(aten.remainder)
def remainder(x: Operand, y: Operand) -> Tensor:
    return tfl.floor_mod(*promote(x, y))


@register_decomp(aten.fmod)
def fmod(x: Operand, y: Operand) -> Tensor:
    x, y = promote(x, y)
    if x.is_floating_point():
        return tfl.floor_mod(x.abs(), y.abs()) * x.sign()
    rest = tfl.floor_mod(x, y)
    return torch.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


@register_decomp(aten.pow)
def pow_(x: Operand, exponent: Operand) -> Tensor:
    x = as_tensor(x, common_dtype(x, exponent))
    if isinstance(exponent, (int, float)):
        if not x.is_floating_point() or exponent in range(5):
            return _natural_power(x, int(exponent))
        if exponent in (0.5, -0.5, -1, -2):
            root = x.sqrt() if abs(exponent) == 0.5 else _natural_power(x, -int(exponent))
            return root if exponent > 0 else root.reciprocal()
    exponent = as_tensor(exponent, x.dtype)
    return tfl.pow(x, exponent) if x.is_floating_point() else _integer_power(x, exponent)


def _natural_power(x: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return x if exponent else torch.ones_like(x)
    half = _natural_power(x, exponent // 2)
    square = tfl.square(half) if x.is_floating_point() else half * half
    return square * x if exponent % 2 else square


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """By squaring, for as long as any exponent has bits left."""
    if base.dtype == torch.bool:
        return base | ~exponent

    def step(power: Tensor, square: Tensor, bits: Tensor) -> list[Tensor]:
        return [torch.where(bits % 2 == 1, power * square, power), square * square, bits // 2]

    ones = torch.ones_like(base + exponent)
    power, *_ = regions.loop(lambda *state: (state[2] > 0).any(), step, [ones, base, exponent.abs()])
    return torch.where((exponent < 0) & (base.abs() != 1), 0, power)


@register_decomp(aten.reciprocal)
def reciprocal(x: Tensor) -> Tensor:
    return div(1.0, x)


@register_decomp(aten.rsqrt)
def rsqrt(x: Tensor) -> Tensor:
    """A later pass uses RSQRT where `x` is provably positive."""
    return x.sqrt().reciprocal()


@register_decomp(aten.atan2)
def atan2(x: Tensor, y: Tensor) -> Tensor:
    return tfl.atan2(*promote(x, y, floating=True))


@register_decomp(aten.neg)
def neg(x: Tensor) -> Tensor:
    return tfl.neg(x)


@register_decomp(aten.abs)
def abs_(x: Tensor) -> Tensor:
    return tfl.abs(x) if x.dtype.is_signed else x


@register_decomp(aten.sign, aten.sgn)
def sign(x: Tensor) -> Tensor:
    return tfl.sign(x)


@register_decomp(aten.trunc)
def trunc(x: Tensor) -> Tensor:
    return tfl.floor(x.clamp(min=0)) + tfl.ceil(x.clamp(max=0)) if x.is_floating_point() else x


@register_decomp(aten.round)
def round_(x: Tensor, *, decimals: int = 0) -> Tensor:
    if not x.is_floating_point() or decimals == 0:
        return tfl.round(x) if x.is_floating_point() else x
    scale = 10.0 ** abs(decimals)
    return tfl.round(x * scale) / scale if decimals > 0 else tfl.round(x / scale) * scale


def _on_floats(op: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: op(*promote(x, floating=True))


def _rounding(op: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: op(x) if x.is_floating_point() else x


register_decomp(aten.floor)(_rounding(tfl.floor))
register_decomp(aten.ceil)(_rounding(tfl.ceil))
register_decomp(aten.sqrt)(_on_floats(tfl.sqrt))
register_decomp(aten.exp)(_on_floats(tfl.exp))
register_decomp(aten.log)(_on_floats(tfl.log))
register_decomp(aten.sin)(_on_floats(tfl.sin))
register_decomp(aten.cos)(_on_floats(tfl.cos))
register_decomp(aten.tanh)(_on_floats(tfl.tanh))
register_decomp(aten.sigmoid)(_on_floats(tfl.logistic))
