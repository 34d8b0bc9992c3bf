"""Convolutions in one to three dimensions, all on the 2-D kernels: XNNPACK does not take CONV_3D."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch2tfl.decomps.operands import per_axis
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.errors import Unsupported
from torch2tfl.ir.sizes import ceil_div, known, static
from torch2tfl.ops import tfl

Numbers = Sequence[int]


@register_decomp(aten.convolution.default, aten._convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    transposed: bool,
    output_padding: Numbers,
    groups: int,
    *_: Any,
) -> Tensor:
    if not x.is_floating_point():
        raise Unsupported("TFLite has no convolution of plain integers. Cast to float32.")
    stride, padding, dilation, extra = (per_axis(n, x.ndim - 2) for n in (stride, padding, dilation, output_padding))
    if bias is None:
        bias = torch.zeros(weight.shape[1] * groups if transposed else weight.shape[0])
    if x.ndim == 3:
        row, flat = x.unsqueeze(2), weight.unsqueeze(2)
        y = convolution(row, flat, bias, [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra], groups)
        return y.squeeze(2)
    if transposed:
        return _transposed(x, _dilated(weight, dilation), bias, stride, padding, extra, groups)
    return (_planar if x.ndim == 4 else _volumetric)(x, weight, bias, stride, padding, dilation, groups)


def _planar(
    x: Tensor, weight: Tensor, bias: Tensor, stride: Numbers, padding: Numbers, dilation: Numbers, groups: int
) -> Tensor:
    image = x.permute(0, 2, 3, 1)
    if any(padding):
        image = tfl.pad(image, before=[0, *padding, 0], after=[0, *padding, 0])
    if groups > 1 and weight.shape[1] == 1:
        y = tfl.depthwise_conv_2d(image, weight.permute(1, 2, 3, 0), bias, stride=stride, dilation=dilation)
    else:
        y = tfl.conv_2d(image, weight.permute(0, 2, 3, 1), bias, stride=stride, dilation=dilation)
    return y.permute(0, 3, 1, 2)


def _volumetric(
    x: Tensor, weight: Tensor, bias: Tensor, stride: Numbers, padding: Numbers, dilation: Numbers, groups: int
) -> Tensor:
    """Frames go into the batch. Each slice of the filter in depth is a 2-D convolution of shifted frames."""
    batch, depth, step, gap, margin = x.shape[0], x.shape[2], stride[0], dilation[0], padding[0]
    length = (depth + 2 * margin - gap * (weight.shape[2] - 1) - 1) // step + 1
    span = (length - 1) * step + 1
    padded = F.pad(x, (0, 0, 0, 0, margin, margin))
    offsets = range(0, weight.shape[2] * gap, gap)
    sees_only_padding = [known(at + span <= margin) or known(at >= margin + depth) for at in offsets]
    taps = [k for k, idle in enumerate(sees_only_padding) if not idle] or [0]
    frames = [padded[:, :, k * gap : k * gap + span : step].transpose(1, 2).flatten(0, 1) for k in taps]
    filters = [weight[:, :, k] for k in taps]
    options = stride[1:], padding[1:], dilation[1:], groups
    if groups == 1:
        frames, filters = [torch.cat(frames, 1)], [torch.cat(filters, 1)]
    y = _planar(frames[0], filters[0], bias, *options)
    for frame, part in zip(frames[1:], filters[1:], strict=True):
        y = y + _planar(frame, part, torch.zeros_like(bias), *options)
    return y.unflatten(0, (batch, length)).transpose(1, 2)


def _dilated(weight: Tensor, dilation: Numbers) -> Tensor:
    for axis, gap in enumerate(dilation, 2):
        if gap > 1:
            spread = F.pad(weight.movedim(axis, -1)[..., None], (0, gap - 1)).flatten(-2)
            weight = spread[..., : 1 - gap].movedim(-1, axis)
    return weight


def _transposed(
    x: Tensor, weight: Tensor, bias: Tensor, stride: Numbers, padding: Numbers, extra: Numbers, groups: int
) -> Tensor:
    axes = list(zip(x.shape[2:], weight.shape[2:], stride, padding, extra, strict=True))
    wanted = [(size - 1) * step + window - 2 * cut + more for size, window, step, cut, more in axes]
    whole = [(size - 1) * step + window for size, window, step, *_ in axes]
    if x.ndim == 4 and groups == 1 and static(*x.shape) and all(window >= step for _, window, step, *_ in axes):
        image, kernel = x.permute(0, 2, 3, 1), weight.permute(1, 2, 3, 0)
        if all(more - 2 * cut == step - window and cut == (window - step) // 2 for _, window, step, cut, more in axes):
            result = tfl.transpose_conv(image, kernel, bias, size=wanted, stride=stride, padding="SAME")
            return result.permute(0, 3, 1, 2)
        if all(more <= cut for *_, cut, more in axes):
            y = tfl.transpose_conv(image, kernel, bias, size=whole, stride=stride).permute(0, 3, 1, 2)
            return y.narrow(2, padding[0], wanted[0]).narrow(3, padding[1], wanted[1])
    y = _by_phases(x, weight, stride, groups)
    margins = [(-cut, more - cut - (-window % step)) for _, window, step, cut, more in reversed(axes)]
    return F.pad(y, [amount for pair in margins for amount in pair]) + bias.view(-1, *[1] * len(axes))


def _by_phases(x: Tensor, weight: Tensor, stride: Numbers, groups: int) -> Tensor:
    """Outputs at the same position modulo the stride use the same taps: a plain convolution each, then interleave."""
    count = len(stride)
    taps = [ceil_div(window, step) for window, step in zip(weight.shape[2:], stride, strict=True)]
    missing = [(0, -window % step) for window, step in zip(weight.shape[2:], stride, strict=True)]
    weight = F.pad(weight, [amount for pair in reversed(missing) for amount in pair])
    split = weight.view(groups, -1, weight.shape[1], *(n for pair in zip(taps, stride, strict=True) for n in pair))
    tap_axes, phase_axes = range(3, split.ndim, 2), range(4, split.ndim, 2)
    kernel = split.flip(list(tap_axes)).permute(0, 2, *phase_axes, 1, *tap_axes).flatten(0, 1 + count)
    y = torch.convolution(x, kernel, None, [1], [n - 1 for n in taps], [1], False, [0], groups)
    y = y.unflatten(1, (y.shape[1] // math.prod(stride), *stride))
    y = y.permute(0, 1, *(axis for i in range(count) for axis in (2 + count + i, 2 + i)))
    return y.view(*y.shape[:2], *(y.shape[2 + 2 * i] * step for i, step in enumerate(stride)))


@register_decomp(aten.conv_tbc.default)
def conv_tbc(x: Tensor, weight: Tensor, bias: Tensor, padding: int = 0) -> Tensor:
    return torch.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=padding).permute(2, 0, 1)
