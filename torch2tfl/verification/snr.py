"""Judging a quantized file, which cannot match value for value, by its signal-to-noise ratio."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch2tfl.options import VerifyOptions
from torch2tfl.results import OutputReport
from torch2tfl.transforms import noise
from torch2tfl.transforms.noise import Pair, Ratio
from torch2tfl.transforms.parts import peak_of
from torch2tfl.verification import tolerance

# In dB. docs/verification.md has the trained models that these come from.
LEAST_SNR = {"float16": 30.0, "int8": 10.0, "int4": 7.0}  # by the narrowest weights in the file
SOUND_SNR = 20.0
LEAST_SNR_IN_FLOAT16 = 21.0  # of arithmetic. Sound networks come near 30 dB, so it need only be above the last.
WORST_SHARE = 0.5  # of either mark, which the worst trial must reach: real inputs differ by about so much
UNEVEN = 6.0  # below the usual trial, where a fault at one size is suspected
LEAST_SNR_OF_VARIATION = 3.0  # other weights give about 0 dB here, even where a large common offset hides that
LEAST_AGREEMENT, SOUND_AGREEMENT = 0.5, 0.9  # of integers and booleans
LEAST_FOUND, SOUND_FOUND = 0.5, 0.8  # of detections, or of a mask's foreground
LEAST_FOUND_IN_NOISE = 0.2  # what a model finds in made-up inputs lies near its threshold
FEW_IN_FOREGROUND = 32
MANY_LEVELS, NEAR_LEVELS = 64, 0.02  # among so many distinct integers, those within this share of their range agree
ROUNDING = {"float16": 1e-6, "int8": 1e-3, "int4": 2e-2}  # one layer's usual error, as a share of the signal's power

_BUDGET = "--min-snr DB, or Quantization(mode, min_snr=DB), keeps the sensitive layers at higher precision"
ADVICE = f"Either the file has other weights, or quantization has ruined it. With calibration data, {_BUDGET}."
REMEDY = f"Check it in your app, or choose a more precise mode. With calibration data, {_BUDGET}."
_APART = "Its parts have unlike ranges, which one integer tensor cannot hold: return them as separate outputs."


@dataclass(frozen=True)
class Marks:
    """A file is refused if its usual trial is under `least`, and comes with a warning if that is under `sound`."""

    least: float
    sound: float
    shared_scales: bool = False  # its activations are integers, so quiet values are rounded as coarsely as loud ones
    worst_share: float = WORST_SHARE
    made_up: bool = False  # the trials after the first are not real data

    @property
    def warns(self) -> bool:
        """Not where the user has set the bar."""
        return self.sound != self.least

    @property
    def least_found(self) -> float:
        return LEAST_FOUND_IN_NOISE if self.made_up else LEAST_FOUND


@dataclass(frozen=True)
class Judgement:
    report: OutputReport
    fault: str | None = None
    doubt: str | None = None
    outliers: tuple[str, ...] = ()  # the trials that are far worse than the usual one
    malformed: bool = False  # the fault is in the shape or the dtype


def marks_for(weights: set[str], activations: set[str], settings: VerifyOptions) -> Marks | None:
    """What a file with these quantized dtypes is held to. None for a float file."""
    if not weights | activations:
        return None
    shared = bool(activations - {"float16"})
    if settings.min_snr is not None:
        return Marks(settings.min_snr, settings.min_snr, shared, worst_share=1)
    least = min(LEAST_SNR.get(dtype, LEAST_SNR["int8"]) for dtype in weights | activations)
    least = min(least, LEAST_SNR_IN_FLOAT16) if "float16" in activations else least
    if budget := settings.budget:
        # The user accepts this much noise. The budget was met on other samples than these, which may fare worse.
        return Marks(min(least, budget / 2), min(SOUND_SNR, budget * 0.75), shared)
    return Marks(least, SOUND_SNR, shared)


def rounding_of(weights: set[str], activations: set[str]) -> float | None:
    """The error that a layer with these quantized dtypes usually adds. None for a float file."""
    return max((ROUNDING.get(dtype, ROUNDING["int8"]) for dtype in weights | activations), default=None)


def judged(name: str, pairs: Sequence[Pair], labels: Sequence[str], marks: Marks) -> Judgement:
    """One output over all trials. `labels` names them."""
    labels = [label for label, (_, want) in zip(labels, pairs, strict=True) if want.numel()]
    if not (pairs := [(got, want) for got, want in pairs if want.numel()]):
        return Judgement(OutputReport(name, "inconclusive"))
    if not pairs[0][1].is_floating_point() or _is_mask(pairs):
        return _by_agreement(name, pairs, labels, marks)

    def described(ratio: Ratio) -> str:
        what = f"{name}, at {ratio.part}," if ratio.part else name
        return f"On {labels[ratio.trial]}, {what} has a signal-to-noise ratio of {ratio.decibels:.1f} dB"

    ratios = sorted(noise.ratios(pairs), key=lambda ratio: ratio.decibels)
    certain = [ratio for ratio in ratios if ratio.certain]
    if marks.least > marks.sound:  # float16's mark is there to tell other weights, which show in the whole output
        certain = [ratio for ratio in certain if not ratio.part or ratio.decibels < LEAST_SNR["int8"]]
    worst, usual, fault, doubt = certain[0], noise.usual(certain, False), None, None
    # One pair of class scores near the boundary may be off by as much as the rest vary, and so may one random input.
    bar = marks.least * marks.worst_share
    lone = marks.made_up and worst.trial > 0 and len({one.trial for one in certain if one.decibels < bar}) == 1
    lone &= pairs[worst.trial][1].shape == pairs[0][1].shape
    excused = (lone or pairs[worst.trial][1].numel() < noise.FEW_VALUES) and marks.worst_share < 1
    typical = noise.usual(certain, marks.made_up).decibels
    if typical < marks.least or worst.decibels < (0 if excused else bar):
        fault = f"{described(worst)}, and this quantized file needs {marks.least:g} dB."
        fault += f" {_APART}" if worst.part and marks.shared_scales else ""
    elif (varying := _of_variation(pairs)) < min(LEAST_SNR_OF_VARIATION, marks.least):
        fault = f"Apart from its mean, {name} has a signal-to-noise ratio of only {varying:.1f} dB."
    elif usual.decibels < marks.sound or worst.decibels < marks.sound * marks.worst_share:
        others = f", and usually {usual.decibels:.1f} dB" * (usual.decibels > worst.decibels + 1)
        doubt = f"{described(worst)}{others}. Under {marks.sound:g} dB, models often give other answers. {REMEDY}"
    elif marks.warns and marks.shared_scales and ratios[0].decibels < min(marks.least, LEAST_SNR_OF_VARIATION):
        doubt = f"{described(ratios[0])}, as it is far smaller there than elsewhere. {REMEDY}"
    elif marks.warns and not marks.made_up and (changing := noise.across_trials(pairs)) < LEAST_SNR_OF_VARIATION:
        doubt = f"What changes with the input in {name} has a signal-to-noise ratio of only {changing:.1f} dB. {REMEDY}"
    outliers = tuple(labels[ratio.trial] for ratio in ratios if ratio.decibels < usual.decibels - UNEVEN)

    figures = [tolerance.errors(got, want) for got, want in pairs]
    agreeing = [got.argmax(-1) == want.argmax(-1) for got, want in pairs if want.ndim and want.shape[-1] > 1]
    errors = max(f.absolute for f in figures), max(f.relative for f in figures)
    agreement = _mean(agreeing) if agreeing else None
    report = OutputReport(name, "mismatch" if fault else "match", *errors, worst.decibels, agreement)
    return Judgement(report, fault, doubt, outliers)


def _is_mask(pairs: Sequence[Pair]) -> bool:
    """Whether floats are zeros and ones, as a threshold gives them."""
    tensors = [x for pair in pairs for x in pair]
    return all(peak_of(x) <= 1 and bool(((x == 0) | (x == 1)).all()) for x in tensors) and bool(pairs[0][1].any())


def _by_agreement(name: str, pairs: Sequence[Pair], labels: Sequence[str], marks: Marks) -> Judgement:
    """Where nearly all of PyTorch's values are one, such as a mask's background, the others count alone too."""
    got, want = (torch.cat([x.long().flatten() for x in side]) for side in zip(*pairs, strict=True))
    values, counts = want.unique(return_counts=True)
    common, levels = values[counts.argmax()], len(values) >= MANY_LEVELS
    same = (got - want).abs() <= levels * NEAR_LEVELS * (values[-1] - values[0])  # pixels may be off by a level or two
    shares = [float(x.double().mean()) for x in same.split([x.numel() for _, x in pairs])]
    equal, enough = statistics.fmean(shares), int((want != common).sum()) >= FEW_IN_FOREGROUND
    found = float(same[(want != common) | (got != common)].double().mean()) if enough else 1.0
    text = f"Only {equal:.0%} of {name} equals PyTorch's."
    if equal >= LEAST_AGREEMENT and found < equal:
        text = f"Apart from its commonest value, only {found:.0%} of {name} equals PyTorch's."
    outliers = tuple(label for label, share in zip(labels, shares, strict=True) if share < SOUND_AGREEMENT)
    if equal < LEAST_AGREEMENT or found < marks.least_found:
        return Judgement(OutputReport(name, "mismatch", agreement=min(equal, found)), text, None, outliers)
    doubt = f"{text} {REMEDY}" if (equal < SOUND_AGREEMENT or found < SOUND_FOUND) and marks.warns else None
    return Judgement(OutputReport(name, "match", agreement=equal), None, doubt, outliers)


def _of_variation(pairs: Sequence[Pair]) -> float:
    """Over all trials, with no credit for the mean."""
    if pairs[0][1].numel() == 1:
        return math.inf
    signals, errors = zip(*(noise.signal_and_error(*pair) for pair in pairs), strict=True)
    mean = _mean(signals)
    if (variation := _mean([(x - mean).square() for x in signals])) <= noise.CONSTANT * mean**2:
        return math.inf  # a constant, such as a sum of probabilities
    return noise.decibels(variation, _mean([x.square() for x in errors]))


def _mean(trials: Sequence[Tensor]) -> float:
    return statistics.fmean(float((x if x.is_floating_point() else x.double()).mean()) for x in trials)
