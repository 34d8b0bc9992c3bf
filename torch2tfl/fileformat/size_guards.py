"""Conditions on dynamic sizes, as data: a number, a size's name, or a list `[operator, operand, ...]`."""

import ast
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Expression = Any

_INFIX: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("+", np.add),
    ast.Sub: ("-", np.subtract),
    ast.Mult: ("*", np.multiply),
    ast.Div: ("/", np.true_divide),
    ast.FloorDiv: ("//", np.floor_divide),
    ast.Mod: ("%", np.mod),
    ast.Pow: ("**", np.float_power),
    ast.Eq: ("==", np.equal),
    ast.NotEq: ("!=", np.not_equal),
    ast.Lt: ("<", np.less),
    ast.LtE: ("<=", np.less_equal),
    ast.Gt: (">", np.greater),
    ast.GtE: (">=", np.greater_equal),
    ast.And: ("and", np.logical_and),
    ast.Or: ("or", np.logical_or),
}
_UNARY: dict[str, Callable[..., Any]] = {
    "not": np.logical_not,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.round,
    "sqrt": np.sqrt,
    "float": np.float64,
}
_FOLDED: dict[str, Callable[..., Any]] = {**dict(_INFIX.values()), "min": np.minimum, "max": np.maximum}


def parse(code: str, size_at: Callable[[str], Expression]) -> Expression:
    """Translate a guard as torch.export prints it. `size_at` resolves text such as `L['x'].size()[0]`.

    Raises LookupError for what has no stored form.
    """

    def walk(node: ast.expr) -> Expression:
        match node:
            case ast.Constant(value=int() | float()):
                return node.value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return -number
            case ast.UnaryOp(op=ast.USub()):
                return ["-", 0, walk(node.operand)]
            case ast.UnaryOp(op=ast.Not()):
                return ["not", walk(node.operand)]
            case ast.BinOp():
                return [_INFIX[type(node.op)][0], walk(node.left), walk(node.right)]
            case ast.BoolOp():
                return [_INFIX[type(node.op)][0], *map(walk, node.values)]
            case ast.Compare(ops=[op], comparators=[right]):
                return [_INFIX[type(op)][0], walk(node.left), walk(right)]
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                name = name.removeprefix("_").removeprefix("sym_").replace("int", "trunc")
                if name in _FOLDED or (name in _UNARY and len(node.args) == 1):
                    return [name, *map(walk, node.args)]
        return size_at(ast.unparse(node))

    return walk(ast.parse(code, mode="eval").body)


def evaluate(expression: Expression, sizes: Mapping[str, Any]) -> Any:
    """Sizes may be arrays, to try many values at once."""
    if isinstance(expression, str):
        return sizes[expression]
    if isinstance(expression, int | float):  # a slice that runs to the end brings in numbers beyond int64
        return expression if abs(expression) < 2**63 else float(expression)
    operator, *operands = expression
    values = [evaluate(operand, sizes) for operand in operands]
    with np.errstate(all="ignore"):
        return _UNARY[operator](values[0]) if operator in _UNARY else functools.reduce(_FOLDED[operator], values)


def names(expression: Expression) -> set[str]:
    if isinstance(expression, list):
        return set().union(*map(names, expression[1:]))
    return {expression} if isinstance(expression, str) else set()


def text(expression: Expression, outermost: bool = True) -> str:
    if not isinstance(expression, list):
        return str(expression)
    operator, *operands = expression
    if operator in (*_UNARY, "min", "max"):
        return f"{operator}({', '.join(map(text, operands))})"
    compares = operator in ("==", "!=", "<", "<=", ">", ">=")
    joined = f" {operator} ".join(text(operand, outermost=compares) for operand in operands)
    return joined if outermost else f"({joined})"
