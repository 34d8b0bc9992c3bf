"""Random draws. The file draws anew on each call, and no seed or generator of PyTorch's has a say."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import Operand
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.sorting import ranked
from torch2tfl.decomps.tracing import regions
from torch2tfl.ir.sizes import Size, broadcast_shapes, static
from torch2tfl.ops import tfl

Shape = Sequence[Size]


@register_decomp(aten.rand)
def rand(shape: Shape, **_: Any) -> Tensor:
    return tfl.random_uniform(shape=list(shape) or [1]).view(shape)


@register_decomp(aten.randn)
def randn(shape: Shape, **_: Any) -> Tensor:
    return tfl.random_normal(shape=list(shape) or [1]).view(shape)


def _inside(shape: Shape) -> Tensor:
    """Uniform, and neither 0 nor 1."""
    return rand(shape) + 2**-24


def _waits(shape: Shape) -> Tensor:
    """Exponential, and never 0."""
    return (-_inside(shape).log()).clamp(min=2**-24)


def _bits(shape: Shape) -> Tensor:
    """63 random bits. One draw has only 23."""
    high, middle, low = ((rand(shape) * 2**21).long() for _ in range(3))
    return (high * 2**21 + middle) * 2**21 + low


def _integers(shape: Shape, dtype: torch.dtype, *bounds: Operand) -> Tensor:
    low, high = (0, *bounds)[-2:]
    span = high - low
    if static(span) and span >= 2**63:
        return (_bits(shape) + low if span == 2**63 else _wide(shape, low, high)).to(dtype)
    is_small = static(span) and span <= 2**8  # one draw then favours no value by more than 1 in 30,000
    return (((rand(shape) * span).long() if is_small else _bits(shape) % span) + low).to(dtype)


def _wide(shape: Shape, low: int, high: int) -> Tensor:
    """For a span that is itself no int64."""
    is_negative = rand(shape) < -low / (high - low)
    return torch.where(is_negative, _integers(shape, torch.int64, low, 0), _integers(shape, torch.int64, high))


@register_decomp(aten.randint)
def randint(*args: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _integers(args[-1], dtype or torch.int64, *args[:-1])


@register_decomp(aten.randint_like)
def randint_like(x: Tensor, *bounds: Operand, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _integers(x.shape, dtype or x.dtype, *bounds)


@register_decomp(aten.random)
def random(x: Tensor, *bounds: int | None, **_: Any) -> Tensor:
    most = 2**24 if x.is_floating_point() else 1 if x.dtype == torch.bool else torch.iinfo(x.dtype).max
    return _integers(x.shape, x.dtype, *(most + 1 if bound is None else bound for bound in bounds or [None]))


@register_decomp(aten.randperm)
def randperm(length: Size, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return ranked(_bits([length]), descending=True)[1].to(dtype or torch.int64)


@register_decomp(aten.normal)
def normal(mean: Operand, std: Operand = 1.0, shape: Shape = (), **_: Any) -> Tensor:
    return randn(broadcast_shapes(shape, *(x.shape for x in (mean, std) if isinstance(x, Tensor)))) * std + mean


@register_decomp(aten.bernoulli)
def bernoulli(x: Tensor, chance: Operand = None, **_: Any) -> Tensor:
    return (rand(x.shape) < (x if chance is None else chance)).to(x.dtype)


@register_decomp(aten.bernoulli_.float)
def bernoulli_(x: Tensor, chance: float = 0.5, **_: Any) -> Tensor:
    """Its functional form has no default."""
    return x.copy_(bernoulli(x, chance))


def _filling(*ops: Any) -> Callable[[Callable[..., Tensor]], Any]:
    """Register a draw that takes only the shape and dtype of its first argument."""
    register = register_decomp(*ops)
    return lambda draw: register(lambda x, *args, dtype=None, **_: draw(x.shape, *args).to(dtype or x.dtype))


_filling(aten.rand_like)(rand)
_filling(aten.randn_like)(randn)
_filling(aten.uniform)(lambda shape, low=0.0, high=1.0: rand(shape) * (high - low) + low)
_filling(aten.normal_functional)(lambda shape, mean=0.0, std=1.0: normal(mean, std, shape))
_filling(aten.log_normal)(lambda shape, mean=1.0, std=2.0: normal(mean, std, shape).exp())
_filling(aten.exponential)(lambda shape, rate=1.0: _waits(shape) / rate)
_filling(aten.geometric)(lambda shape, chance: (_waits(shape) / -math.log1p(-chance)).ceil())
_filling(aten.cauchy)(lambda shape, median=0.0, width=1.0: ((_inside(shape) - 0.5) * math.pi).tan() * width + median)


@register_decomp(aten.poisson.default)
def poisson(rate: Tensor, *_: Any) -> Tensor:
    """Counts arrivals until the time is up. Where that takes long, a normal with the right skew will do."""

    def arrive(left: Tensor, count: Tensor) -> list[Tensor]:
        left = left - _waits(rate.shape)
        return [left, count + (left > 0)]

    is_large, z = rate > 100, randn(rate.shape)
    start = [rate.masked_fill(is_large, 0), torch.zeros_like(rate)]
    count = regions.loop(lambda left, _: (left > 0).any(), arrive, start)[1]
    return torch.where(is_large, (rate + rate.sqrt() * z + (z * z - 1) / 6).round(), count)


@register_decomp(aten.multinomial.default)
def multinomial(weights: Tensor, count: Size, replacement: bool = False, **_: Any) -> Tensor:
    if replacement:
        return tfl.multinomial(torch.atleast_2d(weights).log(), count=count).view(*weights.shape[:-1], count)
    # A race: each class waits for an exponential time, whose rate is its weight.
    return (weights / _waits(weights.shape)).topk(count).indices


@register_decomp(aten.rrelu.default)
def rrelu(x: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, *_: Any) -> Tensor:
    if not training:
        return aten.leaky_relu(x, (low + high) / 2)
    return torch.where(x > 0, x, x * (rand(x.shape) * (high - low) + low))


@register_decomp(aten.rrelu_with_noise_functional.default)
def rrelu_with_noise(
    x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, *_: Any
) -> tuple[Tensor, Tensor]:
    if not training:
        return rrelu(x, low, high), noise
    slopes = torch.where(x > 0, 1.0, rand(x.shape) * (high - low) + low)
    return x * slopes, slopes
