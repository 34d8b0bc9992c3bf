"""Python's own functions that insist on a plain number, made to pass on one that depends on the data.

`int(x.sum())` must return an int, whatever `x.__int__` does. So on such a line alone, `int` is one of these.
"""

import builtins
import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch2tfl.pytorch.decisions.bytecode import flow_of
from torch2tfl.pytorch.locations import in_model_code
from torch2tfl.pytorch.numpy_arrays import TracedArray

_MATH = "sqrt exp log log2 log10 sin cos tan atan tanh isnan isinf isfinite"


def from_data(x: Any) -> bool:
    return isinstance(x, SymInt | SymFloat | SymBool) and bool(free_unbacked_symbols(x))


def replaceable_in(frame: FrameType) -> list[str]:
    """Those that the present line uses."""
    flow = flow_of(frame.f_code)
    steps = (step for offset, step in flow.instructions.items() if flow.lines[offset] == frame.f_lineno)
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    own = {name: getattr(builtins, name, math) for name in STAND_INS if name in names}
    return [name for name, original in own.items() if frame.f_globals.get(name, original) is original]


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


def _counting(*bounds: Any) -> Iterator[Any]:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    while start < stop if step > 0 else start > stop:
        yield start
        start = start + step


class _Range:
    def __init__(self, *bounds: Any) -> None:
        self.bounds = bounds

    def __iter__(self) -> Iterator[Any]:
        return _counting(*self.bounds)


def _function(name: str) -> Callable[..., Any]:
    return _conversion(getattr(math, name), lambda x: getattr(torch, name)(torch.scalar_tensor(x)).item())


STAND_INS = {
    "int": _like(int, _conversion(int, torch.sym_int), SymInt),
    "float": _like(float, _conversion(float, torch.sym_float), SymFloat),
    "range": _like(range, _conversion(range, _Range), _Range),
    "len": _len,
    "math": SimpleNamespace(**vars(math) | {name: _function(name) for name in _MATH.split()}),
}


@contextlib.contextmanager
def number_patches(text_of: Callable[[Any, str], str]) -> Iterator[None]:
    """Methods that can do the same without a stand-in."""
    iterate, hash_of = Tensor.__iter__, SymInt.__hash__

    def rows(x: Tensor) -> Iterator[Tensor]:
        return map(x.__getitem__, _counting(x.shape[0])) if x.ndim and from_data(x.shape[0]) else iterate(x)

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
