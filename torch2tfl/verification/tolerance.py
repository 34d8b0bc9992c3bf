"""Whether two tensors agree, and by how much they do not."""

import math
from collections.abc import Sequence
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


@dataclass(frozen=True)
class Errors:
    absolute: float
    relative: float
    snr_db: float


def typical(values: Tensor) -> float:
    """The median magnitude. Each value counts once, so that neither zeros nor a mask's fill value can set it."""
    flat = values.flatten()
    if len(flat) > 2**16:
        flat = flat[torch.randint(len(flat), (2**16,), generator=torch.Generator().manual_seed(0))]
    magnitudes = flat.abs().unique()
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
    got, want = _real(got), _real(want)
    low = high = want
    for other in map(_real, also_right):
        low, high = torch.fmin(low, other), torch.fmax(high, other)
    atol = settings.atol
    if atol is None:
        scale = typical(want)
        atol = max(ATOL_OF_TYPICAL * scale, ATOL_OF_USUAL * usual) if scale else 1e-6
        atol = max(atol, FLUSHED)
        if also_right and want.numel():
            # A few runs show only part of each element's spread, so allow the usual one everywhere, within reason.
            atol += min(2 * float((high - low).nan_to_num(0).median()), max(1e-2 * scale, 1e-5))
    allowed = atol + (RTOL if settings.rtol is None else settings.rtol) * want.abs()
    if also_right:  # where rounding alone moves a value far, a few runs show little of how far it can go
        allowed = allowed + (3 * (high - low)).where(high - low > UNSTABLE * allowed, 0).nan_to_num(0, 0)
    return ~(((got >= low - allowed) & (got <= high + allowed)) | (got.isnan() & want.isnan()))


def errors(got: Tensor, want: Tensor) -> Errors:
    """The relative error is against each value, or against the typical one where that is larger."""
    got, want = _real(got), _real(want)
    error = torch.where(got.isnan() & want.isnan(), 0, got - want).abs().nan_to_num(math.inf, math.inf)
    if not error.any():
        return Errors(0.0, 0.0, math.inf)
    signal = want.nan_to_num(0).abs()
    relative = error / signal.clamp(min=typical(want) or 1.0)
    ratio = signal[signal < HUGE].square().sum() / error.square().sum()
    return Errors(float(error.max()), float(relative.max()), float(10 * ratio.log10()))


def _real(values: Tensor) -> Tensor:
    real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return real.to(torch.float64, copy=True).clamp_(-HUGE, HUGE)


def same_kind(got: Tensor, want: Tensor) -> bool:
    """Both are floats, complex numbers, booleans or integers, of whatever width."""
    return len({(x.is_floating_point(), x.is_complex(), x.dtype == torch.bool) for x in (got, want)}) == 1
