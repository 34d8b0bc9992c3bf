"""Integer division and bitwise logic from the integer kernels that a runtime has. All are exact."""

import functools

import torch

from torch2tfl.ir import Constant, Node, Value, constant
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted, reshaped

DIGIT = 22  # bits, which float32 holds exactly


def floor_div_by_digits(node: Node) -> Value:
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


def div_by_flooring(node: Node) -> Value:
    floor = tfl.floor_div(node.x, node.y)
    rounded_down = tfl.logical_and(tfl.less(floor, 0), tfl.not_equal(tfl.mul(floor, node.y), node.x))
    return tfl.add(floor, casted(rounded_down, torch.int64))


def floor_div_by_truncating(node: Node) -> Value:
    quotient = tfl.div(node.x, node.y)
    rest = tfl.sub(node.x, tfl.mul(quotient, node.y))
    rounded_up = tfl.less(tfl.mul(tfl.minimum(tfl.maximum(node.y, -1), 1), rest), 0)
    return tfl.sub(quotient, casted(rounded_up, torch.int32))


def floor_mod(node: Node) -> Value:
    return tfl.sub(node.x, tfl.mul(tfl.floor_div(node.x, node.y), node.y))


def and_by_bits(node: Node) -> Value:
    """With a low mask it is a remainder. Otherwise the bits lie along a new axis, the sign apart."""
    for x, mask in (node.x, node.y), (node.y, node.x):
        if (
            isinstance(mask, Constant)
            and ((m := mask.tensor()) & (m + 1) == 0).all()
            and 0 <= m.min() <= m.max() < 2**30
        ):
            return tfl.floor_mod(x, tfl.add(mask, 1))
    places = constant([2**bit for bit in range(31)], torch.int32)
    x, y = (tfl.floor_mod(tfl.floor_div(reshaped(x, (*x.shape, 1)), places), 2) for x in node.inputs)
    low = tfl.sum(tfl.mul(tfl.mul(x, y), places), axes=[node.out.ndim], keep_dims=False)
    return tfl.add(low, tfl.mul(casted(tfl.less(tfl.maximum(node.x, node.y), 0), torch.int32), -(2**31)))


def xor_by_and(node: Node) -> Value:
    both = tfl.bitwise_and(node.x, node.y)
    return tfl.add(tfl.sub(node.x, both), tfl.sub(node.y, both))


def and_by_xor(node: Node) -> Value:
    return (_and_by_digits if node.out.dtype == torch.int64 else _and_by_xor)(node.x, node.y)


def _and_by_xor(x: Value, y: Value) -> Value:
    """x + y = (x ^ y) + 2 (x & y). Each term is halved first, so that nothing overflows."""
    halves = [tfl.floor_div(term, 2) for term in (x, y, tfl.bitwise_xor(x, y))]
    carry = tfl.mul(tfl.floor_mod(x, 2), tfl.floor_mod(y, 2))
    return tfl.sub(tfl.add(tfl.add(*halves[:2]), carry), halves[2])


def _and_by_digits(x: Value, y: Value) -> Value:
    def digits(whole: Value) -> list[Value]:
        """int64 has no division, but a digit's few bits survive one in float32."""
        low, middle = (tfl.floor_mod(whole, 2 ** (DIGIT * place)) for place in (1, 2))
        parts = [casted(part, torch.float32) for part in (low, tfl.sub(middle, low), tfl.sub(whole, middle))]
        return [casted(tfl.mul(part, 2.0 ** (-DIGIT * place)), torch.int32) for place, part in enumerate(parts)]

    shared = [casted(_and_by_xor(*pair), torch.int64) for pair in zip(digits(x), digits(y), strict=True)]
    return functools.reduce(lambda high, low: tfl.add(tfl.mul(high, 2**DIGIT), low), reversed(shared))
