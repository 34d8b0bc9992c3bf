"""Whether two tensors agree, and by how much they do not."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch2tfl.options import VerifyOptions

RTOL = 2e-4
ATOL_OF_TYPICAL = 2e-4
ATOL_OF_USUAL = 1e-5  # of the typical value in the usual trial
UNSTABLE = 3  # tolerances
FLUSHED = 1e-36  # kernels give zero for what is near the smallest normal float32
HUGE = 3e38  # some kernels give the largest float for infinity
PIECE = 2**16  # elements that are compared at once


@dataclass(frozen=True)
class Errors:
    absolute: float
    relative: float
    snr_db: float


def typical(values: Tensor) -> float:
    """The median magnitude. Each value counts once, so that neither zeros nor a mask's fill value can set it."""
    flat = _real(values).flatten()
    if len(flat) > 2**16:
        flat = flat[torch.randint(len(flat), (2**16,), generator=torch.Generator().manual_seed(0))]
    magnitudes = flat.double().abs().unique()
    magnitudes = magnitudes[(magnitudes > 0) & (magnitudes < HUGE)]
    return float(magnitudes.median()) if len(magnitudes) else 0.0


def differing(
    got: Tensor, want: Tensor, settings: VerifyOptions, also_right: Sequence[Tensor] = (), usual: float = 0
) -> Tensor:
    """Where `got` is wrong. `also_right` holds what PyTorch gives with rounding errors of its own.

    `usual` is the output's typical value over all trials. One with far smaller values may be off by its rounding.
    """
    if not want.is_floating_point() and not want.is_complex():
        wrong = got.long() != want.long()
        for other in also_right:
            wrong &= got.long() != other.long()
        return wrong
    atol = settings.atol
    if atol is None:
        scale = typical(want)
        atol = max(ATOL_OF_TYPICAL * scale, ATOL_OF_USUAL * usual) if scale else 1e-6
        atol = max(atol, FLUSHED)
        if also_right and want.numel():
            # A few runs show only part of each element's spread, so allow the usual one everywhere, within reason.
            spread = torch.cat([high - low for low, high in map(_range, _pieces(want, *also_right))])
            atol += min(2 * float(spread.nan_to_num(0).median()), max(1e-2 * scale, 1e-5))

    def outside(got: Tensor, want: Tensor, *others: Tensor) -> Tensor:
        low, high = _range([want, *others])
        allowed = atol + (RTOL if settings.rtol is None else settings.rtol) * want.abs()
        if others:  # where rounding alone moves a value far, a few runs show little of how far it can go
            allowed = allowed + (3 * (high - low)).where(high - low > UNSTABLE * allowed, 0).nan_to_num(0, 0)
        return ~(((got >= low - allowed) & (got <= high + allowed)) | (got.isnan() & want.isnan()))

    return torch.cat([outside(*piece) for piece in _pieces(got, want, *also_right)]).view(_real(want).shape)


def errors(got: Tensor, want: Tensor) -> Errors:
    """The relative error is against each value, or against the typical one where that is larger."""
    least = typical(want) or 1.0

    def figures(got: Tensor, want: Tensor) -> Tensor:
        error = torch.where(got.isnan() & want.isnan(), 0, got - want).abs().nan_to_num(math.inf, math.inf)
        signal = want.nan_to_num(0).abs()
        powers = signal.where(signal < HUGE, 0).square().sum(), error.square().sum()
        return torch.stack([error.max(), (error / signal.clamp(min=least)).max(), *powers])

    rows = [figures(*piece) for piece in _pieces(got, want)] if want.numel() else [torch.zeros(4)]
    absolute, relative, signal, noise = torch.stack(rows).T
    if not absolute.any():
        return Errors(0.0, 0.0, math.inf)
    return Errors(float(absolute.max()), float(relative.max()), float(10 * (signal.sum() / noise.sum()).log10()))


def _pieces(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Of tensors of one shape, in float64. Whole, a language model's logits would need fresh memory for each step."""
    for piece in zip(*(_real(x).flatten().split(PIECE) for x in tensors), strict=True):
        yield [x.to(torch.float64, copy=True).clamp_(-HUGE, HUGE) for x in piece]


def _range(values: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return functools.reduce(torch.fmin, values), functools.reduce(torch.fmax, values)


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def same_kind(got: Tensor, want: Tensor) -> bool:
    """Both are floats, complex numbers, booleans or integers, of whatever width."""
    return len({(x.is_floating_point(), x.is_complex(), x.dtype == torch.bool) for x in (got, want)}) == 1
