"""Tensors that `forward` keeps in plain attributes, and in the containers there, as buffers for the time of an export.

Eager calls show which variables go on changing and reach a result. One that starts in another form than it keeps,
such as None, starts as zeros, provided that calls from there give the same results and leave the same state.
Otherwise a further buffer says whether there has been a call, and the first goes its own way.
"""

import collections
import contextlib
import copy
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torch2tfl.capture.dependence import Dependence
from torch2tfl.capture.exportable import Arguments
from torch2tfl.capture.python_state import eager_call, same, varied
from torch2tfl.pytorch import Snapshot, in_eval_mode, pytrees, replace_tensors
from torch2tfl.pytorch.forward_monitor import Changes
from torch2tfl.pytorch.holders import LONGEST, Draws, Owner, Slots, Variables, leaves_of

LONGEST_FILLED = 32  # a deque that starts empty is watched until it is full, if it is no longer than this
SCALES = (1, -1, 100, 0.01)  # of the inputs on which a start from zeros is tried

_Place = tuple[int, Any]  # a holder's object by its id, and a key
_Flat = tuple[list[Any], pytrees.Spec]

_MISSING = object()
_STARTED = "has_been_called"
_LEAF = pytrees.flatten(None)[1]
_BOOKKEEPING = {*vars(nn.Module()), "_flat_weights"}


@dataclass(frozen=True)
class Variable:
    holder: Slots
    key: Any
    leaves: list[Any]  # as the first call finds them
    spec: pytrees.Spec
    unset: _Flat | None = None  # what the first call finds instead, if `leaves` cannot stand for that

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)

    @property
    def place(self) -> _Place:
        return id(self.holder.thing), self.key

    def fits(self, value: _Flat | None) -> bool:
        return _same_form(value, (self.leaves, self.spec))


class StateChangesForm(Exception):
    """A variable's shapes, dtypes or nesting after the call are not those before it."""


def find(module: nn.Module, example: Arguments, changes: Changes, constants: Sequence[Any]) -> list[Variable]:
    """The variables to keep, if any can be. `changes` and `constants` are those of an export that kept none."""
    with in_eval_mode(module, Owner.USER), warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        # An eager call shows only the way that it takes.
        memories = {x.untyped_storage().data_ptr() for x in constants if _is_dense(x)}
        read = {
            place
            for place, (leaves, _) in _values(Snapshot(module)).items()
            if any(_is_dense(x) and x.untyped_storage().data_ptr() in memories for x in leaves)
        }
        replace_tensors(module, torch.clone, parameters=True)
        return _Search(module, example, changes).variables(read)


@contextlib.contextmanager
def as_buffers(module: nn.Module, variables: Sequence[Variable]) -> Iterator[None]:
    """Inside, each call of the module takes the variables from buffers of its own, and leaves them there."""
    if not variables:
        yield
        return
    names = _buffer_names(module, variables)
    buffers = {
        name: one.leaves[at].clone() for one, own in zip(variables, names, strict=True) for at, name in own.items()
    }
    if any(one.unset for one in variables):
        buffers[_STARTED] = torch.zeros(())
    call = module._call_impl
    calling: list[bool] = []

    def with_state(*args: Any, **kwargs: Any) -> Any:
        if calling:  # a module may call itself
            return call(*args, **kwargs)
        before = [_get(one.holder, one.key) for one in variables]
        _fill(module, variables, names)
        calling.append(True)
        try:
            result = call(*args, **kwargs)
            for one, own in zip(variables, names, strict=True):
                leaves, spec = pytrees.flatten(_get(one.holder, one.key))
                if not one.fits((leaves, spec)):
                    raise StateChangesForm(one.name)
                module._buffers.update({name: leaves[at] for at, name in own.items()})
            if _STARTED in buffers:
                module._buffers[_STARTED] = torch.ones(())
            return result
        finally:
            calling.clear()
            for one, value in zip(variables, before, strict=True):
                _set(one.holder, one.key, value)

    module._buffers.update(buffers)
    vars(module)["_call_impl"] = with_state
    try:
        yield
    finally:
        vars(module).pop("_call_impl", None)
        for name in buffers:
            module._buffers.pop(name, None)


def _fill(module: nn.Module, variables: Sequence[Variable], names: Sequence[dict[int, str]]) -> None:
    has_started = not any(one.unset for one in variables) or bool(module._buffers[_STARTED])
    for one, own in zip(variables, names, strict=True):
        if has_started or not one.unset:
            leaves = [module._buffers[own[at]] if at in own else leaf for at, leaf in enumerate(one.leaves)]
            _set(one.holder, one.key, pytrees.unflatten(leaves, one.spec))
        else:
            _set(one.holder, one.key, pytrees.unflatten(list(map(_copied, one.unset[0])), one.unset[1]))


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    return copy.copy(leaf) if isinstance(leaf, list | dict | collections.deque) else leaf


class _Search:
    def __init__(self, module: nn.Module, example: Arguments, changes: Changes) -> None:
        self._module, self._example = module, example
        self._start = Snapshot(module, Owner.USER)
        self._holders = {id(one.thing): one for one in self._start.contents if isinstance(one, Slots)}
        self._followed = {(id(owner._buffers), name) for owner, name in changes.buffers}
        self._stored = changes.stored
        self._generators = {one: x for one, x in self._start.contents.items() if isinstance(one, Draws)}
        self._first = _values(self._start)
        queues = (one.thing for one in self._start.contents if isinstance(one.thing, collections.deque))
        self._settling = max([1, *(x.maxlen - len(x) for x in queues if x.maxlen and x.maxlen <= LONGEST_FILLED)])

    def variables(self, read: set[_Place]) -> list[Variable]:
        for self._vary in (True, False):
            self._restart()
            if all(self._call(step) is not None for step in range(self._settling)):
                break
        else:
            return []
        old = self._now()
        versions = {id(x): x._version for leaves, _ in old.values() for x in leaves if _has_version(x)}
        dependence, arguments = Dependence(), self._arguments(self._settling)
        for place, (leaves, _) in old.items():
            dependence.mark(leaves, place)
        with dependence:
            result = eager_call(self._module, arguments, self._generators)
        if result is None:
            return []
        new, moving, flags, set_once = self._now(), [], [], []
        for place, (leaves, spec) in old.items():
            if place in self._followed or place not in new or not _same_form(new[place], old[place]):
                continue
            first = self._first.get(place)
            if [type(x) for x in leaves] == [bool] and first and first[0][0] is not leaves[0]:
                flags.append(Variable(self._holders[place[0]], place[1], leaves, spec))
            elif not self._stays(place) and (
                self._moves(place, old[place], new[place], versions)
                or (place in read and self._was_stored(place) and _same_form(first, old[place]))
            ):
                moving.append(Variable(self._holders[place[0]], place[1], _start(first, old[place]), spec))
            elif place in self._stored and not self._stays(place) and not _same_form(first, old[place]):
                set_once.append(Variable(self._holders[place[0]], place[1], _start(None, old[place]), spec))
        live = set(dependence.marks([*result, *self._module.buffers()]))
        live |= set() if dependence.is_complete else dependence.read | read
        for _ in moving:  # one may hand its value on to another
            live = live.union(*(dependence.marks(new[one.place][0]) for one in moving if one.place in live))
        moving = [one for one in moving if one.place in live]
        insides = tuple(one.name + mark for one in moving for mark in ".[")
        moving = [one for one in moving if not one.name.startswith(insides)]
        # A flag may say whether the state has been set up.
        set_once = [one for one in set_once if one.place in live]
        candidates = [moving + flags, [self._with_own_start(one) for one in moving + flags + set_once]]
        if not dependence.is_complete:  # a few calls cannot show that zeros lead to the same decisions
            candidates.reverse()
        candidates += [moving] if flags else []
        return next((one for one in candidates if moving and self._is_faithful(one)), [])

    def _with_own_start(self, variable: Variable) -> Variable:
        first = self._first.get(variable.place, ([_MISSING], _LEAF))
        return variable if variable.fits(first) else replace(variable, unset=first)

    def _was_stored(self, place: _Place) -> bool:
        """Whether the export put tensors in the variable or its list, on a way that eager calls may not take."""
        return place in self._stored or (id(_get(self._holders[place[0]], place[1])), None) in self._stored

    def _stays(self, place: _Place) -> bool:
        """Whether it is a dict or an object that the module has had from the start. Their entries are the variables."""
        value = _get(self._holders[place[0]], place[1])
        return id(value if isinstance(value, dict) else getattr(value, "__dict__", None)) in self._holders

    def _moves(self, place: _Place, old: _Flat, new: _Flat, versions: dict[int, int]) -> bool:
        """Writes to a tensor that the module had from the start are followed already."""
        if any(isinstance(a, Tensor) and a is not b for a, b in zip(old[0], new[0], strict=True)):
            return True
        own = set(map(id, self._restarted.get(place, ([], None))[0]))
        return any(_has_version(x) and x._version != versions[id(x)] and id(x) not in own for x in new[0])

    def _is_faithful(self, variables: list[Variable]) -> bool:
        """Whether calls that keep the variables in buffers do what the module's own do."""
        is_exact = all(one.fits(self._first.get(one.place)) for one in variables)
        names, tried = _buffer_names(self._module, variables), False
        for scale in SCALES[:1] if is_exact else SCALES:
            self._restart()
            results = [self._call(step, scale) for step in range(self._settling + 1)]
            if any(result is None for result in results):
                continue
            now = self._now()
            if not all(one.fits(now.get(one.place)) for one in variables):
                return False
            state = [x for one in variables for x in now[one.place][0] if isinstance(x, Tensor)]
            self._restart()
            with as_buffers(self._module, variables):
                ours = [self._call(step, scale) for step in range(self._settling + 1)]
                kept = [self._module._buffers[name] for own in names for name in own.values()]
            if not (tried := same(ours, results) and same(kept, state)):
                return False
        return tried

    def _restart(self) -> None:
        self._start.restore()
        replace_tensors(self._module, torch.clone, parameters=False, holders=self._start.contents)
        self._restarted = self._now()

    def _now(self) -> dict[_Place, _Flat]:
        return _values(Snapshot(self._module, holders=self._start.contents))

    def _call(self, step: int, scale: float = 1) -> list[Any] | None:
        return eager_call(self._module, self._arguments(step, scale), self._generators)

    def _arguments(self, step: int, scale: float = 1) -> Arguments:
        leaves, spec = pytrees.flatten(varied(self._example, step) if self._vary else self._example)
        leaves = [x * scale if isinstance(x, Tensor) and x.is_floating_point() else x for x in leaves]
        return pytrees.unflatten(leaves, spec)


def _values(snapshot: Snapshot) -> dict[_Place, _Flat]:
    """Each of the module's variables, flattened."""
    return {
        (id(holder.thing), key): _flat(value)
        for holder, contents in snapshot.contents.items()
        if isinstance(holder, Slots) and holder.owner == Owner.MODULE and len(contents) <= LONGEST
        for key, value in contents.items()
        if not (isinstance(holder, Variables) and key in _BOOKKEEPING)
    }


def _flat(value: Any) -> _Flat:
    try:
        return pytrees.flatten(value) if any(map(_is_dense, leaves_of(value))) else ([value], _LEAF)
    except RecursionError:  # it holds itself
        return [value], _LEAF


def _same_form(a: _Flat | None, b: _Flat) -> bool:
    def alike(x: Any, y: Any) -> bool:
        if _is_dense(x) and _is_dense(y):
            return bool(x.dtype == y.dtype and x.shape == y.shape)
        return x is y or (type(x) is type(y) and type(x) in (int, float, str) and x == y)

    return a is not None and a[1] == b[1] and all(map(alike, a[0], b[0]))


def _start(first: _Flat | None, settled: _Flat) -> list[Any]:
    """The first value in the form that the variable settles on."""

    def leaf(start: Any, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        zeros = torch.zeros(like.shape, dtype=like.dtype)
        with contextlib.suppress(RuntimeError):  # it does not broadcast
            return zeros.copy_(torch.as_tensor(start)) if isinstance(start, Tensor | int | float) else zeros
        return zeros

    return list(map(leaf, first[0] if first and first[1] == settled[1] else itertools.repeat(None), settled[0]))


def _buffer_names(module: nn.Module, variables: Sequence[Variable]) -> list[dict[int, str]]:
    """For each variable, by the position of each tensor among its leaves."""
    taken, found = set(dir(module)), []
    for one in variables:
        stem, names = re.sub(r"\W+", "_", one.name.removeprefix("self.")).strip("_"), {}
        for at in (at for at, leaf in enumerate(one.leaves) if isinstance(leaf, Tensor)):
            names[at] = next(name for n in itertools.count() if (name := f"{stem}_{n}") not in taken)
            taken.add(names[at])
        found.append(names)
    return found


def _get(holder: Slots, key: Any) -> Any:
    return holder.read().get(key, _MISSING)


def _set(holder: Slots, key: Any, value: Any) -> None:
    holder.write({name: x for name, x in (holder.read() | {key: value}).items() if x is not _MISSING})


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided


def _has_version(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_inference()
