"""The Python values that a run holds at some place: recorded, so that two ways can be compared, and replaced."""

import collections
import copy
import enum
import gc
import inspect
import operator
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from torch2tfl.pytorch.decisions.bytecode import flow_of
from torch2tfl.pytorch.forward_monitor import is_derived
from torch2tfl.pytorch.holders import Holder, Items, Slots, has_dict, is_helper
from torch2tfl.pytorch.module_state import Snapshot

FOREIGN_DEPTH = 3  # how far objects of Python's and PyTorch's own classes are looked into

_LEAVES = (Tensor, int, float, SymInt, SymFloat, SymBool)
_PLAIN = (type(None), str, bytes, complex, range, enum.Enum, np.generic, np.dtype, torch.dtype, torch.device)
_UNIQUE = (type, ModuleType, CodeType, torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.ScriptObject)

Position = tuple[Hashable, int]  # a variable, and which of its leaves


@dataclass
class Variable:
    """`leaves` are the tensors and numbers that could be replaced, and `structure` is all else."""

    structure: list[Any] = field(default_factory=list)
    leaves: list[Any] = field(default_factory=list)


class Variables:
    """Of a module that was as `start` has it when the run began. `record` makes what is kept of a leaf."""

    def __init__(self, start: Snapshot, record: Callable[[Any], Any], hidden: Any) -> None:
        self._start, self._record, self._hidden = start, record, hidden
        self._holders = {id(holder.thing) for holder in start.contents}

    def at(
        self, frames: list[FrameType], names: dict[str, Any], new: Mapping[Position, Any], counter: Any = None
    ) -> dict[Hashable, Variable]:
        """All that the rest of the run can read, with `new` leaves put in. With any, the record may be incomplete.

        `names` is the last frame's `f_locals`. Python copies it back when that frame's trace function returns, unless
        it has been asked for again. `counter` is the iterator of a `for`, which no name holds.
        """
        walk, (*callers, frame) = _Walk(self._holders, self._record, new), frames
        known = [*((one, one.f_locals) for one in callers), (frame, names)]
        walk.compared = [own.get(name) for one, own in known for name in flow_of(one.f_code).compared]
        for name in sorted(flow_of(frame.f_code).live[frame.f_lasti] & names.keys()):
            if (value := walk.variable(name, names[name])) is not names[name]:
                names[name] = value
        # A caller's variables are what they were at the decision, but what is in them may have changed.
        for depth, caller in enumerate(callers):
            walk.variable(depth, list(caller.f_locals.values()), is_unchanged=True)
        walk.variable("hidden state", (self._hidden, counter))
        # A replay reads no record, and comes by each join so far: it must not look through the whole model at each.
        if new and not any(isinstance(name, Holder) for name, _ in new):
            return walk.found
        changed = set(self._start.changed()) | {name for name, _ in new}
        for holder in filter(changed.__contains__, self._start.contents):
            if isinstance(holder, Slots | Items) and not is_derived(holder, self._start.contents[holder]):
                contents = walk.variable(holder, holder.read())
                if not holder.holds(contents):
                    holder.write(contents)
        return walk.found

    def of_result(self, result: Any, new: Mapping[Position, Any]) -> tuple[dict[Hashable, Variable], Any]:
        walk = _Walk(self._holders, self._record, new)
        return walk.found, walk.variable("the result", result)

    def untouched(self, name: Hashable) -> Variable | None:
        """A variable that only the other way has recorded."""
        if not isinstance(name, Holder):
            return None
        walk = _Walk(self._holders, self._record, {})
        walk.variable(name, copy.copy(self._start.contents[name]))
        return walk.found[name]


class _Walk:
    def __init__(self, holders: Collection[int], record: Callable[[Any], Any], new: Mapping[Position, Any]) -> None:
        self._holders, self._record, self._new = holders, record, new
        self._seen: dict[int, tuple[Any, Position]] = {}
        self.found: dict[Hashable, Variable] = {}
        self.compared: list[Any] = []  # by `is`, which a branch's result would fail

    def variable(self, name: Hashable, value: Any, is_unchanged: bool = False) -> Any:
        self._name = name
        self._variable = self.found[name] = Variable()
        if not is_unchanged:
            return self._visit(value, FOREIGN_DEPTH)
        for x in value:
            if isinstance(x, tuple):
                value += x
            elif not isinstance(x, _LEAVES + _PLAIN):
                self._visit(x, FOREIGN_DEPTH)
        return None

    def _visit(self, x: Any, depth: int, fixed: bool = False) -> Any:
        """What takes the place of `x`. Nothing can if it is `fixed`."""
        kind, note = type(x), self._variable.structure.append
        if issubclass(kind, _LEAVES) and not issubclass(kind, _PLAIN):
            if fixed:
                note(self._record(x))
                return x
            note([at for at, one in enumerate(self.compared) if x is one] if issubclass(kind, Tensor) else float)
            self._variable.leaves.append(self._record(x))
            return self._new.get((self._name, len(self._variable.leaves) - 1), x)
        if issubclass(kind, _PLAIN + _UNIQUE) or id(x) in self._holders or id(_attributes(x)) in self._holders:
            note((kind, x) if issubclass(kind, _PLAIN) else id(x))
        elif issubclass(kind, tuple | slice):
            old = [x.start, x.stop, x.step] if kind is slice else list(x)
            note((kind, len(old)))
            new = [self._visit(one, depth, fixed) for one in old]
            if not all(map(operator.is_, old, new)):
                return kind(*new) if kind is slice or hasattr(kind, "_make") else kind(new)
        elif id(x) in self._seen:
            note(self._seen[id(x)][1])
        else:
            self._seen[id(x)] = x, (self._name, len(self._variable.structure))
            note(kind)
            self._enter(x, depth)
        return x

    def _enter(self, x: Any, depth: int) -> None:
        kind, note = type(x), self._variable.structure.append
        if issubclass(kind, dict):
            note(dict.__len__(x))
            base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
            for key, old in list(base.items(x)):
                if type(key) is str and key == "_call_impl":  # it is ours, and leads to all that we have recorded
                    continue
                self._visit(key, depth, fixed=True)
                if (new := self._visit(old, depth)) is not old:
                    dict.__setitem__(x, key, new)
        elif issubclass(kind, list | collections.deque):
            note(len(x))
            for position, old in enumerate(list(x)):
                if (new := self._visit(old, depth)) is not old:
                    x[position] = new
        elif kind is CellType:
            for old in gc.get_referents(x):  # nothing, while it is empty
                x.cell_contents = self._visit(old, depth)
        elif kind is FunctionType:
            self._visit((x.__code__, x.__closure__, x.__defaults__, x.__kwdefaults__), depth, fixed=True)
        elif kind is np.ndarray:
            note((x.shape, x.dtype, hash(x.tobytes())))
        elif _attributes(x) is None or not _is_models(kind):
            self._enter_foreign(x, depth)
        if kind is not FunctionType and _is_models(kind):
            self._visit(_attributes(x), depth)

    def _enter_foreign(self, x: Any, depth: int) -> None:
        """Iterators, sets, context managers and the like, as far as they show themselves."""
        kind, note = type(x), self._variable.structure.append
        if kind.__module__ in ("builtins", "itertools"):
            note(x.gi_frame and x.gi_frame.f_lasti if inspect.isgenerator(x) else operator.length_hint(x))
        if kind is BuiltinFunctionType or not gc.is_tracked(x) or kind.__module__ == "itertools":
            note(repr(x).partition(" at 0x")[0])
        if depth or _is_models(kind):
            for part in gc.get_referents(x):
                self._visit(part, depth - (not _is_models(kind)), fixed=True)


def _attributes(x: Any) -> dict[str, Any] | None:
    return object.__getattribute__(x, "__dict__") if has_dict(type(x)) else None


def _is_models(kind: type) -> bool:
    """Whether an object of this class is the model's own data."""
    wraps_tensors = kind.__module__.startswith(("torch.distributions", "torch._numpy", "torch2tfl"))
    return wraps_tensors or issubclass(kind, torch.nn.Module) or is_helper(kind)
