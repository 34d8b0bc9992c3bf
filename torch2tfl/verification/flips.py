"""Decisions that rounding flips. Near a threshold either way is right, and the results may have nothing in common.

PyTorch runs again with rounding errors like the file's. A run that comes far nearer to the file has gone its way.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from torch2tfl.verification.perturbation import Jitter
from torch2tfl.verification.tensor_matching import error_of

STRENGTHS = (0.25, 0.5, 1, 2)  # of the file's own rounding
PAIRS = 3
BEYOND_ROUNDING = 10  # times the error of one layer
NEARER = 4

Outputs = dict[str, Tensor]


@dataclass
class Flips:
    """By the trial's position."""

    flipped: set[int] = field(default_factory=set)
    unstable: set[int] = field(default_factory=set)  # rounding moves PyTorch about as far as the file is off


def follow_flips(
    got: Sequence[Mapping[str, Tensor]],
    want: list[Outputs],
    names: Sequence[str],
    rounding: float,
    replay: Callable[[Jitter], list[Outputs]],
    differs: Callable[[], bool],
) -> Flips:
    """Replaces entries of `want` while the file `differs`. `rounding` is one layer's error, as `error_of` gives it."""

    def distance(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> float:
        return max((error_of(one[name], other[name]) for name in names), default=0)

    found = Flips()
    for number, (strength, _) in enumerate(itertools.product(STRENGTHS, range(PAIRS)), 1):
        errors = {i: distance(outputs, want[i]) for i, outputs in enumerate(got)}
        errors = {i: error for i, error in errors.items() if error > BEYOND_ROUNDING * rounding}
        if not (errors and differs()):
            break
        for sign in (1, -1):
            for i, outputs in enumerate(replay(Jitter(sign * number, strength * rounding**0.5))):
                if i in errors and NEARER * distance(outputs, want[i]) > errors[i]:
                    found.unstable.add(i)
                if i in errors and NEARER * (error := distance(got[i], outputs)) < errors[i]:
                    want[i], errors[i] = outputs, error
                    found.flipped.add(i)
    return found
