"""Seeking trials for the ways through a file that the usual ones do not take.

The file goes first, as it is the faster side and can be stopped. PyTorch is asked about what takes a new way.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.metadata import KeyPath, Tree
from torch2tfl.verification.intermediates import MOST_BYTES
from torch2tfl.verification.reference import ModelError, Reference
from torch2tfl.verification.trials import Candidate, Trial, has_nan
from torch2tfl.verification.ways import Branches, Endless, Observer, Taken

FEWEST_TRIES, MOST_TRIES = 32, 256
TRIED_BYTES = 2**32  # of weights and activations over all tries, so that a large file gets fewer
MOST_TRIES_WITH_STATE = 64  # each of which PyTorch runs too
LEAST_PATIENCE, PATIENCE = 2.0, 100  # a loop is stopped after so many seconds, and so many times a usual call
MOST_ENDLESS = 3

_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
_DECIDING = {*_COMPARISONS, *(f"__{name}__" for name in _COMPARISONS), "item", "__float__", "__bool__"}


@dataclass
class Search:
    """`taken` has an entry for each of the usual trials, and then for each of the further `trials`."""

    taken: list[set[Taken]]
    trials: list[Trial] = field(default_factory=list)
    tried: int = 0


def seek(
    branches: Branches,
    reference: Reference,
    usual: Sequence[Trial],
    leaves: Sequence[Tree],
    candidates: Iterable[Candidate],
) -> Search:
    """`reference` has run the usual trials. Raises a ConversionError with the reason, if the ways cannot be seen."""
    if branches.activation_bytes > MOST_BYTES:
        raise ConversionError(f"the file's tensors would take {branches.activation_bytes / 2**30:.0f} GB")
    follow, start = Observer(branches), time.perf_counter()
    search = Search([follow(trial.feed(leaves)) for trial in usual])
    patience = max(LEAST_PATIENCE, PATIENCE * (time.perf_counter() - start) / len(usual))
    # With state, `follow` must see just the calls that PyTorch accepts, and a scout is needed only for loops.
    scout = Observer(branches) if branches.has_state else follow
    missing, needed, endless = set(branches.ways).difference(*search.taken), 0, 0

    for candidate in itertools.islice(candidates, _budget(branches)):
        if not missing or endless == MOST_ENDLESS:
            break
        search.tried += 1
        feed, taken = candidate.feed(leaves), None
        try:
            if branches.has_loops or not branches.has_state:
                taken = scout(feed, patience if branches.has_loops else None)
                if not branches.has_state and missing.isdisjoint(taken):
                    continue
        except Endless:  # PyTorch would not come back either
            endless += 1
            continue
        except ConversionError:  # a fault, if PyTorch takes the input
            pass
        if (outputs := _answer(reference, candidate, usual[0])) is None:
            continue
        if branches.has_state:
            taken = _unless_it_fails(follow, feed)
        search.trials.append(candidate.answered(outputs))
        search.taken.append(taken or set())
        if taken is None or not missing.isdisjoint(taken):
            needed, missing = len(search.trials), set() if taken is None else missing - taken
    # With state, the calls before a new way lead up to it. Those after the last are of no use.
    del search.trials[needed:], search.taken[len(usual) + needed :]
    return search


def _budget(branches: Branches) -> int:
    affordable = TRIED_BYTES // (branches.weight_bytes + branches.activation_bytes)
    return max(FEWEST_TRIES, min(affordable, MOST_TRIES_WITH_STATE if branches.has_state else MOST_TRIES))


def _unless_it_fails(observe: Observer, feed: dict[str, Tensor]) -> set[Taken] | None:
    try:
        return observe(feed)
    except ConversionError:
        return None


def _answer(reference: Reference, candidate: Candidate, example: Trial) -> dict[KeyPath, Any] | None:
    """None for an input that is outside what the model is for: PyTorch rejects it, overflows, or gets NaN."""
    watch = _NanInDecisions()

    def is_sound(outputs: dict[KeyPath, Any]) -> bool:
        return not watch.seen and all(has(outputs) <= has(example.outputs) for has in (has_nan, _has_infinity))

    try:
        with watch:
            return reference(candidate.inputs, is_sound)
    except ModelError:
        return None


def _has_infinity(outputs: dict[KeyPath, Any]) -> set[KeyPath]:
    return {path for path, x in outputs.items() if isinstance(x, Tensor) and x.isinf().any()}


class _NanInDecisions(TorchFunctionMode):
    """A comparison hides NaN from the outputs, and LiteRT's kernels may have made a number of it by then."""

    seen = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").partition(".")[0] in _DECIDING:
            with contextlib.suppress(RuntimeError):  # under vmap, a tensor has no values to look at
                self.seen |= any(x.isnan().any() for x in args if isinstance(x, Tensor) and x.is_floating_point())
        return func(*args, **(kwargs or {}))
