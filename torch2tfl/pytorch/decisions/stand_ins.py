"""Python's own functions that insist on a plain number, made to pass on one that depends on the data.

`int(x.sum())` must return an int, whatever `x.__int__` does. So on such a line alone, `int` is one of these.
"""

import builtins
import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import CodeType, FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch2tfl.ir.sizes import is_symbolic
from torch2tfl.pytorch.decisions.bytecode import flow_of
from torch2tfl.pytorch.locations import in_model_code
from torch2tfl.pytorch.numpy_arrays import TracedArray

LONGEST_UNROLLED = 32  # of a `for` over a plain range with a `break`

_COUNTERS: ContextVar[dict[FrameType, dict[int, "Counter"]]] = ContextVar("counters")
_MATH = "sqrt exp log log2 log10 sin cos tan atan tanh isnan isinf isfinite"


def from_data(x: Any) -> bool:
    return is_symbolic(x) and bool(free_unbacked_symbols(x))


def replaceable_at(code: CodeType, line: int, globals_: Mapping[str, Any]) -> list[str]:
    """Those that the line uses."""
    flow = flow_of(code)
    steps = (step for offset, step in flow.instructions.items() if flow.lines[offset] == line)
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    own = {name: getattr(builtins, name, math) for name in STAND_INS if name in names}
    return [name for name, original in own.items() if globals_.get(name, original) is original]


def _number(x: Any) -> Any:
    x = x.item() if isinstance(x, Tensor | TracedArray) else x
    return torch.sym_ite(x, 1, 0) if isinstance(x, SymBool) else x


def _like(kind: type, call: Callable[..., Any], *others: type) -> Any:
    """It still serves in `isinstance`."""

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        def __instancecheck__(cls, x: Any) -> bool:
            return isinstance(x, (kind, *others))

    return Kind(kind.__name__, (), {})


def _conversion(kind: type, symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        numbers = list(map(_number, args))
        return symbolic(*numbers) if any(map(from_data, numbers)) else kind(*numbers, **kwargs)

    return convert


def _len(x: Any) -> Any:
    length = x.__len__() if isinstance(x, Tensor) else len(x)
    return length if from_data(length) else int(length)


class Counter:
    """An iterator over a range, whose position a rolled loop can carry."""

    def __init__(self, *bounds: Any) -> None:
        self.position, self.stop, self.step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]

    def __iter__(self) -> "Counter":
        return self

    def __next__(self) -> Any:
        if not (self.position < self.stop if self.step > 0 else self.position > self.stop):
            raise StopIteration
        number, self.position = self.position, self.position + self.step
        return number


class _Range:
    def __init__(self, *bounds: Any) -> None:
        self.bounds = bounds

    def __iter__(self) -> Iterator[Any]:
        counter, frame = Counter(*self.bounds), sys._getframe(1)
        if flow_of(frame.f_code).at(frame.f_lasti).opname == "GET_ITER":
            head = min(offset for offset in flow_of(frame.f_code).instructions if offset > frame.f_lasti)
            _COUNTERS.get().setdefault(frame, {})[head] = counter
        return counter


def _range(*bounds: Any) -> Any:
    """A long one that a `for` runs over may have to be rolled."""
    numbers, frame = list(map(_number, bounds)), sys._getframe(2)
    if any(map(from_data, numbers)):
        return _Range(*numbers)
    plain, flow = range(*numbers), flow_of(frame.f_code)
    following = next(step for offset, step in flow.instructions.items() if offset > frame.f_lasti)
    is_long = following.opname == "GET_ITER" and len(plain) > LONGEST_UNROLLED
    return _Range(plain.start, plain.stop, plain.step) if is_long else plain


@contextlib.contextmanager
def counting_into(counters: dict[FrameType, dict[int, Counter]]) -> Iterator[None]:
    token = _COUNTERS.set(counters)
    try:
        yield
    finally:
        _COUNTERS.reset(token)


def _function(name: str) -> Callable[..., Any]:
    return _conversion(getattr(math, name), lambda x: getattr(torch, name)(torch.scalar_tensor(x)).item())


STAND_INS = {
    "int": _like(int, _conversion(int, torch.sym_int), SymInt),
    "float": _like(float, _conversion(float, torch.sym_float), SymFloat),
    "range": _like(range, _range, _Range),
    "len": _len,
    "math": SimpleNamespace(**vars(math) | {name: _function(name) for name in _MATH.split()}),
}


@contextlib.contextmanager
def number_patches(text_of: Callable[[Any, str], str]) -> Iterator[None]:
    """Methods that can do the same without a stand-in."""
    iterate, hash_of = Tensor.__iter__, SymInt.__hash__

    def rows(x: Tensor) -> Iterator[Tensor]:
        return map(x.__getitem__, Counter(x.shape[0])) if x.ndim and from_data(x.shape[0]) else iterate(x)

    def as_key(n: SymInt) -> int:
        return hash(n.__index__()) if in_model_code(sys._getframe(1)) and from_data(n) else hash_of(n)

    def formatted(n: Any, spec: str = "") -> str:
        caller = sys._getframe(1)
        is_models = in_model_code(caller) or caller.f_globals["__package__"] == __package__
        return text_of(n, spec) if is_models and from_data(n) else repr(n)

    def attribute(n: Any, name: str) -> Any:
        """`isinstance` asks for `__class__` where the type itself does not do."""
        if name == "__class__":
            caller: Any = sys._getframe(1)
            caller = caller.f_back if caller.f_code.co_name == "__instancecheck__" else caller
            if in_model_code(caller) and not caller.f_globals["__name__"].startswith("torch.") and from_data(n):
                return n.node.pytype
        return object.__getattribute__(n, name)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Tensor, "__iter__", rows))
        stack.enter_context(mock.patch.object(SymInt, "__hash__", as_key))
        stack.enter_context(mock.patch.object(SymFloat, "__bool__", lambda x: bool(x != 0)))
        for kind in (SymInt, SymFloat, SymBool):
            stack.enter_context(mock.patch.object(kind, "__format__", formatted))
            stack.enter_context(mock.patch.object(kind, "__str__", formatted))
            stack.enter_context(mock.patch.object(kind, "__getattribute__", attribute))
        yield
