"""Every place in which a module's `forward` can keep something for its next call.

The search follows data from the module, and code by name: a method, a global or a helper's attribute is entered only if
code that has been reached mentions it. So it stays small beside a large library, and keeps out of a data set.
"""

import argparse
import collections
import dis
import enum
import functools
import gc
import operator
import pickle
import random
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from torch2tfl.pytorch.locations import PLUMBING

Generator = random.Random | np.random.RandomState | np.random.Generator
LONGEST = 10_000  # the items of a longer container are not entered
SMALL_ARRAY, LARGEST_ARRAY = 256, 2**22  # elements: a NumPy array is copied, and each of a small one is a variable

_ATOMS = {type(None), bool, int, float, str, bytes}
_ENTRIES = "forward train eval __call__ __getattr__ __getitem__ __setitem__ __enter__ __exit__ __iter__ __next__"
_CACHED = type(functools.cache(len))
_MISSING = object()


class Owner(enum.IntEnum):
    MODULE = 0
    USER = 1  # it is reached through the user's code: a global, a closure or a class
    LIBRARY = 2  # likewise through an installed package's, whose own bookkeeping is none of our business


class Holder:
    """Something that can change. `name` says how the user would spell it."""

    def __init__(self, thing: Any, name: str, owner: Owner) -> None:
        self.thing, self.name, self.owner = thing, name, owner

    def read(self) -> Any:
        """A shallow copy of its contents."""
        raise NotImplementedError

    def write(self, contents: Any) -> None:
        raise NotImplementedError

    def holds(self, contents: Any) -> bool:
        now = self.read()
        return len(now) == len(contents) and all(a is b for a, b in zip(now, contents, strict=True))


class Items(Holder):
    """A list, a deque or a set."""

    def read(self) -> list[Any]:
        return list(self.thing)

    def write(self, contents: list[Any]) -> None:
        self.thing.clear()
        (self.thing.update if isinstance(self.thing, set) else self.thing.extend)(contents)


class Slots(Holder):
    """Values by key."""

    def holds(self, contents: dict[Any, Any]) -> bool:
        now = self.read()
        return len(now) == len(contents) and all(contents.get(key, _MISSING) is x for key, x in now.items())

    def name_of(self, key: Any) -> str:
        return f"{self.name}.{key}".lstrip(".")


class Entries(Slots):
    """A dict. A subclass's own methods may forbid changes, so they are passed by."""

    def read(self) -> dict[Any, Any]:
        return dict(self._base.items(self.thing)) if self.thing else {}

    def holds(self, contents: dict[Any, Any]) -> bool:
        if (
            type(self.thing) is dict
            and len(self.thing) == len(contents)
            and all(map(operator.is_, self.thing, contents))
        ):
            return all(map(operator.is_, self.thing.values(), contents.values()))
        return super().holds(contents)

    def write(self, contents: dict[Any, Any]) -> None:
        self._base.clear(self.thing)
        for key, value in contents.items():
            self._base.__setitem__(self.thing, key, value)

    def name_of(self, key: Any) -> str:
        if self.name.endswith(("._buffers", "._parameters", "._modules")):
            return f"{self.name.rpartition('.')[0]}.{key}"
        return f"{self.name}[{key!r}]" if type(key) in _ATOMS else f"{self.name}[{hash(key)}]"

    @property
    def _base(self) -> Any:
        return collections.OrderedDict if isinstance(self.thing, collections.OrderedDict) else dict


class Variables(Entries):
    """An object's `__dict__`."""

    name_of = Slots.name_of


class Globals(Slots):
    """Those of a Python module's variables that have one of these names."""

    def __init__(self, thing: dict[str, Any], name: str, owner: Owner, keys: Collection[str]) -> None:
        super().__init__(thing, name, owner)
        self._keys = keys

    def read(self) -> dict[str, Any]:
        found = self.thing.copy().items()
        return {key: x for key, x in found if key in self._keys and not isinstance(x, ModuleType | type | FunctionType)}

    def write(self, contents: dict[str, Any]) -> None:
        for key in self.read().keys() - contents.keys():
            del self.thing[key]
        self.thing.update(contents)


class Attributes(Slots):
    """Some attributes of a class, or of an object that has them outside a `__dict__`."""

    def __init__(self, thing: Any, name: str, owner: Owner, keys: Collection[str]) -> None:
        super().__init__(thing, name, owner)
        self._keys = keys

    def read(self) -> dict[str, Any]:
        if isinstance(self.thing, type):
            return {key: x for key, x in vars(self.thing).items() if key in self._keys}
        return {key: x for key in self._keys if (x := getattr(self.thing, key, _MISSING)) is not _MISSING}

    def write(self, contents: dict[str, Any]) -> None:
        now, kind = self.read(), type if isinstance(self.thing, type) else object
        for key in now.keys() - contents.keys():
            kind.__delattr__(self.thing, key)
        for key, value in contents.items():
            if now.get(key, _MISSING) is not value:
                kind.__setattr__(self.thing, key, value)


class Cell(Slots):
    """A variable of a closure."""

    def read(self) -> dict[str, Any]:
        try:
            return {self.name: self.thing.cell_contents}
        except ValueError:  # it has no value yet
            return {}

    def write(self, contents: dict[str, Any]) -> None:
        if contents:
            self.thing.cell_contents = contents[self.name]
        else:
            del self.thing.cell_contents

    def name_of(self, key: Any) -> str:
        return self.name


class Elements(Slots):
    """A small NumPy array of numbers."""

    def read(self) -> dict[int, Any]:
        return dict(enumerate(self.thing.ravel().tolist()))

    def write(self, contents: dict[int, Any]) -> None:
        self.thing.flat = list(contents.values())

    def holds(self, contents: dict[int, Any]) -> bool:
        return np.array_equal(self.thing.ravel(), list(contents.values()), equal_nan=True)

    def name_of(self, key: Any) -> str:
        return f"{self.name}.flat[{key}]"


class WholeArray(Slots):
    """A larger one, as one variable."""

    def read(self) -> dict[str, Any]:
        return {self.name: self.thing.copy()}

    def write(self, contents: dict[str, Any]) -> None:
        self.thing[...] = contents[self.name]

    def holds(self, contents: dict[str, Any]) -> bool:
        return np.array_equal(self.thing, contents[self.name], equal_nan=True)

    def name_of(self, key: Any) -> str:
        return self.name


class Progress(Holder):
    """How far an iterator has come, as far as it shows that. It cannot be put back."""

    def read(self) -> Any:
        if frame := getattr(self.thing, "gi_frame", None):
            return frame.f_lasti, [x if type(x) in _ATOMS else id(x) for x in frame.f_locals.values()]
        parts = [self.thing, *gc.get_referents(self.thing)]  # those of a `cycle` are its source and what that gave
        return repr(self.thing), [operator.length_hint(x) for x in parts if isinstance(x, Iterator | list)]

    def write(self, contents: Any) -> None:
        pass

    def holds(self, contents: Any) -> bool:
        return bool(self.read() == contents)


class Draws(Holder):
    """A random generator of Python's or NumPy's."""

    def read(self) -> Any:
        if isinstance(self.thing, np.random.Generator):
            return self.thing.bit_generator.state
        return self.thing.get_state(legacy=False) if hasattr(self.thing, "get_state") else self.thing.getstate()

    def write(self, contents: Any) -> None:
        if isinstance(self.thing, np.random.Generator):
            self.thing.bit_generator.state = contents
        else:
            (self.thing.set_state if hasattr(self.thing, "set_state") else self.thing.setstate)(contents)

    def holds(self, contents: Any) -> bool:
        return pickle.dumps(self.read()) == pickle.dumps(contents)  # NumPy's states hold arrays


class FunctionCache(Holder):
    """That of `functools.lru_cache`. Its entries cannot be taken out one by one."""

    def read(self) -> list[Any]:
        """The tensors among its keys and results."""
        return [x for x in leaves_of(gc.get_referents(self.thing)) if isinstance(x, torch.Tensor)]

    def write(self, contents: list[Any]) -> None:
        self.thing.cache_clear()


def leaves_of(thing: Any, depth: int = 4) -> Iterator[Any]:
    """What lies in nested containers and the attributes of helper objects."""
    kind = type(thing)
    if depth and issubclass(kind, dict | list | collections.deque | set | tuple):
        for item in list(dict.values(thing) if issubclass(kind, dict) else thing):
            yield from leaves_of(item, depth - 1)
    elif depth and has_dict(kind) and is_helper(kind):
        yield from leaves_of(object.__getattribute__(thing, "__dict__"), depth)
    else:
        yield thing


def holders_of(module: torch.nn.Module) -> list[Holder]:
    return _Search(module).found


class _Search:
    def __init__(self, module: torch.nn.Module) -> None:
        self.found: list[Holder] = [Draws(one, one.__name__, Owner.MODULE) for one in (random, np.random)]
        self._names = set(_ENTRIES.split())
        self._waiting: dict[str, list[tuple[Any, str, Owner]]] = {}  # by the name that no code has mentioned yet
        self._queue = collections.deque(
            (one, f"self.{path}".rstrip("."), Owner.MODULE) for path, one in module.named_modules()
        )
        seen: dict[int, Any] = {}
        while self._queue:
            thing, name, owner = self._queue.popleft()
            if id(thing) not in seen:
                seen[id(thing)] = thing
                self._enter(thing, name, owner)

    def _follow(self, thing: Any, name: str, owner: Owner, if_mentioned: str = "") -> None:
        if type(thing) in _ATOMS:
            return
        if not if_mentioned or if_mentioned in self._names:
            self._queue.append((thing, name, owner))
        else:
            self._waiting.setdefault(if_mentioned, []).append((thing, name, owner))

    def _hold(self, holder: Slots, by_name: bool) -> None:
        self.found.append(holder)
        if len(contents := holder.read()) <= LONGEST:
            for key, value in contents.items():
                self._follow(value, holder.name_of(key), holder.owner, str(key) if by_name else "")

    def _enter(self, thing: Any, name: str, owner: Owner) -> None:
        kind = type(thing)  # `isinstance` would run a proxy's own code
        if issubclass(kind, dict):
            self._hold(Entries(thing, name, owner), by_name=False)
        elif issubclass(kind, list | collections.deque | set | tuple):
            self.found += [] if issubclass(kind, tuple) else [Items(thing, name, owner)]
            for position, item in enumerate(thing if len(thing) <= LONGEST else ()):
                self._follow(item, f"{name}[{position}]", owner)
        elif issubclass(kind, torch.nn.Module):
            self.found.append(Variables(vars(thing), name, owner))
            for key, value in vars(thing).items():
                is_data = isinstance(value, dict | list | collections.deque | set | tuple) or callable(value)
                self._follow(value, f"{name}.{key}", owner, "" if is_data else key)
            self._follow(kind, "", owner)
        elif issubclass(kind, Generator) and kind is not random.SystemRandom:
            self.found.append(Draws(thing, name, owner))
        elif kind is np.ndarray:
            if thing.size <= LARGEST_ARRAY and thing.dtype.kind in "biuf" and thing.flags.writeable:
                self.found.append((Elements if thing.size <= SMALL_ARRAY else WholeArray)(thing, name, owner))
        elif issubclass(kind, Iterator) and kind.__module__ in ("builtins", "itertools"):
            self.found.append(Progress(thing, name, owner))
        elif kind is FunctionType:
            self._enter_function(thing, owner)
        elif kind is _CACHED:
            self.found.append(FunctionCache(thing, name, owner))
            self._follow(thing.__wrapped__, name, owner)
        elif parts := _WRAPPERS.get(kind):
            for part in parts:
                self._follow(getattr(thing, part), name, owner)
        elif issubclass(kind, type | ModuleType):
            self._enter_namespace(thing, owner)
        elif is_helper(kind):
            self._enter_helper(thing, name, owner)

    def _enter_helper(self, thing: Any, name: str, owner: Owner) -> None:
        kind = type(thing)
        if has_dict(kind):
            self._hold(Variables(object.__getattribute__(thing, "__dict__"), name, owner), by_name=True)
        if slots := [key for base in kind.__mro__ if "__slots__" in vars(base) for key in _slots_of(base)]:
            self._hold(Attributes(thing, name, owner, slots), by_name=True)
        self._follow(kind, "", owner)

    def _enter_namespace(self, thing: Any, owner: Owner) -> None:
        is_class = isinstance(thing, type)
        if (own := _owner_of(thing.__module__ if is_class else thing.__name__)) is None:
            return
        if is_class:
            self.found.append(Attributes(thing, thing.__name__, own, self._names))
        else:
            self.found.append(Globals(vars(thing), thing.__name__, own, self._names))
        for key, value in list(vars(thing).items()):
            if key != "__init__":  # it mentions everything, and has run already
                self._follow(value, f"{thing.__name__}.{key}", own, key)
        for base in thing.__mro__[1:] if is_class else ():
            self._follow(base, "", owner)

    def _enter_function(self, function: FunctionType, owner: Owner) -> None:
        self._follow(vars(function).get("__wrapped__"), "", owner)
        if (own := _owner_of(function.__globals__.get("__name__"))) is None:
            return
        mentioned, assigned = _names_in(function.__code__)
        for name in mentioned - self._names:
            self._queue.extend(self._waiting.pop(name, ()))
        self._names |= mentioned
        self.found += [Globals(function.__globals__, "", own, assigned)] if assigned else []
        for name in sorted(mentioned & function.__globals__.keys()):
            self._follow(function.__globals__[name], name, own)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._hold(Cell(cell, name, own), by_name=False)
        self._hold(Variables(vars(function), function.__name__, own), by_name=True)
        self._hold(Attributes(function, function.__name__, own, ("__defaults__", "__kwdefaults__")), by_name=False)


_RECORDS = (SimpleNamespace, argparse.Namespace)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
}


def has_dict(kind: type) -> bool:
    """An extension's class may keep a dict that it does not show, as cffi's libraries do."""
    return bool(kind.__dictoffset__) and any("__dict__" in vars(base) for base in kind.__mro__)


def is_helper(kind: type) -> bool:
    if issubclass(kind, torch.Tensor | torch.nn.Module | type | ModuleType | enum.Enum):
        return False
    return kind in _RECORDS or _owner_of(kind.__module__) is not None


def _slots_of(kind: type) -> Iterator[str]:
    return (key for key, value in vars(kind).items() if isinstance(value, MemberDescriptorType))


def _owner_of(module_name: object) -> Owner | None:
    """None for Python's and PyTorch's own code, and ours."""
    package = str(module_name).partition(".")[0]
    file = str(vars(sys.modules[package]).get("__file__")) if package in sys.modules else ""
    is_standard = package in sys.stdlib_module_names and (file in ("", "None") or file.startswith(sys.base_prefix))
    if is_standard or package in PLUMBING:
        return None
    return Owner.LIBRARY if "site-packages" in file or "dist-packages" in file else Owner.USER


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All that the code mentions, in strings too; and the globals that it assigns."""
    mentioned = {*code.co_names, *(one for one in code.co_consts if isinstance(one, str) and one.isidentifier())}
    assigned: set[str] = set()
    if dis.opmap["STORE_GLOBAL"] in code.co_code[::2]:
        assigned = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL"}
    inner = [_names_in(one) for one in code.co_consts if isinstance(one, CodeType)]
    return frozenset(mentioned.union(*(a for a, _ in inner))), frozenset(assigned.union(*(b for _, b in inner)))
