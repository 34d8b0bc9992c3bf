"""Getting round a kernel's missing dtypes, always exactly: in a wider dtype, or from other operators."""

from collections.abc import Callable
from typing import Any

import torch

from torch2tfl.ops import tfl
from torch2tfl.ops.declare import Op
from torch2tfl.ops.dtypes import name_of
from torch2tfl.ops.graph import Node, Value
from torch2tfl.ops.shaping import casted, computed_in, reshaped, swapped

_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16)


def obstacle(node: Node) -> str | None:
    if (dtype := _missing(node)) is None:
        return None
    taken = " or ".join(sorted(node.op.dtypes))
    return f"TFLite's {node.op.name.upper()} does not take {name_of(dtype)}. Cast to {taken}."


def fitted(node: Node) -> Any:
    if (dtype := _missing(node)) is None:
        return None
    if dtype in _NARROW and ("int32" in node.op.dtypes or node.op in _EMULATIONS):
        return computed_in(node, torch.int32)
    return _EMULATIONS[node.op](node) if node.op in _EMULATIONS else None


def _missing(node: Node) -> torch.dtype | None:
    dtypes = (node.inputs[position].dtype for position in node.op.data(node.inputs))
    return next((dtype for dtype in dtypes if name_of(dtype) not in node.op.dtypes), None)


def _floor_div(node: Node) -> Value:
    """Long division, with digits of 21 bits that float32 estimates. Products may wrap, as their differences fit."""
    divisor = casted(node.y, torch.float32)
    rest, digits = node.x, []
    for _ in range(2):
        estimate = tfl.mul(tfl.div(casted(rest, torch.float32), divisor), 1 - 2**-22)  # never too large for int64
        digits.append(casted(estimate, torch.int64))
        rest = tfl.sub(rest, tfl.mul(digits[-1], node.y))
    whole = tfl.sub(casted(rest, torch.float32), casted(tfl.floor_mod(rest, node.y), torch.float32))
    last = tfl.round(tfl.div(whole, divisor))
    return tfl.add(tfl.add(*digits), casted(last, torch.int64))


def _div(node: Node) -> Value:
    floor = tfl.floor_div(node.x, node.y)
    rounded_down = tfl.logical_and(tfl.less(floor, 0), tfl.not_equal(tfl.mul(floor, node.y), node.x))
    return tfl.add(floor, casted(rounded_down, torch.int64))


def position_by_comparing(node: Node, dtype: torch.dtype = torch.int32) -> Value:
    """ARG_MAX or ARG_MIN, from an ARG_MAX of `dtype` over where the extreme is."""
    extreme = tfl.reduce_max if node.op is tfl.arg_max else tfl.reduce_min
    return tfl.arg_max(casted(tfl.equal(node.x, extreme(node.x, axes=[node.axis])), dtype), axis=node.axis)


def _product(node: Node) -> Value:
    x, y = swapped(node.x) if node.adj_x else node.x, swapped(node.y) if node.adj_y else node.y
    terms = tfl.mul(reshaped(x, (*x.shape, 1)), reshaped(y, (*y.shape[:-2], 1, *y.shape[-2:])))
    return tfl.sum(terms, axes=[terms.ndim - 2], keep_dims=False)


_EMULATIONS: dict[Op, Callable[[Node], Value]] = {
    tfl.floor_div: _floor_div,
    tfl.div: _div,
    tfl.abs: lambda node: tfl.maximum(node.x, tfl.neg(node.x)),
    tfl.sign: lambda node: tfl.minimum(tfl.maximum(node.x, -1), 1),
    tfl.bitwise_xor: lambda node: tfl.sub(tfl.add(node.x, node.y), tfl.mul(tfl.bitwise_and(node.x, node.y), 2)),
    tfl.arg_max: position_by_comparing,
    tfl.arg_min: position_by_comparing,
    tfl.batch_matmul: _product,
}
