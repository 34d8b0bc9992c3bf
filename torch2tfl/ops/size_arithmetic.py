"""Computing a symbolic number in the file, from the tensors that define its symbols."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import TYPE_CHECKING

from torch2tfl.errors import Unsupported
from torch2tfl.ir import Value, constant, current_builder
from torch2tfl.ir.lazy import torch
from torch2tfl.ir.sizes import Size, expression
from torch2tfl.ops import elementwise as tfl
from torch2tfl.ops.reductions import reduce_any
from torch2tfl.ops.shaping import casted

if TYPE_CHECKING:
    from sympy import Expr, Symbol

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
    "OpaqueUnaryFn_log2": lambda x: tfl.mul(tfl.log(x), 1 / math.log(2)),
    **{f"OpaqueUnaryFn_{name}": getattr(tfl, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
}


def scalar(number: Size, dtype: torch.dtype, integers: torch.dtype | None = None) -> Value:
    """A value of rank 0. IntegerKernel steps run in `integers`, or else in the dtype of the tensors that they read."""
    expr = expression(number)
    definitions = current_builder().definitions
    if integers is None:
        wide = any(definitions[symbol].dtype != torch.int32 for symbol in expr.free_symbols)
        integers = torch.int64 if wide or any(abs(n) >= 2**20 for n in expr.atoms() if n.is_Integer) else torch.int32
    return casted(_compute(expr, definitions, integers), dtype)


def _compute(expr: Expr, definitions: dict[Symbol, Value], integers: torch.dtype) -> Value:
    kind = type(expr).__name__
    if expr.is_Symbol:
        value = definitions[expr]
        return value if value.dtype.is_floating_point else casted(value, integers)
    if expr.is_Boolean and expr.is_Atom:
        return constant(bool(expr), torch.bool)
    if expr.is_Atom:
        return constant(int(expr), integers) if expr.is_Integer else constant(float(expr), torch.float32)
    if exact := _as_integer_arithmetic(expr):
        return _rounded_as_in_float64(expr, _compute(exact[0], definitions, integers), definitions)
    if kind == "Piecewise":
        *cases, (result, _) = [[_compute(part, definitions, integers) for part in case] for case in expr.args]
        for value, condition in reversed(cases):
            result = tfl.select(condition, *_alike([value, result]))
        return result
    args = _alike([_compute(arg, definitions, integers) for arg in expr.args])
    if kind in _FOLDS:
        return functools.reduce(_FOLDS[kind], args)
    if kind in ("Not", "Abs"):
        return (tfl.logical_not if kind == "Not" else tfl.abs)(*args)
    if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
        return functools.reduce(tfl.mul, [args[0]] * int(expr.args[1]))
    if kind in _FLOAT_FUNCTIONS:
        result = _FLOAT_FUNCTIONS[kind](*(casted(arg, torch.float32) for arg in args))
        return casted(result, integers) if expr.is_integer else result
    raise Unsupported(
        f"The file cannot compute {kind} of a dynamic size. Make the size static, or use other arithmetic."
    )


def _alike(values: list[Value]) -> list[Value]:
    floats = any(value.dtype.is_floating_point for value in values)
    return [casted(value, torch.float32) for value in values] if floats else values


def _rounded_as_in_float64(expr: Expr, whole: Value, definitions: dict[Symbol, Value]) -> Value:
    """In float64, 90 * 0.7 falls short of 63 while 30 * 0.7 is 21: that depends on the next power of two."""
    factor, rest = expr.args[0].as_coeff_Mul()
    if not (factor.is_Float and factor > 0 and type(rest).__name__ == "ToFloat"):
        return whole
    ratio, up = Fraction(float(factor)).limit_denominator(10_000), type(expr).__name__ in ("CeilToInt", "ceiling")
    error = (Fraction(float(factor)) / ratio - 1) * (2**53 if up else -(2**53))  # in halves of the last place of 1.0
    if error <= 0.5:
        return whole
    lows = constant([math.floor(2**power / error) for power in range(30)], whole.dtype)
    highs = constant([2 ** (power + 1) - up for power in range(30)], whole.dtype)
    misses = tfl.logical_and(tfl.greater(whole, lows), tfl.less_equal(whole, highs))
    on_the_edge = tfl.equal(tfl.floor_mod(_compute(rest.args[0], definitions, whole.dtype), ratio.denominator), 0)
    off = tfl.logical_and(reduce_any(misses, axes=[0], keep_dims=False), on_the_edge)
    return (tfl.add if up else tfl.sub)(whole, casted(off, whole.dtype))


def _as_integer_arithmetic(expr: Expr) -> list[Expr]:
    """Python rounds `size * 0.7` or `size / 3` in float64. float32 could land on the other side of a whole number."""
    import sympy
    from torch.utils._sympy.functions import FloorDiv

    kind = type(expr).__name__
    if kind not in ("FloorToInt", "CeilToInt", "TruncToInt", "floor", "ceiling"):
        return []

    def rational(part: Expr) -> Expr:
        name = type(part).__name__
        if part.is_Float:
            return sympy.Rational(float(part)).limit_denominator(10_000)
        if name in ("IntTrueDiv", "FloatTrueDiv"):
            return rational(part.args[0]) / rational(part.args[1])
        if name in ("Add", "Mul"):
            return part.func(*map(rational, part.args))
        return part.args[0] if name == "ToFloat" else part

    ratio = rational(expr.args[0])
    top, bottom = sympy.fraction(sympy.together(ratio))
    faithful = all(float(rational(number)) == float(number) for number in expr.atoms(sympy.Float))
    if not (faithful and top.is_integer and bottom.is_integer) or (kind == "TruncToInt" and not ratio.is_nonnegative):
        return []
    return [-FloorDiv(-top, bottom) if kind in ("CeilToInt", "ceiling") else FloorDiv(top, bottom)]
