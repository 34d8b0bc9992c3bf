"""The kernels that lose more in float16 than the rounding of their inputs and results, as XNNPACK has them for ARM.

Each takes an operator and its inputs as float16, and gives its result before any fused activation.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.fileformat import schema
from torch2tfl.fileformat.reader import Operator
from torch2tfl.ir import ACTIVATIONS

SMALLEST = torch.finfo(torch.float16).smallest_normal
LARGEST_ANGLE = 1600.0  # beyond 256 turns, SIN and COS give any number
POOLED_AT_ONCE = 9
_LARGEST_SUBNORMAL = SMALLEST * (1 - 2**-10)


def rounded(x: Tensor) -> Tensor:
    """XNNPACK has the processor take subnormal numbers for zero."""
    return x.half().hardshrink(_LARGEST_SUBNORMAL)


def activated(operator: Operator, y: Tensor) -> Tensor:
    bounds = ACTIVATIONS.get(_option(operator, "FusedActivationFunction"))
    return y.clamp(*bounds) if bounds else y


def _option(operator: Operator, name: str) -> Any:
    return schema.enumerated(name, operator.options.get(name))


def _accumulated(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """total + a @ b, a term at a time, with a running total in float16."""
    if total.shape[-2] > total.shape[-1]:  # PyTorch's vectors run along the last axis
        return _accumulated(total.mT, b.mT, a.mT).mT
    total = total.clone(memory_format=torch.contiguous_format)
    # A total is seldom subnormal unless its terms nearly are, and looking takes as long as adding.
    flushes = float(a.abs().mean() * 256) * float(b.abs().mean()) < 1024 * SMALLEST
    columns, rows = a.movedim(-1, 0).unsqueeze(-1), b.movedim(-2, 0).unsqueeze(-2).contiguous()
    for column, row in zip(columns, rows, strict=True):
        total.addcmul_(column, row)
        total = rounded(total) if flushes else total
    return total


def _first_total(bias: Tensor | None, *shape: int) -> Tensor:
    return (torch.zeros((), dtype=torch.float16) if bias is None else bias).expand(shape)


def fully_connected(operator: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.reshape(-1, weights.shape[1])
    y = _accumulated(_first_total(bias, len(rows), len(weights)), rows, weights.T)
    return y.reshape(*x.shape[:-1], len(weights)) if operator.options.get("KeepNumDims") else y


def batch_matmul(operator: Operator, a: Tensor, b: Tensor) -> Tensor:
    a, b = a.mT if operator.options.get("AdjX") else a, b.mT if operator.options.get("AdjY") else b
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return _accumulated(_first_total(None, *batch, a.shape[-2], b.shape[-1]), a, b)


def _taps(operator: Operator, x: Tensor, window: Sequence[int]) -> Iterator[Tensor]:
    """What each tap of the window sees of an NHWC image, row by row."""
    strides = [operator.options[f"Stride{axis}"] for axis in "HW"]
    gaps = [operator.options.get(f"Dilation{axis}Factor", 1) for axis in "HW"]
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(window, gaps, strict=True)]
    if _option(operator, "Padding") == "SAME":
        high, wide = (max(r - (n - 1) % s - 1, 0) for n, s, r in zip(x.shape[1:3], strides, reach, strict=True))
        x = torch.nn.functional.pad(x, (0, 0, wide // 2, wide - wide // 2, high // 2, high - high // 2))
    height, width = (n - r + 1 for n, r in zip(x.shape[1:3], reach, strict=True))
    for top, left in itertools.product(range(0, reach[0], gaps[0]), range(0, reach[1], gaps[1])):
        yield x[:, top : top + height : strides[0], left : left + width : strides[1]]


def conv_2d(operator: Operator, x: Tensor, filter: Tensor, bias: Tensor | None = None) -> Tensor:
    out, *window, depth = filter.shape
    groups, taps = x.shape[3] // depth, list(_taps(operator, x, window))
    shape = *taps[0].shape[:3], out

    def by_group(y: Tensor) -> Tensor:
        return y.flatten(0, 2).unflatten(1, (groups, -1)).transpose(0, 1)

    total = by_group(_first_total(bias, *shape))
    for tap, weights in zip(taps, filter.flatten(1, 2).unbind(1), strict=True):
        total = _accumulated(total, by_group(tap), weights.unflatten(0, (groups, -1)).mT)
    return total.transpose(0, 1).reshape(shape)


def depthwise_conv_2d(operator: Operator, x: Tensor, filter: Tensor, bias: Tensor | None = None) -> Tensor:
    x, total = x.repeat_interleave(filter.shape[3] // x.shape[3], 3), _first_total(bias, filter.shape[3])
    for tap, weights in zip(_taps(operator, x, filter.shape[1:3]), filter.flatten(0, 2), strict=True):
        total = rounded(total.addcmul(tap, weights))
    return total


def transpose_conv(operator: Operator, shape: Tensor, filter: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    (out, *window, _), sizes = filter.shape, shape.tolist()[1:3]
    strides = [operator.options[f"Stride{axis}"] for axis in "HW"]
    spans = [(n - 1) * stride + 1 for n, stride in zip(x.shape[1:3], strides, strict=True)]
    whole = [max(span + taps - 1, size) for span, taps, size in zip(spans, window, sizes, strict=True)]
    y = _first_total(bias, len(x), *whole, out).clone()
    for top, left in itertools.product(*map(range, window)):
        hit = y[:, top : top + spans[0] : strides[0], left : left + spans[1] : strides[1]]
        hit.copy_(_accumulated(hit.flatten(0, 2), x.flatten(0, 2), filter[:, top, left].T).reshape(hit.shape))
    crops = _option(operator, "Padding") == "SAME"
    top, left = ((n - size) // 2 * crops for n, size in zip(whole, sizes, strict=True))
    return y[:, top : top + sizes[0], left : left + sizes[1]]


def average_pool_2d(operator: Operator, x: Tensor) -> Tensor:
    window = operator.options["FilterHeight"], operator.options["FilterWidth"]
    taps, count = list(_taps(operator, x, window)), _sum(_taps(operator, torch.ones(*x.shape[:3], 1), window))
    total = _sum(_sum(taps[start : start + POOLED_AT_ONCE]) for start in range(0, len(taps), POOLED_AT_ONCE))
    return total * rounded(1 / count)


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def softmax(operator: Operator, x: Tensor) -> Tensor:
    powers = rounded((x - x.amax(-1, keepdim=True)).exp())
    return powers * rounded(1 / powers.sum(-1, keepdim=True, dtype=torch.float32))


def _periodic(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda operator, x: function(x).where(x.abs() <= LARGEST_ANGLE, math.nan)


KERNELS: dict[str, Callable[..., Tensor]] = {
    "FULLY_CONNECTED": fully_connected,
    "BATCH_MATMUL": batch_matmul,
    "CONV_2D": conv_2d,
    "DEPTHWISE_CONV_2D": depthwise_conv_2d,
    "TRANSPOSE_CONV": transpose_conv,
    "AVERAGE_POOL_2D": average_pool_2d,
    "SOFTMAX": softmax,
    "SIN": _periodic(torch.sin),
    "COS": _periodic(torch.cos),
}
