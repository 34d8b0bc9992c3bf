"""Changes of shape and dtype on graph values that add no node where there is nothing to do."""

from __future__ import annotations

from collections.abc import Sequence

from torch2tfl.ir import OPS, Node, Value
from torch2tfl.ir.lazy import torch
from torch2tfl.ir.sizes import Size, same, same_shape
from torch2tfl.ops import tfl


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    return x if same_shape(x.shape, shape) else tfl.reshape(x, shape=list(shape))


def transposed(x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == sorted(perm) else tfl.transpose(x, perm=list(perm))


def swapped(x: Value) -> Value:
    """The last two axes."""
    return transposed(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def with_rank(x: Value, rank: int) -> Value:
    return reshaped(x, (1,) * (rank - x.ndim) + x.shape)


def expanded(x: Value, shape: Sequence[Size]) -> Value:
    x = with_rank(x, len(shape))
    return x if same_shape(x.shape, shape) else tfl.broadcast_to(x, shape=list(shape))


def resized(shape: Sequence[Size], axis: int, size: Size) -> list[Size]:
    return [*shape[:axis], size, *shape[axis + 1 :]]


def part(x: Value, axis: int, start: Size, length: Size) -> Value:
    if same(length, x.shape[axis]):
        return x
    return tfl.slice(x, begin=resized([0] * x.ndim, axis, start), size=resized(x.shape, axis, length))


def pieces(x: Value, axis: int, most: int) -> list[Value]:
    return [part(x, axis, start, min(most, x.shape[axis] - start)) for start in range(0, x.shape[axis], most)]


def joined(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else tfl.concatenation(list(parts), axis=axis)


def activated(x: Value, activation: str) -> Value:
    return x if activation == "NONE" else OPS[activation.lower()](x)


def casted(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else tfl.cast(x, dtype=dtype)


def computed_in(node: Node, dtype: torch.dtype) -> list[Value]:
    """The node's results, with its data cast to `dtype` and the results cast back."""
    data = node.op.data(node.inputs)
    results = node.again(*(casted(x, dtype) if i in data else x for i, x in enumerate(node.inputs)))
    pairs = zip(results if isinstance(results, tuple) else [results], node.outputs, strict=True)
    return [casted(result, like.dtype) for result, like in pairs]


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)
