"""The quantized weights and biases of layers. Without data they stay recipes, worked out as the file is written."""

import functools
import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.ops import tfl
from torch2tfl.ops.graph import Constant, Encoding, Graph, Node, Value
from torch2tfl.quantize import rounding
from torch2tfl.quantize.layers import (
    as_filter,
    as_matrix,
    block_width,
    channel_axis,
    groups_of,
    is_layer,
    is_rectified,
    path_of,
    readers_in,
)
from torch2tfl.quantize.statistics import Statistics

NEIGHBOURS = 0.6  # without data: the assumed correlation of adjacent pixels
RECTIFIED = 0.3  # and the assumed squared mean of a ReLU's results, beside their variance


def encoded(like: Constant, recipe: Callable[[], Tensor], encoding: Encoding) -> Constant:
    dtype = torch.int8 if encoding.dtype == "int4" else getattr(torch, encoding.dtype)
    result = Constant(like.shape, dtype, lambda: recipe().to(dtype), 1, like.name)
    result.encoding = encoding
    return result


def decoded(node: Node, weights: Constant) -> Tensor:
    """The matrix that quantized weights stand for."""
    matrix, scale = as_matrix(node, weights.tensor()), weights.encoding.scale
    scale = scale.tensor().float() if isinstance(scale, Constant) else torch.as_tensor(scale).view(-1, 1)
    return (matrix.unflatten(1, (scale.shape[1], -1)) * scale[..., None]).flatten(1)


class Weights:
    """Remembers its results, so that tied weights are one tensor, and the budget's search rounds nothing twice."""

    def __init__(self, graph: Graph, statistics: Statistics | None, block_size: int) -> None:
        self._statistics, self._block_size, self._readers = statistics, block_size, readers_in(graph)
        self._filters: dict[Hashable, Constant] = {}
        self._biases: dict[Hashable, Value | None] = {}

    def filter(self, node: Node, weights: Constant, bits: int, one_scale: bool = False) -> Constant:
        key = id(weights), channel_axis(node), bits, one_scale
        if key not in self._filters:
            self._filters[key] = self._quantized(node, weights, bits, one_scale)
        return self._filters[key]

    def bias(self, node: Node, filter: Constant) -> Value | None:
        """In float, less what the filter's rounding errors add on average."""
        if (key := (id(node), id(filter))) not in self._biases:
            bias = node.bias
            if moments := self._statistics and self._statistics.moments_of(node):
                errors = as_matrix(node, node.filter.tensor()) - decoded(node, filter)
                shift = (errors.unflatten(0, (groups_of(node), -1)) @ moments.mean[..., None]).flatten()
                bias = Constant.of(shift + bias.tensor(), bias.name) if bias else Constant.of(shift, "bias")
            self._biases[key] = bias
        return self._biases[key]

    def _quantized(self, node: Node, weights: Constant, bits: int, one_scale: bool) -> Constant:
        # Making up for errors suits one input, and would harm the other readers of tied weights.
        alone = is_layer(node) and len(self._readers[id(weights)]) == 1
        moments = self._statistics.moments_of(node) if alone and self._statistics else None
        covariance = moments.covariance() if moments else None
        matrix, limits = as_matrix(node, weights.tensor()), (-8, 7) if bits == 4 else (-127, 127)
        scales = rounding.row_scales(matrix)
        if not scales.isfinite().all():
            raise ConversionError(f"the weights of '{path_of(node)}' hold NaN or infinity, and cannot be quantized")
        if bits == 4:
            power = None if covariance is None else covariance.diagonal(dim1=1, dim2=2).flatten()[: matrix.shape[1]]
            scales = rounding.block_scales(matrix, self._block_size, power).half()
            encoding = Encoding("int4", Constant.of(scales, f"{weights.name}.scales"))
        elif one_scale:
            scales = scales.max().expand_as(scales)
            encoding = Encoding("int8", float(scales[0]))
        else:
            encoding = Encoding("int8", scales.flatten(), axis=channel_axis(node))

        def recipe(matrix: Tensor | None = None, covariance: Tensor | None = None) -> Tensor:
            matrix = as_matrix(node, weights.tensor()) if matrix is None else matrix
            covariance = _assumed_covariance(node) if alone and covariance is None else covariance
            if covariance is None:
                return as_filter(node, rounding.nearest(matrix, scales, limits), weights.shape)
            q = rounding.compensated(matrix, scales.float(), limits, covariance, groups_of(node))
            return as_filter(node, q, weights.shape)

        if self._statistics is None:
            return encoded(weights, recipe, encoding)
        return encoded(weights, functools.partial(Tensor.detach, recipe(matrix, covariance).contiguous()), encoding)


def integer_bias(node: Node, bias: Value | None, filter: Constant, x: Value) -> tuple[Constant, Constant]:
    """The filter and bias of an integer kernel. A channel whose bias would overflow gets coarser weights."""
    channels, old = filter.shape[channel_axis(node)], torch.as_tensor(filter.encoding.scale)
    real = bias if isinstance(bias, Constant) else Constant.of(torch.zeros(channels), "bias")
    wide = x.dtype == torch.int16
    needed = real.tensor().abs() / (x.encoding.scale * 2 ** (38 if wide else 30))
    if (needed > old).any():
        new, q = torch.maximum(needed, old), as_matrix(node, filter.tensor())
        q = as_filter(node, (q * (old / new)[:, None]).round(), filter.shape)
        filter = encoded(filter, lambda: q, Encoding("int8", new, axis=channel_axis(node)))
    scale = filter.encoding.scale * x.encoding.scale
    integers = (real.tensor().double() / scale).round()
    if wide and node.op in (tfl.fully_connected, tfl.conv_2d):  # int32 is faster, where no input can overflow it
        sums = as_matrix(node, filter.tensor()).abs().sum(1, dtype=torch.int32)
        wide = bool((sums * 2.0**15 + integers.abs()).max() >= 2**31 - 2**15)
    return filter, encoded(real, lambda: integers, Encoding("int64" if wide else "int32", scale))


def _assumed_covariance(node: Node) -> Tensor | None:
    """What holds for images in general: neighbours are alike, and a ReLU's results have a positive mean."""
    window, rectified = node.filter.shape[1:-1], is_rectified(node.x)
    if node.op is tfl.transpose_conv or not (rectified or math.prod(window) > 1):
        return None
    taps = torch.cartesian_prod(*(torch.arange(float(size)) for size in window or (1, 1)))
    near = NEIGHBOURS ** torch.cdist(taps, taps) + 0.05 * torch.eye(len(taps))
    return (torch.kron(torch.eye(block_width(node) // len(taps)), near) + RECTIFIED * rectified)[None]
