"""The verdict on a quantized file's outputs, over all trials."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torch2tfl.fileformat.metadata import Axis
from torch2tfl.results import OutputReport
from torch2tfl.verification import snr
from torch2tfl.verification.row_matching import MOST_ROWS, matched_rows
from torch2tfl.verification.snr import Judgement, Marks
from torch2tfl.verification.tolerance import same_kind

FEW_ROWS = 4  # which may all lie on a threshold

Outputs = dict[str, Tensor]
Trial = tuple[str, Outputs, Outputs]  # its label, the file's outputs and PyTorch's
Shape = Sequence[int | Axis | None]  # None where a length may depend on the data


def judge_quantized(
    trials: Sequence[Trial], shapes: Mapping[str, Shape], ranked: set[int], marks: Marks
) -> dict[str, Judgement]:
    """For each output in `shapes`. `ranked` has the numbers of rows that the model's rankings may give."""
    labels = [label for label, _, _ in trials]
    found: dict[str, Judgement] = {}
    tables: dict[tuple[int, ...], dict[str, int]] = defaultdict(dict)  # outputs with as many rows as each other
    for name, shape in shapes.items():
        pairs = [(got[name], want[name]) for _, got, want in trials]
        varying = shape.index(None) if None in shape else None
        if not all(_comparable(got, want, varying) for got, want in pairs):
            fault = f"{name} does not have PyTorch's shape and dtype."
            found[name] = Judgement(OutputReport(name, "mismatch"), fault, malformed=True)
            continue
        if all(got.shape == want.shape for got, want in pairs):
            found[name] = snr.judged(name, list(map(_masked_alike, pairs)) if ranked else pairs, labels, marks)
        first_ranked = next((a for a, n in enumerate(shape) if isinstance(n, int) and n > 1 and n in ranked), None)
        if (axis := first_ranked if varying is None else varying) is not None:
            tables[tuple(x.shape[axis] for pair in pairs for x in pair)][name] = axis
    for axes in tables.values():
        if any(name not in found or found[name].fault or (ranked and found[name].doubt) for name in axes):
            found |= _by_rows(trials, axes, marks, found)
    return {name: found[name] for name in shapes}


def _comparable(got: Tensor, want: Tensor, varying: int | None) -> bool:
    shapes = {tuple(n for a, n in enumerate(x.shape) if a != varying) for x in (got, want)}
    return same_kind(got, want) and len(shapes) == 1


def _masked_alike(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Where all but the best scores are masked, rounding may change which are the last to stay."""
    got, want = pair
    if not want.is_floating_point() or not (masked := want < -1e30).any():
        return pair
    flipped = masked != (got < -1e30)
    return (got.where(~flipped, want), want) if flipped.sum() <= (~masked).sum() / 2 else pair


def _by_rows(
    trials: Sequence[Trial], axes: dict[str, int], marks: Marks, in_place: Mapping[str, Judgement]
) -> dict[str, Judgement]:
    """A table's rows may come in another order, or be missing. `in_place` has the verdicts by position, if any."""
    pairs, counts, moved = defaultdict(list), {}, False
    first, first_axis = next(iter(axes.items()))
    for label, got, want in trials:
        ours, theirs = matched_rows(got, want, axes)
        lengths = [x[first].shape[first_axis] for x in (got, want)]
        counts[label] = len(ours), min(max(lengths), MOST_ROWS)
        at_the_end = 0 < len(theirs) < lengths[1] and int(theirs[-1]) == len(theirs) - 1
        moved |= lengths[0] != lengths[1] or not torch.equal(ours, theirs) or at_the_end
        for name, axis in axes.items():
            pairs[name].append((got[name].index_select(axis, ours), want[name].index_select(axis, theirs)))
    if not moved:  # rows that differ where they stand are not explained by their order
        return {}
    found = {name: snr.judged(name, pairs[name], list(counts), marks) for name in axes}
    outliers = tuple(label for label, (paired, rows) in counts.items() if paired < snr.SOUND_FOUND * rows)
    found[first] = replace(found[first], outliers=found[first].outliers + outliers)
    # The scores that the rows are sorted by look the same in any order that rounding can give.
    found |= {name: in_place[name] for name in axes if name in in_place and _is_sorted(trials, name, axes[name])}

    shares = [(f"On {label}, only", *pair) for label, pair in counts.items() if pair[1] >= 2 * FEW_ROWS]
    shares.append(("Only", sum(one for one, _ in counts.values()), sum(one for _, one in counts.values())))
    where, paired, rows = min(shares[::-1], key=lambda one: one[1] / max(one[2], 1))
    text = f"{where} {paired} of {rows} rows of {' and '.join(axes)} are in both the file's result and PyTorch's."
    if rows >= FEW_ROWS and paired < marks.least_found * rows:
        return {name: Judgement(replace(one.report, status="mismatch"), text) for name, one in found.items()}
    if paired < snr.SOUND_FOUND * rows and marks.warns:
        found[first] = replace(found[first], doubt=f"{text} {snr.REMEDY}")
    return found


def _is_sorted(trials: Sequence[Trial], name: str, axis: int) -> bool:
    steps = [want[name].diff(dim=axis) for _, _, want in trials if want[name].is_floating_point()]
    return any(x.numel() for x in steps) and any(all((sign * x >= 0).all() for x in steps) for sign in (1, -1))
