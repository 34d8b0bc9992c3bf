"""XNNPACK fails on most layers' empty inputs. Where the data can empty an axis, the layer gets one row more there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.tracing.symbols import may_be_empty
from torch2tfl.decomps.tracing.tensor import emit
from torch2tfl.ir import Op
from torch2tfl.ir.sizes import Size, broadcast_shapes
from torch2tfl.ops import tfl

_CONVOLUTIONS = (tfl.conv_2d, tfl.depthwise_conv_2d, tfl.transpose_conv)
_ON_IMAGES = (*_CONVOLUTIONS, tfl.max_pool_2d, tfl.average_pool_2d, tfl.resize_bilinear)


def emit_never_empty(op: Op, inputs: list[Any], **attrs: Any) -> Sequence[Tensor]:
    """As `emit`."""
    if op in _ON_IMAGES and may_be_empty(inputs[0].shape[0]):
        (y,) = emit(op, [_grown(inputs[0], [0]), *inputs[1:]], **attrs)
        return [_cut(y, [inputs[0].shape[0], *y.shape[1:]])]
    if op in (tfl.softmax, tfl.log_softmax) and may_be_empty(inputs[0].shape[-1]):
        return [_cut(emit(op, [_grown(inputs[0], [inputs[0].ndim - 1], -torch.inf)])[0], inputs[0].shape)]
    if op is tfl.batch_matmul and any(may_be_empty(size) for x in inputs for size in x.shape):
        x, y = (z.mT if attrs.get(flag) else z for z, flag in zip(inputs, ("adj_x", "adj_y"), strict=True))
        (product,) = emit(op, [_grown(z, range(z.ndim)) for z in (x, y)])
        return [_cut(product, [*broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]])]
    return emit(op, inputs, **attrs)


def _grown(x: Tensor, axes: Sequence[int], value: float = 0) -> Tensor:
    more = [int(axis in axes and may_be_empty(size)) for axis, size in enumerate(x.shape)]
    return torch.constant_pad_nd(x, [amount for after in reversed(more) for amount in (0, after)], value)


def _cut(x: Tensor, shape: Sequence[Size]) -> Tensor:
    for axis, size in enumerate(shape):
        x = x.narrow(axis, 0, size)
    return x
