"""The error and gamma functions, and their kin."""

import math

import torch
from torch import Tensor, special

from torch2tfl.decomps.approximation import fitted, fitted_tail, polynomial
from torch2tfl.decomps.elementary import LARGEST, register_floating
from torch2tfl.decomps.operands import promote
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing import regions

# A minimax fit of atanh(erf(x)) / x in x * x, which leaves erf a relative error of 1e-7. It grows without bound.
_ERF = (1.12837927, 0.102769055, -1.91827197e-4, -6.19789348e-4, 8.76397876e-5, -5.66901542e-6, 1.41893029e-7)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)


@register_floating(aten.erf)
def erf(x: Tensor) -> Tensor:
    return (x * polynomial(x.square(), _ERF)).tanh()


def _scaled_tail(x: Tensor) -> Tensor:
    """erfcx(|x|)"""
    return fitted_tail(lambda t: special.erfcx(t) * (t + 2), x.abs(), 0, 2) / (x.abs() + 2)


@register_floating(aten.special_erfcx)
def erfcx(x: Tensor) -> Tensor:
    return torch.where(x < 0, 2 * x.square().exp() - _scaled_tail(x), _scaled_tail(x))


@register_floating(aten.erfc)
def erfc(x: Tensor) -> Tensor:
    tail = _scaled_tail(x) * (-x.square()).exp()
    return torch.where(x < 0, 2 - tail, tail)


@register_floating(aten.special_log_ndtr)
def log_ndtr(x: Tensor) -> Tensor:
    scaled, exponent = _scaled_tail(x * math.sqrt(0.5)) * 0.5, x.square() * -0.5
    return torch.where(x < 0, scaled.log() + exponent, (-scaled * exponent.exp()).log1p())


def _quantile(x: Tensor, room: Tensor, scale: float) -> Tensor:
    """scale * ndtri((x + 1) / 2), given room = 1 - x * x, which the caller knows more exactly."""

    def ratio(depth: Tensor) -> Tensor:
        x = (-(-depth).expm1()).sqrt()
        return -special.ndtri((-depth).exp() / (2 + 2 * x)) / x * scale

    depth = -room.log()
    middle = fitted(ratio, depth, 0, 5)
    tail = fitted(lambda u: ratio(u**-2) * u, depth.rsqrt(), 0.095, 5**-0.5) * depth.sqrt()
    edge = torch.where(room == 0, math.inf, math.nan)
    return torch.where(room > 0, torch.where(depth < 5, middle, tail), edge) * x


@register_floating(aten.erfinv)
def erfinv(x: Tensor) -> Tensor:
    return _quantile(x, (1 - x) * (1 + x), math.sqrt(0.5))


@register_floating(aten.special_ndtri)
def ndtri(p: Tensor) -> Tensor:
    return _quantile(2 * p - 1, 4 * p * (1 - p), 1)


@register_floating(aten.lgamma)
def lgamma(x: Tensor) -> Tensor:
    def stirling(t: Tensor) -> Tensor:
        return (t - 0.5) * (t.log() - 1)

    size = x.abs()
    small = size < 1
    above_one = torch.where(small, size, size - 1)  # the zeros at 1 and 2 are factors, to keep the digits near them
    near = fitted(lambda t: (t + 1).lgamma() / (t * (t - 1)), above_one, 0, 2) * above_one * (above_one - 1)
    far = fitted_tail(lambda t: t.lgamma() - stirling(t), size, 3) + stirling(size)
    positive = torch.where(size < 3, near - torch.where(small, size, 1).log(), far)
    sine = ((x - x.round()) * math.pi).sin().abs()
    return torch.where(x < 0, math.log(math.pi) - sine.log() - size.log() - positive, positive).masked_fill(
        (x <= 0) & (sine == 0), math.inf
    )


@register_floating(aten.digamma)
def digamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    positive = fitted_tail(lambda t: t.digamma() - t.log(), z + 1, 1) + (z + 1).log() - 1 / z
    angle = (x - x.round()) * math.pi
    return torch.where(x < 0, torch.where(angle == 0, math.nan, positive - math.pi / angle.tan()), positive)


def _hurwitz(s: Tensor, q: Tensor) -> Tensor:
    """The sum of (q + k) ** -s, for q > 0: eight terms, and the rest by the Euler-Maclaurin formula."""
    head = ((q[..., None] + torch.arange(8.0)) ** -s[..., None]).sum(-1)
    end = q + 8
    factor, rest = s / end, end / (s - 1) + 0.5
    for k, number in enumerate(_BERNOULLI, 1):
        rest = rest + factor * (number / math.factorial(2 * k))
        factor = factor * ((s + (2 * k - 1)) * (s + 2 * k)) / end.square()
    return head + rest.clamp(-LARGEST, LARGEST) * end**-s


@register_floating(aten.special_zeta)
def zeta(s: Tensor, q: Tensor) -> Tensor:
    s, q = (s, q) if s.ndim == 0 else torch.broadcast_tensors(s, q)
    # For q < 0 the terms below zero are those of a sum from 1 - start, less those of a sum from 1 - q.
    start = torch.where(q < 0, q - q.floor(), q)
    above, mirrored, surplus = _hurwitz(s, torch.stack([start, q.ceil() - q, 1 - q]))
    total = torch.where(q < 0, above + (-1.0) ** s * (mirrored - surplus), above)
    return torch.where(s < 1, math.nan, torch.where((s == 1) | (start == 0), math.inf, total))


@register_decomp(aten.polygamma.default)
def polygamma(order: int, x: Tensor) -> Tensor:
    (x,) = promote(x, floating=True)
    if order == 0:
        return x.digamma()
    if order > 1:
        return special.zeta(order + 1.0, x) * (-1.0) ** (order + 1) * float(math.factorial(order))
    # PyTorch takes the sine of pi * x as float32 rounds it, so that the poles are finite. Pi in three parts, whose
    # products with a whole number are exact, brings that same angle near zero.
    angle = x * math.pi
    for part in (3.140625, 2029 / 2**21, math.pi - 3.140625 - 2029 / 2**21):
        angle = angle - x.round() * part
    positive = _hurwitz(torch.scalar_tensor(2.0), torch.where(x < 0.5, 1 - x, x))
    return torch.where(x < 0.5, (math.pi / angle.sin()).square() - positive, positive)


def _incomplete_gamma(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the upper share: from a series where x < a + 1, and else from a continued fraction."""
    a, x = torch.broadcast_tensors(a, x.clamp(max=1e30))
    low = x < a + 1
    near, far = torch.where(low, x, 0), torch.where(low, a + 1, x) + 1 - a

    def step(k: Tensor, term: Tensor, series: Tensor, ratio: Tensor, change: Tensor, fraction: Tensor) -> list[Tensor]:
        term, base = term * near / (a + k), far + 2 * k
        inverse = 1 / (base + k * (a - k) * ratio)
        change = change * (k * (k - a) * ratio * inverse)
        return [k + 1, term, series + term, inverse, change, fraction + change]

    def unsettled(k: Tensor, term: Tensor, series: Tensor, _: Tensor, change: Tensor, fraction: Tensor) -> Tensor:
        return torch.where(low, term / series > 3e-8, (change / fraction).abs() > 3e-8).any() & (k < 20000)

    ones, first = torch.ones_like(x), 1 / far
    _, _, series, _, _, fraction = regions.loop(unsettled, step, [torch.ones(()), ones, ones, first, first, first])
    # The logarithm of x ** a * exp(-x) / gamma(a). For a large a, its large terms cancel on paper.
    excess = (x - a) / a
    near = fitted(lambda t: (t.log1p() - t) / t.square(), excess, -0.5, 0.5) * excess.square()
    gap = torch.where(excess.abs() < 0.5, near, (x / a).log() - excess)
    large = a * gap + 0.5 * a.log() - fitted_tail(lambda t: t.lgamma() - (t - 0.5) * t.log() + t, a, 3)
    weight = torch.where(a < 3, a * x.log() - x - a.lgamma(), large).exp()
    lower, upper = torch.where(x == 0, 0, weight * series / a), torch.where(a == 0, 0, weight * fraction)
    low = low & (a > 0)
    valid = (a >= 0) & (x >= 0) & (a + x > 0)
    lower, upper = torch.where(low, lower, 1 - upper), torch.where(low, 1 - lower, upper)
    return torch.where(valid, lower, math.nan), torch.where(valid, upper, math.nan)


register_floating(aten.igamma)(lambda a, x: _incomplete_gamma(a, x)[0])
register_floating(aten.igammac)(lambda a, x: _incomplete_gamma(a, x)[1])
