"""Counters that work out, from what they are compared with, after how many more calls something else will happen."""

import math
import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any


def watched(value: Any, step: float, turns: list[int], period: float = 0) -> Any:
    """A number that grows by `step` a call, and starts again after `period`. Its comparisons add to `turns`."""
    number: Any = _Int(value) if isinstance(value, Integral) else _Float(value)
    number.plain, number.step, number.turns, number.period = value, step, turns, period
    return number


class _Watched:
    plain: Any
    step: float
    turns: list[int]
    period: float

    def __hash__(self) -> int:
        return hash(self.plain)

    def __bool__(self) -> bool:
        return self != 0


class _Int(_Watched, int):
    pass


class _Float(_Watched, float):
    pass


def _plain(x: Any) -> Any:
    return x.plain if isinstance(x, _Watched) else x


def _step(x: Any) -> float:
    return x.step if isinstance(x, _Watched) else 0


def _arithmetic(function: Callable[..., Any], step: Callable[..., float], reflected: bool) -> Callable[..., Any]:
    def method(self: _Watched, other: Any) -> Any:
        a, b = (other, self) if reflected else (self, other)
        result = function(_plain(a), _plain(b))
        if type(result) not in (int, float):
            return result
        period = _plain(b) if function is operator.mod else 0
        return watched(result, step(_plain(a), _step(a), _plain(b), _step(b)), self.turns, period)

    return method


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: _Watched, other: Any) -> Any:
        if isinstance(other, int | float) and (closing := self.step - _step(other)):
            calls = (_plain(other) - self.plain) / closing
            calls = calls % abs(self.period / closing) if self.period else calls
            if 0 <= calls < math.inf:
                self.turns += [math.floor(calls), math.floor(calls) + 1]
        return function(self.plain, _plain(other))

    return method


_STEPS: dict[str, Callable[..., float]] = {
    "add": lambda a, da, b, db: da + db,
    "sub": lambda a, da, b, db: da - db,
    "mul": lambda a, da, b, db: da * b + a * db,
    "mod": lambda a, da, b, db: da,
    **dict.fromkeys(("truediv", "floordiv"), lambda a, da, b, db: (da - a * db / b) / b),
}
for _name, _rule in _STEPS.items():
    setattr(_Watched, f"__{_name}__", _arithmetic(getattr(operator, _name), _rule, reflected=False))
    setattr(_Watched, f"__r{_name}__", _arithmetic(getattr(operator, _name), _rule, reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_Watched, f"__{_name}__", _comparison(getattr(operator, _name)))
