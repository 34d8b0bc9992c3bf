"""Sending eager calls down ways that the example does not take: with other inputs, and by answering for the tensors."""

import collections
import random
import sys
import traceback
from collections.abc import Collection
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch2tfl.capture.exportable import Arguments
from torch2tfl.pytorch import pytrees
from torch2tfl.pytorch.locations import in_model_code

SEEDS = 8
MOST_ANSWERS = 8  # on one line in one call, so that a loop ends
MOST_ROUNDS = 10_000

Lines = Collection[tuple[CodeType, int]]

_READERS = {Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.__contains__, Tensor.item}
_READERS |= {Tensor.equal, Tensor.allclose, Tensor.is_nonzero, torch.equal, torch.allclose, torch.is_nonzero}


@dataclass(frozen=True)
class Course:
    scale: float = 1
    novelty: float = 1  # how far the inputs are from the earlier call's, as a model may skip a frame that is much alike
    seed: int | None = None  # of the answers

    def inputs(self, arguments: Arguments, earlier: Arguments) -> Arguments:
        def moved(x: Any, old: Any) -> Any:
            is_float = isinstance(x, Tensor) and x.is_floating_point()
            return old.lerp(x, self.novelty) * self.scale if is_float else x

        leaves, spec = pytrees.flatten(arguments)
        return (
            arguments if self is PLAIN else pytrees.unflatten([*map(moved, leaves, pytrees.flatten(earlier)[0])], spec)
        )


PLAIN = Course()


def courses(deciding: Lines) -> list[Course]:
    """Only where the file goes both ways are answers made up. Elsewhere they would make a sound cache look stale."""
    honest = [PLAIN, Course(novelty=1e-3), *map(Course, (-1, 100, -100, 0.01))]
    return honest + [Course(seed=seed) for seed in range(SEEDS if deciding else 0)]


class Steering(TorchFunctionMode):
    """Seed 0 says no and seed 1 yes. An answer depends on the line and its turn there, and not on other lines."""

    def __init__(self, deciding: Lines, seed: int | None) -> None:
        super().__init__()
        self.has_read = False
        self._lines, self._codes, self._seed = deciding, {code for code, _ in deciding}, seed
        self._turns: collections.Counter[Any] = collections.Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _READERS:
            return result
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        frame = next((one for one in frames if one.f_code is _CALL or in_model_code(one)), None)
        if frame is None or frame.f_code is _CALL:
            return result
        self.has_read, line = True, (frame.f_code, frame.f_lineno)
        self._turns[line] += 1
        if self._turns[line] > MOST_ROUNDS:
            raise RuntimeError("The model's loop does not end on inputs that we made up.")
        # A number may be read some lines before the decision.
        is_deciding = line in self._lines if func is Tensor.__bool__ else frame.f_code in self._codes
        if self._seed is None or not is_deciding or self._turns[line] > MOST_ANSWERS:
            return result
        draws = random.Random(f"{self._seed} {frame.f_lineno} {self._turns[line]}")
        is_yes = bool(self._seed) if self._seed < 2 else draws.random() < 0.5
        if isinstance(result, bool):
            return is_yes
        if isinstance(result, int):
            return (result + draws.randint(1, 3)) * is_yes
        return (1e6 if is_yes else draws.choice((0.0, -1e6))) if isinstance(result, float) else result


_CALL = torch.nn.Module._call_impl.__code__  # beyond it is whoever called the converter
