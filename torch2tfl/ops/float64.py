"""Python's floats, bit for bit, from the int64 kernels. They decide on which side of a whole number `n / 3.3` falls.

Each step takes a hundred or so operators on single numbers. There are no infinities, and no subnormal numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch2tfl.ir import Value, constant
from torch2tfl.ir.lazy import torch
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted

BITS = 53  # of a mantissa
DIGIT = 16  # bits of a quotient that float32 estimates at a time
ZERO_EXPONENT = -10_000


def _lifted(op: Callable[..., Value]) -> Callable[[_Int, Any], _Int]:
    return lambda x, y: _Int(casted(op(x.value, y.value if isinstance(y, _Int) else y), torch.int64))


@dataclass(frozen=True)
class _Int:
    """An int64 value with Python's operators. A comparison gives 0 or 1."""

    value: Value

    __add__, __sub__, __mul__, __mod__ = map(_lifted, (tfl.add, tfl.sub, tfl.mul, tfl.floor_mod))
    __lt__, __gt__, at_least, at_most = map(_lifted, (tfl.less, tfl.greater, tfl.maximum, tfl.minimum))

    @staticmethod
    def of(number: int | Value) -> _Int:
        return _Int(casted(number, torch.int64) if isinstance(number, Value) else constant(number, torch.int64))

    def estimate(self) -> Value:
        return casted(self.value, torch.float32)


@dataclass(frozen=True)
class Float64:
    """sign * mantissa * 2 ** exponent. The sign is 1 or -1, and the mantissa has 53 bits unless it is 0."""

    sign: _Int
    mantissa: _Int
    exponent: _Int

    @staticmethod
    def of(number: float | Value) -> Float64:
        """A Python number, or an integer value of at most 53 bits."""
        if isinstance(number, Value):
            sign = _sign(_Int.of(number))
            return _widened(sign, _Int.of(number) * sign, _Int.of(0))
        fraction, exponent = math.frexp(abs(number))
        parts = -1 if number < 0 else 1, int(fraction * 2**BITS), exponent - BITS if number else ZERO_EXPONENT
        return Float64(*map(_Int.of, parts))

    def __neg__(self) -> Float64:
        return Float64(self.sign * -1, self.mantissa, self.exponent)

    def __abs__(self) -> Float64:
        return Float64(_Int.of(1), self.mantissa, self.exponent)

    def __mul__(self, other: Float64) -> Float64:
        product = _with_sticky_bit(self.mantissa, other.mantissa, _Int.of(2**50))
        return _rounded(self.sign * other.sign, product, self.exponent + other.exponent + 49)

    def __truediv__(self, other: Float64) -> Float64:
        quotient = _with_sticky_bit(self.mantissa, _Int.of(2**56), other.mantissa)
        return _rounded(self.sign * other.sign, quotient, self.exponent - other.exponent - 57)

    def __add__(self, other: Float64) -> Float64:
        exponent = self.exponent.at_least(other.exponent)
        first, second = (
            x.sign * _with_sticky_bit(_Int.of(1), x.mantissa * 2**7, _power((exponent - x.exponent).at_most(60)))
            for x in (self, other)
        )
        total = first + second
        return _rounded(_sign(total), total * _sign(total), exponent - 8)

    def __mod__(self, other: Float64) -> Float64:
        gap = self.exponent - other.exponent
        rest = _divided(self.mantissa, _power(gap), other.mantissa)[1]
        part = choose((gap < 0).value, self, _widened(self.sign, rest, other.exponent))
        opposed = (part.mantissa > 0) * (self.sign * other.sign < 0)
        return choose(opposed.value, part + other, part)

    def compared_with(self, other: Float64) -> Value:
        """An integer with the sign of the difference."""
        gap = self.exponent - other.exponent
        first, second = (x.sign * x.mantissa * _power(by.at_most(2)) for x, by in ((self, gap), (other, gap * -1)))
        return (first - second).value

    def to_integer(self, rounding: str) -> Value:
        """As Python's "floor", "ceil", "trunc" or "round" does."""
        unit = _power((self.exponent * -1).at_most(BITS + 2))
        whole, rest = _divided(_Int.of(1), self.mantissa, unit)
        if rounding == "round":
            whole += rest * 2 + whole % 2 > unit
        elif rounding != "trunc":
            whole += (rest > 0) * (self.sign < 0 if rounding == "floor" else self.sign > 0)
        return (self.sign * whole).value


def choose(condition: Value, x: Float64, y: Float64) -> Float64:
    pairs = (x.sign, y.sign), (x.mantissa, y.mantissa), (x.exponent, y.exponent)
    return Float64(*(b + (a - b) * _Int.of(condition) for a, b in pairs))


def _sign(x: _Int) -> _Int:
    return (x < 0) * -2 + 1


def _powers() -> Value:
    return constant([2**bit for bit in range(63)], torch.int64)


def _power(exponent: _Int) -> _Int:
    """1 for a negative exponent."""
    return _Int(tfl.gather(_powers(), casted(exponent.at_least(0).at_most(62).value, torch.int32), axis=0))


def _bit_length(x: _Int) -> _Int:
    return _Int.of(tfl.sum(casted(tfl.less_equal(_powers(), x.value), torch.int32), axes=[0], keep_dims=False))


def _widened(sign: _Int, magnitude: _Int, exponent: _Int) -> Float64:
    """For a magnitude that fits in a mantissa."""
    missing = _bit_length(magnitude) * -1 + BITS
    return Float64(sign, magnitude * _power(missing), exponent - missing + (magnitude < 1) * ZERO_EXPONENT)


def _rounded(sign: _Int, magnitude: _Int, exponent: _Int) -> Float64:
    """To the nearest, and from halfway to an even mantissa."""
    excess = (_bit_length(magnitude) - BITS).at_least(0)
    kept, rest = _divided(_Int.of(1), magnitude, _power(excess))
    kept += rest * 2 + kept % 2 > _power(excess)
    carry = kept > 2**BITS - 1
    return _widened(sign, kept - carry * 2 ** (BITS - 1), exponent + excess + carry)


def _with_sticky_bit(a: _Int, b: _Int, c: _Int) -> _Int:
    """a * b // c, and one more bit that says whether anything remained."""
    quotient, rest = _divided(a, b, c)
    return quotient * 2 + (rest > 0)


def _divided(a: _Int, b: _Int, c: _Int) -> tuple[_Int, _Int]:
    """divmod(a * b, c), for `a` up to a few times `c`.

    int64 has no division, so float32 estimates each digit of the quotient. Products may wrap, as what remains fits.
    """
    quotient = rest = _Int.of(0)
    for place in range(64 - DIGIT, -1, -DIGIT):
        lower = b % 2**place
        digit, b = tfl.mul((b - lower).estimate(), 2.0**-place), lower
        dividend = tfl.add(tfl.mul(rest.estimate(), 2.0**DIGIT), tfl.mul(a.estimate(), digit))
        share = _Int.of(tfl.div(dividend, c.estimate()))
        quotient, rest = quotient * 2**DIGIT + share, rest * 2**DIGIT + a * _Int.of(digit) - share * c
    return quotient + _Int.of(tfl.round(tfl.div((rest - rest % c).estimate(), c.estimate()))), rest % c
