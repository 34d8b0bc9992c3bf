"""A trace does its arithmetic on sizes with tensors of rank 0, and then reads the result out.

Export cannot read a tensor. So each such tensor is noted with its number, which may be symbolic.
"""

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.weak import WeakIdKeyDictionary

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_noted = WeakIdKeyDictionary()  # a tensor's version, and its number


def note(tensor: Tensor, number: Any) -> Tensor:
    if not tensor.is_inference():
        _noted[tensor] = tensor._version, number
    return tensor


def tensor_of(number: Any) -> Tensor:
    is_bool, is_float = isinstance(number, bool | torch.SymBool), isinstance(number, float | torch.SymFloat)
    dtype = torch.bool if is_bool else torch.float64 if is_float else torch.int64
    return note(torch.scalar_tensor(number, dtype=dtype), number)


def number_in(x: Any) -> Any:
    """`x` itself if it has none."""
    version, number = _noted.get(x, (None, x)) if isinstance(x, Tensor) else (None, x)
    return number if version is not None and version == x._version else x


def following(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator that also notes its result's number, where its operands have theirs."""
    if (arithmetic := _ARITHMETIC.get(name.removesuffix("_"))) is None:
        return function

    def call(*args: Any) -> Any:
        numbers = list(map(number_in, args))
        result = function(*args)
        if isinstance(numbers[0], _NUMBERS) and not any(isinstance(x, Tensor | list) for x in numbers):
            with contextlib.suppress(ArithmeticError, ValueError):  # the tensor is then infinite or NaN
                note(result, _as(arithmetic(*numbers), result.dtype))
        return result

    return call


def _as(number: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return number != 0
    if not dtype.is_floating_point:
        return torch.sym_int(number)
    return (
        float(np.float32(number))
        if dtype == torch.float32 and isinstance(number, int | float)
        else torch.sym_float(number)
    )


def _divide(a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding == "floor" or (rounding and statically_known_true(a >= 0) and statically_known_true(b > 0)):
        return a // b
    return math.trunc(a / b) if rounding else a / b


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul": operator.mul,
    "div": _divide,
    "true_divide": _divide,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "reciprocal": lambda a: 1 / a,
    "pow": operator.pow,
    "neg": operator.neg,
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "sqrt": torch.sym_sqrt,  # type: ignore[attr-defined]
    **dict.fromkeys(("to", "detach", "clone", "contiguous", "lift_fresh"), lambda a, *_: a),
}
