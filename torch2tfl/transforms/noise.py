"""The signal-to-noise ratio of an output, by its worst trial and part. The verifier and the error budget share it.

The signal is the output's variation about its mean, as a common offset says nothing and would flatter the file.
"""

import math
import operator
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch2tfl.transforms.masks import MASKED, is_signal
from torch2tfl.transforms.parts import Part, SliceRanges, peak_of

OFFSET_SHARE = 0.01  # of the mean's power counts as signal, so that a nearly constant output may still be rounded
FEW_VALUES = 8  # under these, one trial says nothing of how the output varies
FEW_TRIALS = 4
CONSTANT = 1e-12  # of an output's power: less variation is float32's own rounding
VOCABULARY = 5000  # along a last axis this long, rows are taken for the scores of tokens
QUIET = 10  # times less power than the usual trial has
PROBABILITY_STEP = 1 / 256  # of an 8-bit sigmoid or softmax

_decibels = operator.attrgetter("decibels")
Pair = tuple[Tensor, Tensor]  # what the file gave, and what PyTorch did


@dataclass(frozen=True)
class Ratio:
    """One that is not `certain` is of something so quiet that it may not matter, such as a silent recording."""

    decibels: float
    trial: int
    part: Part | None = None
    certain: bool = True


def ratios(pairs: Sequence[Pair]) -> list[Ratio]:
    """Of each trial as a whole, and of each of its quieter parts. No tensor may be empty."""
    signals, errors = zip(*(signal_and_error(*pair) for pair in pairs), strict=True)
    if all(x.ndim > 1 and x.numel() > x.shape[-1] >= VOCABULARY for x in signals):
        # Each row of logits has an offset of its own, which means nothing. It must only be about right.
        found = list(_by_trial([x - x.mean(-1, True) for x in signals], [x - x.mean(-1, True) for x in errors], None))
        powers = ((float(x.square().mean()) for x in pair) for pair in zip(signals, errors, strict=True))
        found += [Ratio(decibels(*pair), trial) for trial, pair in enumerate(powers)]
    else:
        found = list(_by_trial(signals, errors, None))
    for part in parts_of(signals):
        found += _by_trial(list(map(part.of, signals)), list(map(part.of, errors)), part)
    if len({x.shape for x in signals}) > 1:  # along an axis whose length changes, only one trial can show parts
        for part in parts_of(signals[:1]):
            alone = _by_trial([part.of(signals[0])], [part.of(errors[0])], part)
            found += [replace(ratio, certain=False) for ratio in alone if part.distinct]
    return found


def usual(found: Sequence[Ratio], made_up: bool) -> Ratio:
    """The median trial, in the part where that is the lowest.

    If all trials but the first are `made_up`, the first is the one that may be real, and they do not outvote it.
    """
    by_part: dict[Part | None, dict[int, Ratio]] = {}
    for ratio in sorted(found, key=_decibels):
        by_part.setdefault(ratio.part, {}).setdefault(ratio.trial, ratio)
    middles = [(list(trials.values())[(len(trials) - 1) // 2], trials) for trials in by_part.values()]
    return min(
        (max(one, trials.get(0, one), key=_decibels) if made_up else one for one, trials in middles), key=_decibels
    )


def parts_of(signals: Sequence[Tensor]) -> list[Part]:
    return SliceRanges(*signals).parts() if len({x.ndim for x in signals}) == 1 else []


def across_trials(pairs: Sequence[Pair]) -> float:
    """The ratio of what changes from one input to the next, without the pattern that all outputs share."""
    if len(pairs) < FEW_TRIALS or len({want.shape for _, want in pairs}) > 1:
        return math.inf
    signals, errors = zip(*(signal_and_error(*pair) for pair in pairs), strict=True)
    mean = sum(signals) / len(signals)
    varying = statistics.fmean(float((x - mean).square().mean()) for x in signals)
    if varying <= CONSTANT * float(signals[0].square().mean()):
        return math.inf
    return decibels(varying, statistics.fmean(float(x.square().mean()) for x in errors))


def signal_and_error(got: Tensor, want: Tensor) -> Pair:
    """Only the same is right for an infinity or NaN, and only about the same for a masked score."""
    if 1e-9 < peak_of(want) < MASKED and peak_of(got) < MASKED:
        return want.float(), got.float() - want.float()
    got, want = (x.double().clamp(-1e30, 1e30) for x in (got, want))
    signal = is_signal(want)
    same = (got.isnan() & want.isnan()) | (~signal & ((got - want).abs() < want.abs() / 10))
    return want.where(signal, 0), torch.where(same, 0, got - want).nan_to_num(1e30)


def power_of(signal: Tensor) -> float:
    variance, mean = map(float, torch.var_mean(signal, correction=0))
    return max(variance, OFFSET_SHARE * mean**2)


def decibels(signal: float, noise: float) -> float:
    return math.inf if not noise else 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def _by_trial(signals: Sequence[Tensor], errors: Sequence[Tensor], part: Part | None) -> Iterator[Ratio]:
    own, means = list(map(power_of, signals)), [float(x.mean()) for x in signals]
    pooled, median = statistics.fmean(own) + statistics.pvariance(means), statistics.median_low(own)
    probabilities = all(float(x.min()) >= 0 and float(x.max()) <= 1.001 for x in signals)
    for trial, (signal, error) in enumerate(zip(signals, errors, strict=True)):
        noise = float(error.square().mean())
        certain = part is None or (
            part.distinct and not (probabilities and float(error.abs().max()) <= PROBABILITY_STEP)
        )
        if probabilities or signal.numel() < FEW_VALUES:  # a picture with nothing in it is not judged by itself
            power = max(own[trial], pooled)
        else:
            power = max(own[trial], median if signal.shape == signals[0].shape else median / QUIET) or pooled
            if 0 < own[trial] < median / QUIET:
                yield Ratio(decibels(own[trial], noise), trial, part, certain=False)
        yield Ratio(decibels(power, noise), trial, part, certain)
