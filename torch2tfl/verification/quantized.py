"""The verdict on a quantized file's outputs, over all trials."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torch2tfl.results import OutputReport
from torch2tfl.verification import snr
from torch2tfl.verification.row_matching import MOST_ROWS, matched_rows, row_axis
from torch2tfl.verification.snr import Judgement, Marks

FEW_ROWS = 4  # in all trials together, which may all lie on a threshold

Outputs = dict[str, Tensor]


def judge_quantized(
    trials: Sequence[tuple[str, Outputs, Outputs]], varying: Mapping[str, int | None], ranks: bool, marks: Marks
) -> dict[str, Judgement]:
    """A trial is its label, the file's outputs and PyTorch's.

    `varying` has, for each output to judge, the axis whose length may depend on the data. `ranks` if the model sorts.
    """
    labels = [label for label, _, _ in trials]
    found: dict[str, Judgement] = {}
    groups: dict[tuple[int, ...], dict[str, int]] = defaultdict(dict)
    for name, axis in varying.items():
        pairs = [(got[name], want[name]) for _, got, want in trials]
        if not all(_comparable(got, want, axis) for got, want in pairs):
            found[name] = Judgement(OutputReport(name, "mismatch"), f"{name} does not have PyTorch's shape and dtype.")
            continue
        if all(got.shape == want.shape for got, want in pairs):
            found[name] = snr.judged(name, pairs, labels, marks)
        rows = row_axis(pairs[0][1], axis)
        if rows is not None and (ranks or axis is not None):
            groups[tuple(x.shape[rows] for pair in pairs for x in pair)][name] = rows
    for axes in groups.values():
        if any(name not in found or found[name].fault or found[name].doubt for name in axes):
            unordered = _by_rows(trials, axes, marks)
            if any(name not in found for name in axes) or not any(one.fault for one in unordered.values()):
                found |= unordered
    return {name: found[name] for name in varying}


def _comparable(got: Tensor, want: Tensor, varying: int | None) -> bool:
    kinds = {(x.is_floating_point(), x.is_complex(), x.dtype == torch.bool) for x in (got, want)}
    return len(kinds) == 1 and len({tuple(n for a, n in enumerate(x.shape) if a != varying) for x in (got, want)}) == 1


def _by_rows(
    trials: Sequence[tuple[str, Outputs, Outputs]], axes: dict[str, int], marks: Marks
) -> dict[str, Judgement]:
    """Outputs with as many rows as each other are one table, whose rows may come in another order, or be missing."""
    pairs, paired, rows = defaultdict(list), 0, 0
    first, first_axis = next(iter(axes.items()))
    for _, got, want in trials:
        ours, theirs = matched_rows(got, want, axes)
        paired += len(ours)
        rows += min(max(x[first].shape[first_axis] for x in (got, want)), MOST_ROWS)
        for name, axis in axes.items():
            pairs[name].append((got[name].index_select(axis, ours), want[name].index_select(axis, theirs)))
    found = {name: snr.judged(name, pairs[name], [label for label, _, _ in trials], marks) for name in axes}
    text = f"Only {paired} of {rows} rows of {' and '.join(axes)} are in both the file's result and PyTorch's."
    if rows >= FEW_ROWS and paired < marks.least_found * rows:
        return {name: Judgement(replace(one.report, status="mismatch"), text) for name, one in found.items()}
    if paired < snr.SOUND_FOUND * rows and marks.sound > marks.least:
        found[first] = replace(found[first], doubt=f"{text} {snr.REMEDY}")
    return found
