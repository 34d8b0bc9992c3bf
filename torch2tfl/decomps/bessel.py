"""Bessel functions of orders 0 and 1."""

import math

import torch
from torch import Tensor, special

from torch2tfl.decomps.approximation import Function, fitted, fitted_tail
from torch2tfl.decomps.elementary import register_floating

aten = torch.ops.aten


def _even(function: Function, x: Tensor, order: int, reach: float) -> Tensor:
    """For |x| <= reach, a function that is x ** order times an even one."""
    return fitted(lambda u: function(u.sqrt()) / u ** (order / 2), x.square(), 0, reach**2) * x**order


def _modified(order: int, scaled_i: Function, scaled_k: Function) -> tuple[Function, ...]:
    def plain_i(t: Tensor) -> Tensor:
        return scaled_i(t) * t.exp()

    def ie(x: Tensor) -> Tensor:
        size = x.abs()
        near = fitted(lambda t: scaled_i(t) / t**order * (t + 1) ** (order + 0.5), size, 0, 4) * x**order
        far = fitted_tail(lambda t: scaled_i(t) * t.sqrt(), size, 4) / size.sqrt() * x.sign() ** order
        return torch.where(size < 4, near / (size + 1) ** (order + 0.5), far)

    def i(x: Tensor) -> Tensor:
        return torch.where(x.abs() < 2, _even(plain_i, x, order, 2), ie(x) * x.abs().exp())

    def k(x: Tensor, scaled: bool = False) -> Tensor:
        sign = (-1) ** order
        smooth = _even(lambda t: scaled_k(t) / t.exp() + sign * t.log() * plain_i(t), x, -order, 2)
        near = smooth - sign * x.log() * _even(plain_i, x, order, 2)
        far = fitted_tail(lambda t: scaled_k(t) * t.sqrt(), x, 2) / x.sqrt()
        near, far = (near * x.exp(), far) if scaled else (near, far * (-x).exp())
        return torch.where(x == 0, math.inf, torch.where(x < 2, near, far))

    return i, ie, k, lambda x: k(x, scaled=True)


def _oscillating(order: int, first: Function, second: Function) -> tuple[Function, Function]:
    def waves(x: Tensor) -> tuple[Tensor, Tensor]:
        """Far from zero, both kinds are a sine and a cosine with slowly changing weights."""
        p = fitted_tail(lambda t: (first(t) * t.cos() + second(t) * t.sin()) * t.sqrt(), x, 4) / x.sqrt()
        q = fitted_tail(lambda t: (first(t) * t.sin() - second(t) * t.cos()) * t.sqrt(), x, 4) / x.sqrt()
        return p * x.cos() + q * x.sin(), p * x.sin() - q * x.cos()

    def j(x: Tensor) -> Tensor:
        return torch.where(x.abs() < 4, _even(first, x, order, 4), waves(x.abs())[0] * x.sign() ** order)

    def y(x: Tensor) -> Tensor:
        smooth = _even(lambda t: second(t) - 2 / math.pi * t.log() * first(t), x, -order, 4)
        near = smooth + 2 / math.pi * x.log() * _even(first, x, order, 4)
        return torch.where(x == 0, -math.inf, torch.where(x < 4, near, waves(x)[1]))

    return j, y


for _order in (0, 1):
    _scaled = getattr(special, f"i{_order}e"), getattr(special, f"scaled_modified_bessel_k{_order}")
    _plain = getattr(special, f"bessel_j{_order}"), getattr(special, f"bessel_y{_order}")
    _rules = *_modified(_order, *_scaled), *_oscillating(_order, *_plain)
    _names = "modified_bessel_i{} i{}e modified_bessel_k{} scaled_modified_bessel_k{} bessel_j{} bessel_y{}"
    for _name, _rule in zip(_names.split(), _rules, strict=True):
        register_floating(getattr(aten, f"special_{_name.format(_order)}"))(_rule)
    register_floating(aten.special_i1 if _order else aten.i0)(_rules[0])

register_floating(aten.special_spherical_bessel_j0)(lambda x: torch.where(x == 0, 1, x.sin() / x))
