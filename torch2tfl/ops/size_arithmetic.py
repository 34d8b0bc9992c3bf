"""Computing a symbolic number in the file, from the tensors that define its symbols.

Python computes with a size in float64, and float32 could land on the other side of a whole number. So a rounding or a
comparison becomes integer arithmetic where that is known to give the same, and is left to `float64` otherwise.
"""

from __future__ import annotations

import functools
import math
import operator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from torch2tfl.errors import Unsupported
from torch2tfl.ir import Value, constant, current_builder
from torch2tfl.ir.lazy import torch
from torch2tfl.ir.sizes import Size, expression
from torch2tfl.ops import float64, tfl
from torch2tfl.ops.float64 import Float64
from torch2tfl.ops.shaping import casted

if TYPE_CHECKING:
    from sympy import Expr

# By the class names that sympy and torch give to expressions.
_FOLDS = {
    "Add": tfl.add,
    "Mul": tfl.mul,
    "Max": tfl.maximum,
    "Min": tfl.minimum,
    "FloorDiv": tfl.floor_div,
    "CleanDiv": tfl.floor_div,
    "Mod": tfl.floor_mod,
    "PythonMod": tfl.floor_mod,
    "And": tfl.logical_and,
    "Or": tfl.logical_or,
    "Equality": tfl.equal,
    "Unequality": tfl.not_equal,
    "StrictLessThan": tfl.less,
    "LessThan": tfl.less_equal,
    "StrictGreaterThan": tfl.greater,
    "GreaterThan": tfl.greater_equal,
}
_FLOAT_FUNCTIONS = {
    "IntTrueDiv": tfl.div,
    "FloatTrueDiv": tfl.div,
    "FloatPow": tfl.pow,
    "Pow": tfl.pow,
    "FloorToInt": tfl.floor,
    "floor": tfl.floor,
    "CeilToInt": tfl.ceil,
    "ceiling": tfl.ceil,
    "RoundToInt": tfl.round,
    "TruncToInt": lambda x: x,
    "ToFloat": lambda x: x,
    "OpaqueUnaryFn_log2": lambda x: _log2(x),
    **{f"OpaqueUnaryFn_{name}": getattr(tfl, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
}
_ROUNDINGS = {
    "FloorToInt": "floor",
    "floor": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
}
_LOGIC = ("Piecewise", "And", "Or", "Not")
_REMAINDERS = ("Mod", "PythonMod")
_DIVISIONS = ("IntTrueDiv", "FloatTrueDiv")
_IN_FLOAT64 = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(_REMAINDERS, operator.mod),
    "Max": lambda x, y: float64.choose(tfl.greater(x.compared_with(y), 0), x, y),
    "Min": lambda x, y: float64.choose(tfl.less(x.compared_with(y), 0), x, y),
    **dict.fromkeys(_DIVISIONS, operator.truediv),
}
LARGEST_TERM = 1000  # of a fraction that a float is taken for. A size times it must fit in int32.


def scalar(number: Size, dtype: torch.dtype, for_kernel: bool = False) -> Value:
    """A value of rank 0. `for_kernel` says that it is an operand for the file, which no pass will see any more."""
    expr = expression(number)
    if isinstance(number, torch.SymFloat) and not dtype.is_floating_point and dtype != torch.bool:
        expr = expression(torch.sym_int(number))
    wide = any(current_builder().definitions[symbol].dtype != torch.int32 for symbol in expr.free_symbols)
    wide |= any(abs(n) >= 2**20 for n in expr.atoms() if n.is_Integer)
    integers = torch.int64 if wide and not for_kernel else torch.int32
    return casted(_Arithmetic(number.node.shape_env, integers, for_kernel).compute(expr), dtype)


def unmerged(number: Size) -> Size:
    """The same float, as a term that sympy will not merge with others. Python rounds after each step."""
    merges = isinstance(number, torch.SymFloat) and _kind(expression(number)) in ("Add", "Mul", *_REMAINDERS)
    return number / 1.0 if merges else number


class _Arithmetic:
    def __init__(self, environment: Any, integers: torch.dtype, for_kernel: bool) -> None:
        self._environment, self._integers, self._for_kernel = environment, integers, for_kernel
        self._definitions = current_builder().definitions

    def compute(self, expr: Expr) -> Value:
        expr = _plain(expr)
        kind = _kind(expr)
        if expr.is_Symbol:
            value = self._definitions[expr]
            return value if value.dtype.is_floating_point else casted(value, self._integers)
        if expr.is_Boolean and expr.is_Atom:
            return constant(bool(expr), torch.bool)
        if expr.is_Atom:
            return constant(int(expr), self._integers) if expr.is_Integer else constant(float(expr), torch.float32)
        if exact := self._as_python_does(expr):
            return exact
        if kind == "Piecewise":
            *cases, (result, _) = [list(map(self.compute, case)) for case in expr.args]
            for value, condition in reversed(cases):
                result = tfl.select(condition, *_alike([value, result]))
            return result
        args = _alike(list(map(self.compute, expr.args)))
        if kind in _FOLDS:
            return functools.reduce(_FOLDS[kind], args)
        if kind in ("Not", "Abs"):
            return (tfl.logical_not if kind == "Not" else tfl.abs)(*args)
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
            return functools.reduce(tfl.mul, [args[0]] * int(expr.args[1]))
        if kind in ("Pow", "FloatPow") and expr.args[1].is_Number and float(expr.args[1]) == 0.5:
            return tfl.sqrt(casted(args[0], torch.float32))
        if kind in _FLOAT_FUNCTIONS:
            result = _FLOAT_FUNCTIONS[kind](*(casted(arg, torch.float32) for arg in args))
            return casted(result, self._integers) if expr.is_integer else result
        raise Unsupported(
            f"The file cannot compute {kind} of a dynamic size. Make the size static, or use other arithmetic."
        )

    def _as_python_does(self, expr: Expr) -> Value | None:
        """None unless the expression is arithmetic on floats that come from integers, or decides on such."""
        import sympy
        from torch.utils._sympy.functions import FloatTrueDiv, RoundToInt

        kind = _kind(expr)
        if kind in _LOGIC or all(map(_is_integer, expr.args)) or not all(map(self._is_arithmetic, expr.args)):
            return None
        if kind in _ROUNDINGS:
            return self._in_integers(expr) or self._in_float64(expr)
        if expr.is_Relational and self._for_kernel:
            return _FOLDS[kind](self._float64(expr.lhs).compared_with(self._float64(expr.rhs)), 0)
        if expr.is_Relational:
            return tfl.equal(self._later(sympy.Piecewise((1, expr), (0, True))), 1)
        if kind in _REMAINDERS and expr.args[1].is_Float:  # it leaps, so it is exact to 30 bits of the divisor
            scale = 2.0 ** (30 - math.frexp(float(expr.args[1]))[1])
            return tfl.div(casted(self._in_float64(RoundToInt(FloatTrueDiv(expr, 1 / scale))), torch.float32), scale)
        if kind in ("Add", "Mul", *_DIVISIONS) and not _is_exact(expr) and (fraction := _fraction(expr)):
            return tfl.div(*map(self._polynomial, fraction))  # one rounding, as when PyTorch takes Python's float
        return None

    def _is_arithmetic(self, expr: Expr) -> bool:
        if _is_integer(expr) or (expr.is_Number and expr.is_finite):
            return True
        is_square = _kind(expr) == "Pow" and expr.args[1] == 2
        return (is_square or _kind(expr) in (*_IN_FLOAT64, "ToFloat", "Abs")) and all(
            map(self._is_arithmetic, expr.args)
        )

    def _polynomial(self, expr: Expr) -> Value:
        """Of integers, in float32, which does not overflow."""
        if _kind(expr) in ("Add", "Mul"):
            return functools.reduce(_FOLDS[_kind(expr)], map(self._polynomial, expr.args))
        return casted(self.compute(expr), torch.float32)

    def _in_integers(self, expr: Expr) -> Value | None:
        """For a quotient of exact terms, and for a size times a short decimal."""
        from torch.utils._sympy.functions import FloorDiv

        inner, rounding = _plain(expr.args[0]), _ROUNDINGS[_kind(expr)]
        if rounding == "round" or not (fraction := _fraction(inner)):
            return None
        factor, rest = inner.as_coeff_Mul()
        is_positive = self._environment.bound_sympy(inner).lower >= 0
        is_exact = all(map(_is_exact, inner.args)) if _kind(inner) in _DIVISIONS else _is_exact(inner)
        is_scaled = factor > 0 and _kind(rest) == "ToFloat" and is_positive
        if not (is_exact or is_scaled) or (rounding == "trunc" and not is_positive):
            return None
        (top, bottom), up = fraction, rounding == "ceil"
        whole = self.compute(-FloorDiv(-top, bottom) if up else FloorDiv(top, bottom))
        return whole if is_exact else _corrected(whole, self.compute(rest.args[0]), float(factor), up)

    def _in_float64(self, expr: Expr) -> Value:
        if not self._for_kernel:
            return self._later(expr)
        return casted(self._float64(expr.args[0]).to_integer(_ROUNDINGS[_kind(expr)]), self._integers)

    def _later(self, expr: Expr) -> Value:
        """The serializer computes it, as a target's passes would narrow its int64 steps."""
        from torch.fx.experimental.sym_node import SymNode

        number = torch.SymInt(SymNode(expr, self._environment, int, None))
        return casted(current_builder().emit(tfl.number, [], {"size": number})[0], self._integers)

    def _float64(self, expr: Expr) -> Float64:
        expr = _plain(expr)
        if expr.is_Number:
            return Float64.of(float(expr))
        if _is_integer(expr):
            return Float64.of(self.compute(expr))
        if expr.is_Mul and float(expr.as_coeff_Mul()[0]) == -1:
            return -self._float64(expr.as_coeff_Mul()[1])
        kind, (first, *others) = _kind(expr), map(self._float64, expr.args)
        if kind in _IN_FLOAT64:
            return functools.reduce(_IN_FLOAT64[kind], others, first)
        return {"Pow": lambda x: x * x, "Abs": abs, "ToFloat": lambda x: x}[kind](first)


def _kind(expr: Expr) -> str:
    return type(expr).__name__


def _is_integer(expr: Expr) -> bool:
    """PyTorch declares every remainder to be one."""
    return all(map(_is_integer, expr.args)) if _kind(expr) in _REMAINDERS else bool(expr.is_integer)


def _plain(expr: Expr) -> Expr:
    """Without what `unmerged` has added."""
    while _kind(expr) == "FloatTrueDiv" and expr.args[1].is_Number and float(expr.args[1]) == 1:
        expr = expr.args[0]
    return expr


def _alike(values: list[Value]) -> list[Value]:
    floats = any(value.dtype.is_floating_point for value in values)
    return [casted(value, torch.float32) for value in values] if floats else values


def _log2(x: Value) -> Value:
    """Exact at the powers of two."""
    y = tfl.mul(tfl.log(x), 1 / math.log(2))
    return tfl.select(tfl.equal(tfl.pow(2.0, tfl.round(y)), x), tfl.round(y), y)


def _is_exact(expr: Expr) -> bool:
    """Whether a float has so few bits that no step towards it rounds."""
    if expr.is_Float:
        return float(expr).as_integer_ratio()[1] <= LARGEST_TERM
    if _kind(expr) in _DIVISIONS:
        return _is_exact(expr.args[0]) and expr.args[1].is_Number and math.frexp(float(expr.args[1]))[0] == 0.5
    return _is_integer(expr) or (_kind(expr) in ("Add", "Mul", "ToFloat") and all(map(_is_exact, expr.args)))


def _fraction(expr: Expr) -> tuple[Expr, Expr] | None:
    """As a quotient of integers, if all its floats are short decimals or fractions."""
    import sympy

    def rational(part: Expr) -> Expr:
        if part.is_Float:
            ratio = sympy.Rational(float(part)).limit_denominator(LARGEST_TERM)
            return ratio if float(ratio) == float(part) else part
        if _kind(part) in _DIVISIONS:
            return rational(part.args[0]) / rational(part.args[1])
        if _kind(part) in ("Add", "Mul"):
            return part.func(*map(rational, part.args))
        return part.args[0] if _kind(part) == "ToFloat" else part

    if any(_kind(part) in _REMAINDERS and not _is_integer(part) for part in sympy.preorder_traversal(expr)):
        return None
    top, bottom = sympy.fraction(sympy.together(rational(expr)))
    return (top, bottom) if top.is_integer and bottom.is_integer else None


def _corrected(whole: Value, size: Value, factor: float, up: bool) -> Value:
    """In float64, 90 * 0.7 falls short of 63 while 30 * 0.7 is 21: that depends on the next power of two."""
    ratio = Fraction(factor).limit_denominator(LARGEST_TERM)
    error = (Fraction(factor) / ratio - 1) * (2**53 if up else -(2**53))  # in halves of the last place of 1.0
    if error <= 0.5:
        return whole
    lows = constant([math.floor(2**power / error) for power in range(30)], whole.dtype)
    highs = constant([2 ** (power + 1) - up for power in range(30)], whole.dtype)
    misses = tfl.logical_and(tfl.greater(whole, lows), tfl.less_equal(whole, highs))
    on_the_edge = tfl.equal(tfl.floor_mod(size, ratio.denominator), 0)
    off = tfl.logical_and(tfl.reduce_any(misses, axes=[0], keep_dims=False), on_the_edge)
    return (tfl.add if up else tfl.sub)(whole, casted(off, whole.dtype))
