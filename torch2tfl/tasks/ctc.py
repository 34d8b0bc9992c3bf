"""Greedy decoding of connectionist temporal classification, across overlapping windows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

DRIFT_FRAMES = 3  # how far apart two windows may place the same token
CONTEXT = 4  # tokens on each side of a cut that had better agree too


class Emission(NamedTuple):
    token: int
    time: float  # in samples from the start of the recording


def emissions(scores: np.ndarray, blank: int, start: float, step: float) -> list[Emission]:
    """The best token of each frame, without repeats and blanks. Frames are `step` samples apart."""
    best = scores.argmax(-1)
    fresh = (best != blank) & (np.diff(best, prepend=-1) != 0)
    return [Emission(int(best[frame]), start + frame * step) for frame in np.flatnonzero(fresh)]


def decode(windows: Iterable[tuple[int, np.ndarray]], length: int, blank: int) -> list[int]:
    """The tokens of a recording, from each window's first sample and scores [frames, tokens]."""
    heard: list[Emission] = []
    end = 0
    for start, scores in windows:
        step = length / len(scores)
        new = emissions(scores, blank, start, step)
        old = [one for one in heard[-len(scores) :] if one.time >= start]
        del heard[len(heard) - len(old) :]
        heard += _joined(old, new, start, end, DRIFT_FRAMES * step) if start < end else new
        end = start + length
    return [one.token for one in heard]


def _joined(old: list[Emission], new: list[Emission], start: int, end: int, drift: float) -> list[Emission]:
    """Cut at a token that both windows heard, where their overlap is farthest from either's edge.

    A cut at a fixed time would lose or double a token that the windows place on different sides of it.
    """
    middle = (start + end) / 2

    def doubt(pair: tuple[int, int]) -> tuple[int, float]:
        """One letter of a double can be taken for the other, but then the tokens round them differ."""
        i, j = pair
        near = range(-min(i, j, CONTEXT), min(len(old) - i, len(new) - j, CONTEXT + 1))
        return -sum(old[i + k].token == new[j + k].token for k in near), abs(old[i].time - middle)

    shared = [
        (i, j)
        for i, one in enumerate(old)
        for j, other in enumerate(new)
        if one.token == other.token and abs(one.time - other.time) <= drift
    ]
    if not shared:
        return [one for one in old if one.time < middle] + [one for one in new if one.time >= middle]
    i, j = min(shared, key=doubt)
    return old[:i] + new[j:]
