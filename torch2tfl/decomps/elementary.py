"""Elementary functions that the runtime has no kernel for."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import Operand, promote
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing import regions

LARGEST, TINY = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny
FAR = 2.0**20  # from here on, x * x + 1 is x * x


def register_floating(*ops: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Register a function of floats. The operator may also be given integers, booleans and numbers."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        register_decomp(*ops)(functools.wraps(function)(lambda *xs: function(*promote(*xs, floating=True))))
        return function

    return register


@register_floating(aten.expm1)
def expm1(x: Tensor) -> Tensor:
    return (x * 0.5).tanh() * (x.exp() + 1)


@register_floating(aten.log1p)
def log1p(x: Tensor) -> Tensor:
    """Near 1, XNNPACK's LOG has few correct digits. A Newton step on tanh(y / 2) = x / (x + 2) restores them."""
    rough = (x + 1).log()
    return rough + (x / (x.clamp(max=LARGEST) + 2) - (rough * 0.5).tanh()) * 2


@register_floating(aten.exp2)
def exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@register_floating(aten.log2)
def log2(x: Tensor) -> Tensor:
    """Exact at the powers of two, since its floor often chooses a level or a bucket."""
    whole = (x.log() * math.log2(math.e)).round().clamp(-126, 126)
    return whole + (x * (-whole).exp2()).log() * math.log2(math.e)


@register_floating(aten.log10)
def log10(x: Tensor) -> Tensor:
    """Drawn to a whole number by the size of its rounding error, which makes it exact at the powers of ten."""
    y = x.log() * math.log10(math.e)
    whole = y.round().clamp(-45, 45)
    error = whole.abs() * 2**-22
    return y - (y - whole).clamp(-error, error)


def _log_of_sum(x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
    high = x.maximum(y)
    gap = x.minimum(y) - high.clamp(-LARGEST, LARGEST)  # two equal infinities must not make a NaN
    return high + (gap * scale).exp().log1p() * (1 / scale)


register_floating(aten.logaddexp)(_log_of_sum)
register_floating(aten.logaddexp2)(lambda x, y: _log_of_sum(x, y, math.log(2)))


@register_floating(aten.tan)
def tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


@register_floating(aten.asin)
def asin(x: Tensor) -> Tensor:
    return torch.atan2(x, ((1 - x) * (1 + x)).sqrt())


@register_floating(aten.acos)
def acos(x: Tensor) -> Tensor:
    return torch.atan2(((1 - x) * (1 + x)).sqrt(), x)


@register_floating(aten.atan)
def atan(x: Tensor) -> Tensor:
    return torch.atan2(x, torch.ones_like(x))


@register_floating(aten.cosh)
def cosh(x: Tensor) -> Tensor:
    root = (x.abs() * 0.5).exp()  # exp(x) itself overflows before cosh(x) does
    return root * 0.5 * root + 0.5 / root.square()


@register_floating(aten.sinh)
def sinh(x: Tensor) -> Tensor:
    return x.tanh() * x.cosh()


def _log_beyond(x: Tensor) -> Tensor:
    return (x * (1 / FAR)).clamp(min=1).log()


@register_floating(aten.asinh)
def asinh(x: Tensor) -> Tensor:
    near = x.abs().clamp(max=FAR)
    return ((near + near.square() / (1 + (1 + near.square()).sqrt())).log1p() + _log_beyond(x.abs())) * x.sign()


@register_floating(aten.acosh)
def acosh(x: Tensor) -> Tensor:
    near = x.clamp(max=FAR) - 1
    return (near + near.sqrt() * (near + 2).sqrt()).log1p() + _log_beyond(x)


@register_floating(aten.atanh)
def atanh(x: Tensor) -> Tensor:
    size = x.abs()
    return torch.where(size == 1, math.inf, (2 * size / (1 - size)).log1p() * 0.5) * x.sign()


@register_floating(aten.hypot)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    long, short = x.abs().maximum(y.abs()), x.abs().minimum(y.abs())
    length = long * (1 + (short / long.clamp(TINY, LARGEST)).square()).sqrt()
    return torch.where(x.isinf() | y.isinf(), torch.inf, length)  # even beside a NaN


@register_decomp(aten.signbit)
def signbit(x: Tensor) -> Tensor:
    return (x + 1 / x if x.is_floating_point() else x) < 0  # the reciprocal tells the two zeros apart


@register_floating(aten.copysign)
def copysign(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.signbit(), -x.abs(), x.abs())


@register_floating(aten.ldexp)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    half = (exponent * 0.5).floor()  # the whole power may overflow where the product does not
    return x * half.exp2() * (exponent - half).exp2()


@register_decomp(aten.frexp.Tensor)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    ordinary = (x != 0) & x.isfinite()
    nearest = (torch.where(ordinary, x.abs(), 0.5).log() * math.log2(math.e)).round()
    exponent = torch.where(ordinary, nearest + (ldexp(x, -nearest).abs() >= 1), 0)
    return ldexp(x, -exponent), exponent.int()


@register_floating(aten.nextafter)
def nextafter(x: Tensor, target: Tensor) -> Tensor:
    # Just over half of the gap to the next float, which rounding then makes whole.
    step, least = x.clamp(-LARGEST, LARGEST).abs() * (2**-24 + 2**-47), 2.0**-149
    above, below = torch.where(x == 0, least, x + step), torch.where(x == 0, -least, x - step)
    return torch.where(x < target, above, torch.where(x > target, below, target))


@register_decomp(aten.gcd.default)
def gcd(x: Operand, y: Operand) -> Tensor:
    def step(a: Tensor, b: Tensor) -> list[Tensor]:
        return [torch.where(b == 0, a, b), a % b.clamp(min=1)]

    start = torch.broadcast_tensors(*(operand.abs() for operand in promote(x, y)))
    return regions.loop(lambda _, b: (b > 0).any(), step, start)[0]
