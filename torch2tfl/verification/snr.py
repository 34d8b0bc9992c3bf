"""Judging a quantized file, which cannot match value for value, by its signal-to-noise ratio."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch2tfl.results import OutputReport
from torch2tfl.transforms.masks import is_signal
from torch2tfl.verification import tolerance

LEAST_SNR = {"float16": 30.0, "int8": 10.0, "int4": 6.0}  # in dB, by the narrowest weights in the file
LEAST_SNR_OF_VARIATION = 3.0  # other weights give about 0 dB here, even where a large common offset hides that
LEAST_AGREEMENT = 0.5  # of integers and booleans
ADVICE = (
    "Either the file has other weights, or quantization has ruined it. "
    "--min-snr DB, or Quantization(mode, min_snr=DB), keeps the sensitive layers at higher precision."
)


def least_snr(dtypes: set[str], asked: float | None) -> float | None:
    """What a file with these quantized dtypes is held to. None for a float file."""
    if not dtypes:
        return None
    return min(LEAST_SNR.get(dtype, LEAST_SNR["int8"]) for dtype in dtypes) if asked is None else asked


def judged(name: str, pairs: Sequence[tuple[Tensor, Tensor]], least: float) -> tuple[OutputReport, str | None]:
    """One output over all trials, as what the file gave and what PyTorch did. With it, why it fails, if it does."""
    pairs = [(got, want) for got, want in pairs if want.numel()]
    if not pairs:
        return OutputReport(name, "inconclusive"), None
    if not pairs[0][1].is_floating_point():
        equal = _mean([(got.long() == want.long()) for got, want in pairs])
        fault = f"Only {equal:.0%} of {name} equals PyTorch's." if equal < LEAST_AGREEMENT else None
        return OutputReport(name, "mismatch" if fault else "match", agreement=equal), fault
    figures = [tolerance.errors(got, want) for got, want in pairs]
    agreeing = [got.argmax(-1) == want.argmax(-1) for got, want in pairs if want.ndim and want.shape[-1] > 1]
    signals, noises = zip(*(_signal_and_noise(got.double(), want.double()) for got, want in pairs), strict=True)
    noise, mean = _mean(noises), _mean(signals)
    ratio, varying = (_decibels(_mean([(x - centre).square() for x in signals]), noise) for centre in (0, mean))
    fault = None
    if ratio < least:
        fault = f"{name} has a signal-to-noise ratio of {ratio:.1f} dB, and this quantized file needs {least:g} dB."
    elif signals[0].numel() > 1 and -math.inf < varying < min(LEAST_SNR_OF_VARIATION, least):
        fault = f"Apart from its mean, {name} has a signal-to-noise ratio of only {varying:.1f} dB."
    errors = max(f.absolute for f in figures), max(f.relative for f in figures)
    agreement = _mean(agreeing) if agreeing else None
    return OutputReport(name, "mismatch" if fault else "match", *errors, ratio, agreement), fault


def _signal_and_noise(got: Tensor, want: Tensor) -> tuple[Tensor, Tensor]:
    """Only the same is right for an infinity or NaN, and only about the same for a masked score."""
    got, want = (x.clamp(-1e30, 1e30) for x in (got, want))
    signal = is_signal(want)
    same = (got.isnan() & want.isnan()) | (~signal & ((got - want).abs() < want.abs() / 10))
    return want.where(signal, 0), torch.where(same, 0, got - want).nan_to_num(math.inf).square()


def _mean(trials: Sequence[Tensor]) -> float:
    """Each trial counts alike, so that a fault at a small size shows."""
    return sum(float(x.double().mean()) for x in trials) / len(trials)


def _decibels(signal: float, noise: float) -> float:
    return math.inf if not noise else 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf
