"""Whether the Python state that `forward` changes matters to later calls. A file repeats the first call's way for ever.

The model is called eagerly, once with its Python state put back, as the file has it, and again with the state that
earlier calls leave. What still changes after the first call is also aged, since a counter or a queue may show only
after thousands of calls. A model that decides on values is sent on several courses, for both kinds of call.
"""

import collections
import enum
import functools
import itertools
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torch2tfl.capture.exportable import Arguments, name_of
from torch2tfl.capture.steering import PLAIN, Course, Steering, courses
from torch2tfl.capture.watched_numbers import watched
from torch2tfl.errors import ConversionError, Problem
from torch2tfl.pytorch import Snapshot, in_eval_mode, pytrees, replace_tensors
from torch2tfl.pytorch.forward_monitor import Changes
from torch2tfl.pytorch.holders import Draws, Owner, Progress, Slots, leaves_of

AGES = (1_009, 1_000_003)  # in calls. They are prime, so that a counter's remainders change too.
MOST_AGES = 12  # with those at which a counter meets a number that it is compared with
LONGEST_QUEUE, MOST_ELEMENTS = 4096, 2**24  # how far a growing list is drawn out
NAMES_TRIED = 16

_SEQUENCES = (list, tuple, collections.deque)
_HINT = """\
A file keeps only tensors whose number and shapes stay the same, so each of its calls would be the first. Keep this in
such a tensor, and choose with torch.where; or pass it in and return it. If it only sets the model up, call the model
once before converting it."""


def check(module: nn.Module, example: Arguments, changes: Changes) -> list[str]:
    """Refuses state that matters, and returns notices. `changes` are those of the traced call."""
    changed = changes.holders
    drawn = dict.fromkeys(holder.name for holder in changed if isinstance(holder, Draws))
    fixed = "Whatever depends on that draw is fixed in the file. To draw anew in each call, use torch.rand."
    notices = [f"forward draws from {name}. {fixed}" for name in drawn]
    if advanced := [one.name for one in changed if isinstance(one, Progress) and one.owner != Owner.LIBRARY]:
        raise ConversionError(f"{name_of(module)} takes from the iterator {advanced[0]}", [Problem("", _HINT)])
    if not any(holder.owner != Owner.LIBRARY and not isinstance(holder, Draws) for holder in changed):
        return notices
    with in_eval_mode(module, Owner.USER), warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        replace_tensors(module, torch.clone, parameters=True)
        names = _Experiment(module, changes).culprits(example)
    if names is None:
        unknown = "forward changes Python state, which the file does not keep. Whether that matters could not be tried."
        return [*notices, unknown]
    if names:
        listed = ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
        raise ConversionError(f"{name_of(module)} changes {listed}, and later calls depend on it", [Problem("", _HINT)])
    return notices


class _State:
    """The module's Python state at one moment. `values` has each variable by name, apart from later changes."""

    def __init__(self, module: nn.Module) -> None:
        self.snapshot = Snapshot(module, Owner.USER)
        self.places: dict[str, tuple[Slots, Any]] = {}
        self.values: dict[str, Any] = {}
        for holder, contents in self.snapshot.contents.items():
            if isinstance(holder, Slots) and holder.owner != Owner.LIBRARY:
                for key, value in contents.items():
                    name = holder.name_of(key)
                    self.places[name], self.values[name] = (holder, key), _copied(value)

    def differences(self, other: "_State") -> list[str]:
        return [name for name, x in self.values.items() if name not in other.values or not same(x, other.values[name])]

    def restore(self, changes: dict[str, Any]) -> None:
        self.snapshot.restore()
        for name, value in changes.items():
            holder, key = self.places[name]
            holder.write(holder.read() | {key: value})


class _Experiment:
    def __init__(self, module: nn.Module, changes: Changes) -> None:
        self._module, self._changes = module, changes
        self._generators = {one: x for one, x in Snapshot(module).contents.items() if isinstance(one, Draws)}
        self._courses = courses(changes.deciding)
        self._has_read = False  # whether the last call looked at a tensor's values

    def culprits(self, example: Arguments) -> list[str] | None:
        """The variables that change the results of later calls, or None if that cannot be told."""
        origin = _State(self._module)
        for self._earlier, self._inputs in ((varied(example, 0), varied(example, 1)), (example, example)):
            if (start := self._begin(origin, PLAIN)) is not None:
                break
        else:
            return None
        unseen = {id(one.thing) for one in self._changes.holders if one.owner != Owner.LIBRARY}
        tried: list[list[str]] = []
        for course in self._courses if self._has_read or self._changes.deciding else [PLAIN]:
            if (start := start if course is PLAIN else self._begin(origin, course)) is None:
                continue
            unseen -= {id(one.thing) for one in start.snapshot.changed()}
            first = _State(self._module)
            if (changed := first.differences(start) or start.differences(first)) and changed not in tried:
                tried.append(changed)
                names = self._culprits(start, first, course)
                if names or (names is None and course is PLAIN):
                    return names
        return None if unseen and self._changes.deciding else []

    def _begin(self, origin: _State, course: Course) -> _State | None:
        """Makes a first call, and returns the state before it."""
        origin.restore({})
        replace_tensors(self._module, torch.clone, parameters=False)
        start = _State(self._module)
        return None if self._call(self._earlier, course) is None else start

    def _culprits(self, start: _State, first: _State, course: Course) -> list[str] | None:
        """Of the variables that calls on this course change."""
        changed = first.differences(start)
        # The file does keep buffers, and tensors that are changed in place. So all trials start from these.
        self._kept = [(one, name, one._buffers.get(name)) for one, name in self._changes.buffers]
        expected = functools.cache(lambda course: self._try(start, {}, course))
        if expected(course) is None:
            return None

        def upsets(state: _State, changes: dict[str, Any]) -> Course | None:
            """The course of a call that gives other results from this state."""
            for one in self._courses:
                result = self._try(state, {name: _copied(x) for name, x in changes.items()}, one)
                has_read = self._has_read or self._changes.deciding
                if result is not None and expected(one) is not None and not same(result, expected(one)):
                    return one
                if not has_read:
                    break
            return None

        is_the_same = same(self._try(first, {}, course), expected(course))
        second, may_differ = _State(self._module), self._has_read or self._changes.deciding
        if later := (may_differ and upsets(first, {})) if is_the_same else course:
            if not same(self._try(start, {}, later), expected(later)):  # it differs for some other reason
                return None
            result = self._try(first, {}, later)
            undone = {name: _copied(start.values.get(name)) for name in changed[:NAMES_TRIED]}
            found = [name for name, x in undone.items() if not same(self._try(first, {name: x}, later), result)]
            return found or changed or start.differences(first)
        moving = second.differences(first)
        in_place = {name: first.values[name] for name in moving if _is_written_in_place(start, first, name)}
        moving = [name for name in moving if name not in in_place]
        moving = [name for name in moving if not _is_kept(second.places[name], self._kept)]
        pairs = {name: (first.values.get(name), second.values[name]) for name in moving}
        counts = any(map(_is_number, leaves_of([new for _, new in pairs.values()])))
        ages = [0, *AGES] if counts else [0] if moving else []
        for calls in itertools.islice(ages, MOST_AGES):  # it grows on the way
            turns: list[int] = []
            if upsets(second, in_place | {name: _aged(*pair, calls, turns) for name, pair in pairs.items()}):
                alone = ({name: _aged(*pairs[name], calls, [])} for name in moving[:NAMES_TRIED])
                return [name for change in alone if upsets(second, in_place | change) for name in change] or moving
            ages += [age for age in dict.fromkeys(calls + turn for turn in turns) if age not in ages]
        return []

    def _try(self, state: _State, changes: dict[str, Any], course: Course) -> list[Any] | None:
        state.restore(changes)
        for owner, name, tensor in self._kept:
            owner._buffers[name] = tensor
        replace_tensors(self._module, torch.clone, parameters=False)
        return self._call(self._inputs, course)

    def _call(self, arguments: Arguments, course: Course) -> list[Any] | None:
        with Steering(self._changes.deciding, course.seed) as steering:
            result = eager_call(self._module, course.inputs(arguments, self._earlier), self._generators)
        self._has_read = steering.has_read
        return result


def eager_call(module: nn.Module, arguments: Arguments, generators: Mapping[Draws, Any]) -> list[Any] | None:
    """The results, or None if the model raises. All calls get the same random draws."""
    leaves, spec = pytrees.flatten(arguments)
    args, kwargs = pytrees.unflatten(tree_map_only(Tensor, lambda x: x.detach().clone(), leaves), spec)
    for generator, state in generators.items():
        generator.write(state)
    torch.default_generator.manual_seed(0)
    try:
        return tree_map_only(Tensor, torch.clone, pytrees.flatten(module(*args, **kwargs))[0])
    except Exception:  # it is the model's own, about inputs or a state that we made up
        return None


def _is_written_in_place(start: _State, first: _State, name: str) -> bool:
    """Whether the variable holds the same tensors after a call as before, whatever is in them."""
    old, new = (list(leaves_of(state.values.get(name))) for state in (start, first))
    kept = len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True))
    return kept and any(isinstance(x, Tensor) for x in new)


def _is_kept(place: tuple[Slots, Any], kept: list[tuple[nn.Module, str, Any]]) -> bool:
    return any(place[0].thing is owner._buffers and place[1] == name for owner, name, _ in kept)


def varied(example: Arguments, seed: int) -> Arguments:
    """Other inputs of the example's kind, as one of zeros would hide what a call leaves behind."""
    generator = torch.Generator().manual_seed(seed)

    def moved(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.numel():
            return x
        noise = torch.rand(x.shape, generator=generator, dtype=torch.float32)
        if x.is_floating_point() or x.is_complex():
            return (x + noise * (x.abs().nan_to_num(0, 0).max().item() or 1)).to(x.dtype)
        low, high = int(x.long().min()), int(x.long().max())
        return (low + noise * (max(high, 1) + 1 - low)).floor().to(x.dtype)

    leaves, spec = pytrees.flatten(example)
    return pytrees.unflatten(list(map(moved, leaves)), spec)


def _copied(value: Any) -> Any:
    if type(value) in _SEQUENCES:
        return _like(value, list(map(_copied, value)))
    return value.copy() if type(value) is set else value


def _like(sequence: Any, items: list[Any]) -> Any:
    if isinstance(sequence, collections.deque):
        return collections.deque(items, sequence.maxlen)
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)


def same(a: Any, b: Any) -> bool:
    """Dicts and helper objects count as the same, as each of their entries is a variable of its own."""
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if (a.shape, a.dtype, a.layout) != (b.shape, b.dtype, b.layout):
            return False
        if a.layout != torch.strided or a.is_quantized or a.is_meta or not a.numel() or torch.equal(a, b):
            return True
        return a.is_floating_point() and torch.allclose(a, b, 1e-5, 1e-6 * a.abs().nan_to_num(0, 0).max().item(), True)
    if isinstance(a, _SEQUENCES) and isinstance(b, _SEQUENCES):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, Real | str | bytes | set | enum.Enum) and isinstance(b, Real | str | bytes | set | enum.Enum):
        return bool(a == b or (a != a and b != b))
    return type(a) is type(b)


def _is_number(x: Any) -> bool:
    return isinstance(x, Real) and not isinstance(x, bool)


def _aged(old: Any, new: Any, calls: int, turns: list[int]) -> Any:
    """A number counts on by `calls`, a tensor gets other values, what grows is drawn out, what shrinks is gone."""
    if isinstance(new, Tensor) and new.layout == torch.strided and not new.is_quantized:
        if isinstance(old, Tensor) and old.ndim == new.ndim and 0 < old.numel() < new.numel():
            times = max(min(LONGEST_QUEUE, MOST_ELEMENTS // new.numel()), 1)
            axis = next(axis for axis in range(new.ndim) if new.shape[axis] > old.shape[axis])
            new = torch.cat([new] * times, axis)
        if not new.is_floating_point():
            return ~new if new.dtype == torch.bool else new + 1
        return new + torch.rand_like(new) + 1
    if _is_number(new):
        step = new - old if _is_number(old) else 0
        return watched(new + step * calls, step, turns)
    if type(new) is dict:
        return {key: _aged(old.get(key) if type(old) is dict else None, x, calls, turns) for key, x in new.items()}
    if type(new) not in _SEQUENCES and not hasattr(new, "_make"):
        return new
    olds = list(old) if isinstance(old, _SEQUENCES) else []
    items = [
        _aged(a, b, calls, turns) for a, b in zip(itertools.chain(olds, itertools.repeat(None)), new, strict=False)
    ]
    for a, b, item in zip(olds, new, list(items), strict=False):
        if isinstance(b, Tensor) and not isinstance(a, Tensor):  # a ring, whose other blanks will be filled too
            items = [item if x is a else aged for x, aged in zip(new, items, strict=True)]
    if added := items[len(olds) :] if olds else []:
        elements = sum(x.numel() if isinstance(x, Tensor) else 1 for x in leaves_of(added))
        items += added * min(LONGEST_QUEUE, MOST_ELEMENTS // max(elements, 1))
    return _like(new, [] if len(new) < len(olds) else items)
