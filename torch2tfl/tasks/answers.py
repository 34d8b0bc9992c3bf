"""What a file says of one sample. `model.run` returns it, and `run --json` prints it, but for the mask."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

LIKELY = 0.25  # the least score of a box that must be found again, and that the report page shows


class Class(TypedDict):
    label: str
    score: float


class Box(Class):
    box: list[float]  # left, top, right and bottom, in the picture's pixels


class Answer(TypedDict, total=False):
    classes: list[Class]  # best first. Beside a mask, a score is the share of the pixels.
    boxes: list[Box]  # best first
    embedding: list[float]
    text: str
    finished: bool  # whether a model that generates ended its text before it ran out of tokens
    mask: np.ndarray  # the number of each pixel's class, at the picture's size


def ranked(scores: np.ndarray, labels: Sequence[str]) -> list[Class]:
    """A score for each label."""
    pairs = zip(labels, scores.ravel().tolist(), strict=True)
    return [Class(label=label, score=score) for label, score in sorted(pairs, key=lambda pair: -pair[1])]


def same_top_class(want: Answer, got: Answer) -> float:
    """1 or 0. Where the reference all but ties, either class is right."""
    best, chosen = want["classes"][0], got["classes"][0]["label"]
    return float(any(one["label"] == chosen and one["score"] >= 0.9 * best["score"] for one in want["classes"]))


def cosine(want: Answer, got: Answer) -> float:
    a, b = np.array(want["embedding"]), np.array(got["embedding"])
    lengths = np.linalg.norm(a) * np.linalg.norm(b)
    return float(a @ b / lengths) if lengths else float(np.array_equal(a, b))
