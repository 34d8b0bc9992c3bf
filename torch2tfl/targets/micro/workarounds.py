"""Keeping clear of what `faults.py` lists. This comes after quantization, and changes no integer that is computed.

Nodes of a dynamic size are left alone, as they will be refused.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torch2tfl.fileformat.schema import operator_name
from torch2tfl.ir import Constant, Node, Type, Value, mapped
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.ir.sizes import numel
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import expanded, part, reshaped
from torch2tfl.targets.micro import faults
from torch2tfl.targets.micro.faults import Axis
from torch2tfl.targets.micro.kernels import MOST_PARTS
from torch2tfl.transforms import RuleSet, ranks
from torch2tfl.transforms.expansions.movement import joined_in_groups
from torch2tfl.transforms.expansions.quantized import stride_as_slice

RULES = RuleSet()


@RULES.rule(tfl.fully_connected)
def plain_dense_layer(node: Node) -> Value | None:
    """With a scale for each row, it becomes a convolution of one tap, which every set of kernels has them for."""
    x, weights, bias = node.x, node.filter, node.bias
    rows, (out, depth) = numel(x.shape[:-1]), weights.shape
    if _is_quantized(node) and isinstance(scales := weights.encoding.scale, Tensor):
        if scales.min() == scales.max():
            return node.again(filter=_with_one_scale(weights), bias=_with_one_scale(bias))
        filter = _reformed(weights, (out, 1, 1, depth), lambda q: q[:, None, None])
        options = {"stride": [1, 1], "dilation": [1, 1], "activation": node.activation, "encoding": node.out.encoding}
        return reshaped(tfl.conv_2d(reshaped(x, (1, 1, rows, depth)), filter, bias, **options), node.out.shape)
    if _is_quantized(node) and x.dtype == torch.int16 and bias.dtype == torch.int32:
        return node.again(bias=mapped(torch.Tensor.long, "widened", replace(bias.encoding, dtype="int64"), bias))
    if node.is_static and faults.dense_needs_matrix(dtype_name(x.dtype), x.ndim, depth):
        return reshaped(node.again(x=reshaped(x, (rows, depth))), node.out.shape)
    return None


@RULES.rule(tfl.conv_2d)
def plain_convolution(node: Node) -> Value | None:
    if not _is_quantized(node):
        return None
    x, axes = node.x, _axes(node)
    if x.shape[3] != node.filter.shape[3]:
        return _group_by_group(node)
    if x.dtype == torch.int8 and faults.misses_right_edge(axes, x.shape[3]):
        return _without_margins(node, axes)
    if x.dtype == torch.int16 and node.bias.dtype == torch.int32:
        return None
    if faults.ignores_stride(axes):
        return stride_as_slice(node)
    if faults.lacks_scratch(axes):
        return _without_margins(node, axes)
    if x.dtype == torch.int16 and node.dilation != [1, 1]:
        reach = [(axis.taps - 1) * axis.dilation + 1 for axis in axes]
        return node.again(filter=_spread(node.filter, reach, node.dilation), dilation=[1, 1])
    return None


def _group_by_group(node: Node) -> Value:
    out, *_, depth = node.filter.shape
    groups = node.x.shape[3] // depth
    shares = (slice(start, start + out // groups) for start in range(0, out, out // groups))
    results = [
        node.again(part(node.x, 3, group * depth, depth), _rows(node.filter, share), _rows(node.bias, share))
        for group, share in enumerate(shares)
    ]
    return joined_in_groups(results, 3, MOST_PARTS)


def _without_margins(node: Node, axes: list[Axis]) -> Value:
    """The input is padded, or cut, to exactly what the windows cover."""
    x, excess = node.x, [max(axis.excess, 0) for axis in axes]
    for at, axis in enumerate(axes, 1):
        x = part(x, at, 0, axis.given + min(axis.excess, 0))
    if any(excess):
        x = tfl.pad(x, before=[0, *(n // 2 for n in excess), 0], after=[0, *(n - n // 2 for n in excess), 0])
    return node.again(x=x, padding="VALID")


@RULES.rule(tfl.transpose_conv)
def plain_transposed_convolution(node: Node) -> Value | None:
    """Cropping and the activation become operators of their own."""
    if not _is_quantized(node):
        return None
    axes, encoding = _axes(node), node.out.encoding
    assert encoding
    bounds = faults.unsaturated(node.activation, encoding.dtype, encoding.step, encoding.zero_point)
    if bounds != (None, None):
        y = node.again(activation="NONE")
        for clamp, bound in zip((tfl.maximum, tfl.minimum), bounds, strict=True):
            y = y if bound is None else clamp(y, Constant.of(torch.tensor(bound, dtype=y.dtype), encoding=encoding))
        return y
    if node.x.dtype != torch.int8 or not faults.misplaces_rows(axes, node.x.shape[3], node.padding):
        return None
    crops, starts = [faults.crop(axis, node.padding) for axis in axes], [(a.given - 1) * a.stride for a in axes]
    taps = [max(a.taps, a.stride, crop + a.result - start) for a, crop, start in zip(axes, crops, starts, strict=True)]
    size = [start + count for start, count in zip(starts, taps, strict=True)]
    whole = node.again(filter=_spread(node.filter, taps, [1, 1]), size=size, padding="VALID")
    return whole if size == node.size else tfl.slice(whole, begin=[0, *crops, 0], size=list(node.out.shape))


@RULES.rule()
def on_four_axes(node: Node) -> Value | None:
    name = "" if node.op.code is None else operator_name(node.op.code)
    if not (node.data and faults.takes_fewer_axes(name, dtype_name(node.data[0].dtype)) and node.is_static):
        return None
    return ranks.within_rank(node, faults.MOST_AXES)


@RULES.rule(tfl.maximum, tfl.minimum)
def broadcast_beforehand(node: Node) -> Value | None:
    def widened(x: Value, other: Value) -> Value:
        return expanded(x, (*x.shape[:-2], other.shape[-2], 1)) if faults.loses_its_row(x.shape, other.shape) else x

    if node.x.dtype != torch.int8 or not node.is_static:
        return None
    inputs = [widened(node.x, node.y), widened(node.y, node.x)]
    return None if inputs == node.inputs else node.again(*inputs)


@RULES.rule(tfl.reshape)
def merged_reshapes(node: Node) -> Value | None:
    """Each is a copy here. One that changes the encoding stands for a cast."""
    return ranks.merged_reshapes(node) if _keeps_encoding(node) and _keeps_encoding(node.x.node) else None


def _keeps_encoding(node: Node | None) -> bool:
    return bool(node and node.op is tfl.reshape and node.x.encoding == node.out.encoding)


def _is_quantized(node: Node) -> bool:
    return bool(node.x.encoding) and node.is_static


def _axes(node: Node) -> list[Axis]:
    sizes = (x.shape[1:3] for x in (node.x, node.out, node.filter))
    return list(map(Axis, *sizes, node.stride, node.attrs.get("dilation", [1, 1])))


def _reformed(
    x: Constant, shape: tuple[int, ...], change: Callable[[Tensor], Tensor], scale: float | Tensor | None = None
) -> Constant:
    """Quantized weights or a bias in another arrangement, and with other scales if they are given."""
    assert x.encoding
    encoding = x.encoding if scale is None else replace(x.encoding, scale=scale)
    return Constant.derived(Type(shape, x.dtype, encoding), lambda: change(x.tensor()), [x])


def _with_one_scale(x: Constant) -> Constant:
    assert x.encoding
    return _reformed(x, x.shape, lambda q: q, float(torch.as_tensor(x.encoding.scale).max()))


def _rows(x: Constant, rows: slice) -> Constant:
    assert x.encoding
    scales = x.encoding.scale[rows] if isinstance(x.encoding.scale, Tensor) else None
    return _reformed(x, (rows.stop - rows.start, *x.shape[1:]), lambda q: q[rows], scales)


def _spread(filter: Constant, window: list[int], gaps: list[int]) -> Constant:
    """In a larger window, with zeros between the taps and after them."""
    out, height, width, depth = filter.shape

    def placed(q: Tensor) -> Tensor:
        result = q.new_zeros(out, *window, depth)
        result[:, :: gaps[0], :: gaps[1]][:, :height, :width] = q
        return result

    return _reformed(filter, (out, *window, depth), placed)
