"""The symbols that stand for dynamic sizes, and for numbers read from tensors, in one conversion."""

import functools
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.numbers import int_oo

from torch2tfl.decomps.tracing.tensor import contents, emit, untraced, value_of, wrap
from torch2tfl.ir import current_builder
from torch2tfl.ir.sizes import expression, is_symbolic, known, symbols_in
from torch2tfl.ops import size_arithmetic, tfl

SYMBOLS: ContextVar["Symbols"] = ContextVar("symbols")


class Symbols:
    """Not export's own symbols: it takes those to be at least 2, and fixes one silently when code branches on it.

    PyTorch knows no example value for these, so such a branch raises, and ends as a refusal.
    """

    def __init__(self) -> None:
        self.examples: dict[sympy.Symbol, Any] = {}
        self.least: dict[sympy.Symbol, int] = {}
        self.numbers: dict[sympy.Symbol, Any] = {}
        self.names: dict[sympy.Symbol, str] = {}  # of the inputs' sizes

    @functools.cached_property
    def _environment(self) -> ShapeEnv:
        return ShapeEnv()

    def new(self, dtype: torch.dtype, low: int | None = None, high: int | None = None, example: int = 1) -> Any:
        if dtype.is_floating_point:
            number: Any = self._environment.create_unbacked_symfloat()
        else:
            number = self._environment.create_unbacked_symint()
            self.limit(number, low, high)
        self.examples[expression(number)] = example
        self.numbers[expression(number)] = number
        return number

    def limit(self, number: Any, low: int | None, high: int | None) -> None:
        self.least[expression(number)] = low or 0
        bounds = -int_oo if low is None else low, int_oo if high is None else high
        self._environment.constrain_symbol_range(expression(number), *bounds)

    def bounds(self, size: Any) -> tuple[int, int | None]:
        """The least and the greatest that a size can be."""
        if not is_symbolic(size):
            return size, size
        found = self._environment.bound_sympy(expression(size))
        return int(max(found.lower, 0)), int(found.upper) if found.upper.is_Integer else None

    def describe(self, expr: Any) -> str:
        """The sizes that an expression depends on, in the user's terms."""
        names = {
            f"the dynamic size '{self.names[symbol]}'" if symbol in self.names else "a size that depends on the data"
            for symbol in expr.free_symbols
        }
        return " and ".join(sorted(names))


def item(x: Tensor, low: int | None = None, high: int | None = None) -> Any:
    """The one element of a tensor, as a number that can be used as a size."""
    if (array := contents(x)) is not None:
        return array.item()
    if x.dtype == torch.bool:
        return item(x.int(), 0, 1) == 1
    if x.dtype in (torch.uint8, torch.int8, torch.int16):
        x = x.int()
    x = x.reshape(())
    for symbol, value in current_builder().definitions.items():
        if value is value_of(x):  # so that x[mask] and y[mask] are known to be equally long
            return SYMBOLS.get().numbers[symbol]
    number = SYMBOLS.get().new(x.dtype, low, high)
    emit(tfl.define, [x], size=number)
    return number


def size_of(x: Tensor, axis: int, low: int | None = 0, high: int | None = None) -> Any:
    """A new symbol for the length of an axis, as the file will find it."""
    return item(tfl.shape(x)[axis], low, high)


def may_be_empty(size: Any) -> bool:
    """Whether the data, or the smallest inputs, can make a size 0."""
    if known(size >= 1) or not is_symbolic(size):
        return False
    symbols = SYMBOLS.get()
    return any(symbol not in symbols.names for symbol in symbols_in(size)) or expression(size).subs(symbols.least) == 0


def symbolic_scalar(number: Any, dtype: torch.dtype) -> Tensor:
    with untraced():
        return wrap(size_arithmetic.scalar(number, dtype))
