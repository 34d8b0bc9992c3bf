"""Comparing two texts."""

import numpy as np

from torch2tfl.tasks.answers import Answer


def edit_distance(a: str, b: str) -> int:
    codes, steps = np.array([ord(char) for char in b]), np.arange(len(b) + 1)
    row = steps
    for number, char in enumerate(a, 1):
        row = np.concatenate([[number], np.minimum(row[1:] + 1, row[:-1] + (codes != ord(char)))])
        row = np.minimum.accumulate(row - steps) + steps  # insertions
    return int(row[-1])


def characters_right(want: Answer, got: Answer) -> float:
    """1 less the character error rate, and at least 0."""
    return max(0.0, 1 - edit_distance(want["text"], got["text"]) / max(len(want["text"]), 1))
