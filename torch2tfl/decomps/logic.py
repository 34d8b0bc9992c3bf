"""Comparisons, choices, and operations on booleans and bits."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch2tfl.decomps.operands import Operand, as_tensor, common_dtype, promote
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.ops import tfl

Binary = Callable[[Operand, Operand], Tensor]


def _promoting(op: Binary, on_booleans: Binary | None = None) -> Binary:
    def rule(x: Operand, y: Operand) -> Tensor:
        x, y = promote(x, y)
        return on_booleans(x, y) if on_booleans and x.dtype == torch.bool else op(x, y)

    return rule


def _logical(op: Binary) -> Binary:
    return lambda x, y: op(x.bool(), y.bool())


register_decomp(aten.eq)(_promoting(tfl.equal))
register_decomp(aten.ne)(_promoting(tfl.not_equal))
register_decomp(aten.lt)(_promoting(tfl.less))
register_decomp(aten.le)(_promoting(tfl.less_equal))
register_decomp(aten.gt)(_promoting(tfl.greater))
register_decomp(aten.ge)(_promoting(tfl.greater_equal))
register_decomp(aten.maximum, aten.clamp_min)(_promoting(tfl.maximum, tfl.logical_or))
register_decomp(aten.minimum, aten.clamp_max)(_promoting(tfl.minimum, tfl.logical_and))
register_decomp(aten.logical_and)(_logical(tfl.logical_and))
register_decomp(aten.logical_or)(_logical(tfl.logical_or))
register_decomp(aten.logical_xor)(_logical(tfl.not_equal))
register_decomp(aten.bitwise_and, aten.__and__)(_promoting(tfl.bitwise_and, tfl.logical_and))
register_decomp(aten.bitwise_or, aten.__or__)(_promoting(lambda x, y: x - (x & y) + y, tfl.logical_or))
register_decomp(aten.bitwise_xor, aten.__xor__)(_promoting(tfl.bitwise_xor, tfl.not_equal))


def _ignoring_nan(op: Binary) -> Binary:
    def rule(x: Tensor, y: Tensor) -> Tensor:
        x, y = promote(x, y)
        return torch.where(x.isnan(), y, torch.where(y.isnan(), x, op(x, y))) if x.is_floating_point() else op(x, y)

    return rule


register_decomp(aten.fmax)(_ignoring_nan(torch.maximum))
register_decomp(aten.fmin)(_ignoring_nan(torch.minimum))


@register_decomp(aten.logical_not)
def logical_not(x: Tensor) -> Tensor:
    return tfl.logical_not(x.bool())


@register_decomp(aten.bitwise_not)
def bitwise_not(x: Tensor) -> Tensor:
    return tfl.logical_not(x) if x.dtype == torch.bool else -1 - x


def _power_of_two(shift: Tensor, largest: int, dtype: torch.dtype) -> Tensor:
    """2 ** shift, or 0 for a shift that is negative or above `largest`."""
    powers = torch.cat([2 ** torch.arange(largest + 1), torch.zeros(1, dtype=torch.int64)]).to(dtype)
    return tfl.gather(powers, torch.where((shift < 0) | (shift > largest), largest + 1, shift).int(), axis=0)


@register_decomp(aten.bitwise_left_shift, aten.__lshift__)
def left_shift(x: Operand, shift: Operand) -> Tensor:
    x, shift = promote(x, shift)
    return x * _power_of_two(shift, torch.iinfo(x.dtype).bits - 1, x.dtype)


@register_decomp(aten.bitwise_right_shift, aten.__rshift__)
def right_shift(x: Operand, shift: Operand) -> Tensor:
    x, shift = promote(x, shift)
    divisor = _power_of_two(shift, torch.iinfo(x.dtype).bits - 1 - x.dtype.is_signed, x.dtype)
    return torch.where(divisor == 0, -(x < 0).to(x.dtype), x // divisor.clamp(min=1))


@register_decomp(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    return tfl.select(condition.bool(), *promote(x, y))


@register_decomp(aten.masked_fill)
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return tfl.select(mask.bool(), as_tensor(value, x.dtype), x)


@register_decomp(aten.clamp)
def clamp(x: Tensor, low: Operand = None, high: Operand = None) -> Tensor:
    dtype = common_dtype(*(operand for operand in (x, low, high) if operand is not None))
    x = as_tensor(x, dtype)
    x = x if low is None else x.maximum(as_tensor(low, dtype))
    return x if high is None else x.minimum(as_tensor(high, dtype))


@register_decomp(aten.isnan)
def isnan(x: Tensor) -> Tensor:
    return x != x


@register_decomp(aten.isinf)
def isinf(x: Tensor) -> Tensor:
    return x.abs() == torch.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)
