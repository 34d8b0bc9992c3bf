"""Dividing real data between calibration and verification."""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from torch2tfl.errors import counted
from torch2tfl.fileformat.metadata import Interface
from torch2tfl.quantize import MOST_HELD_OUT, Samples, held_out, per_signature, stored
from torch2tfl.tasks import BaseTask, TaskSamples
from torch2tfl.tasks.exams import about_sample, about_tensors, exam_of
from torch2tfl.verification import Background

VERIFIED_SAMPLES, SPARE_SAMPLES = 8, 64
FEWEST_TO_HOLD_OUT = 8

_TOO_FEW = (
    "With only {count}, none was kept out of calibration to verify with, so other inputs may fare worse. "
    f"That takes {FEWEST_TO_HOLD_OUT}, and a few dozen are better."
)


@dataclass(frozen=True)
class RealData:
    """`calibration` is by signature, and can be read only inside `divided`."""

    calibration: Mapping[str, Samples | None] = field(default_factory=dict)
    background: Background = field(default_factory=Background)
    notices: Sequence[str] = ()


@contextlib.contextmanager
def divided(
    data: Any,
    task: BaseTask | None,
    interfaces: Mapping[str, Interface],
    calibrates: bool,
    branching: Container[str],
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> Iterator[RealData]:
    """With a task, some samples are kept out of calibration. The `branching` signatures need spare ones."""
    with contextlib.ExitStack() as files:

        def read(some: Any) -> dict[str, Samples | None]:
            found = per_signature(some, list(interfaces)).items()
            return {key: files.enter_context(stored(one, interfaces[key], progress)) for key, one in found}

        if isinstance(data, TaskSamples):
            count, items = len(data.samples), data.samples
            fitting, judging = _positions(count, calibrates)
            questions = [about_sample(data.task, items[i]) for i in judging]
            given = read(replace(data, samples=[items[i] for i in fitting]))
            judged = given if fitting == judging else read(replace(data, samples=[items[i] for i in judging]))
        else:
            judged = given = read(data)
            count, questions, (key, samples) = 0, [], next(iter(given.items()))
            if task and samples and len(given) == 1:
                fitting, judging = _positions(count := len(samples), calibrates)
                given, judged = {key: samples.only(fitting)}, {key: samples.only(judging)}
                numbered = zip(judging, samples.only(judging), strict=True)
                questions = [about_tensors(task, f"sample {i + 1}", one, interfaces[key]) for i, one in numbered]
        is_held_out = count >= FEWEST_TO_HOLD_OUT if calibrates else None
        background = Background(
            {key: _some(one, VERIFIED_SAMPLES) for key, one in judged.items()},
            {key: _some(one, SPARE_SAMPLES) for key, one in given.items() if key in branching},
            exam=exam_of(task, questions, is_held_out) if task and questions else None,
        )
        notices = [_TOO_FEW.format(count=counted(count, "sample"))] if count and is_held_out is False else []
        yield RealData(given, background, notices)


def _positions(count: int, calibrates: bool) -> tuple[Sequence[int], Sequence[int]]:
    """Of the samples that the quantizer gets, and of those that judge: from all over, as data is often sorted."""
    if calibrates and count >= FEWEST_TO_HOLD_OUT:
        judging = held_out(count)
        return [i for i in range(count) if i not in judging], judging
    taken = min(count, MOST_HELD_OUT)
    spread = [i * count // taken for i in range(taken)]
    return spread, spread


def _some(samples: Samples | None, most: int) -> list[list[Tensor]]:
    return list(samples.spread(most)) if samples else []
