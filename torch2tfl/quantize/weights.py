"""The quantized weights and biases of layers. Without data they stay recipes, worked out as the file is written."""

import math
from collections.abc import Callable, Container, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.ir import SLAB, Box, Constant, Encoding, Graph, Node, SlabReader, Value
from torch2tfl.ops import tfl
from torch2tfl.quantize import gptq, layers, rounding
from torch2tfl.quantize.calibration import LayerMoments, Statistics
from torch2tfl.quantize.layers import as_filter, as_matrix, groups_of, matrix_rows, row_slabs
from torch2tfl.quantize.weight_cache import cached

_Covariance = Callable[[], Tensor] | None
NEIGHBOURS = 0.6  # without data: the assumed correlation of adjacent pixels
RECTIFIED = 0.3  # and the assumed squared mean of a ReLU's results, beside their variance
COMPENSATED_SLAB = 8 * SLAB  # each costs a factorisation and a step for every column


def encoded(like: Constant, recipe: Callable[[], Tensor], encoding: Encoding) -> Constant:
    return Constant(like.type.encoded(encoding), lambda: recipe().to(encoding.storage), 1, like.name)


def scale_of(x: Value) -> Any:
    """Of a quantized value: a float, a tensor or a constant, as in `Encoding`."""
    assert x.encoding
    return x.encoding.scale


def decoded(node: Node, weights: Constant) -> Tensor:
    """The matrix that quantized weights stand for."""
    matrix, scale = as_matrix(node, weights.tensor()), scale_of(weights)
    scale = scale.tensor().float() if isinstance(scale, Constant) else torch.as_tensor(scale).view(-1, 1)
    return (matrix.unflatten(1, (scale.shape[1], -1)) * scale[..., None]).flatten(1)


class Weights:
    """Caches its results, so that tied weights are one tensor, and the budget's search rounds nothing twice."""

    def __init__(
        self, graph: Graph, statistics: Statistics | LayerMoments | None, block_size: int, owners: Container[Node] = ()
    ) -> None:
        """The layers in `owners` have their weights fitted to their input, whoever else reads those."""
        self._owners = owners
        self._statistics, self._block_size, self._readers = statistics, block_size, layers.readers_in(graph)
        self._filters: dict[Hashable, Constant] = {}
        self._biases: dict[Hashable, Value | None] = {}

    def filter(self, node: Node, weights: Constant, bits: int, one_scale: bool = False) -> Constant:
        key = weights, node.op.channel_axis, bits, one_scale
        if key not in self._filters:
            self._filters[key] = self._quantized(node, weights, bits, one_scale)
        return self._filters[key]

    def bias(self, node: Node, filter: Constant) -> Value | None:
        """In float, less what the filter's rounding errors add on average."""
        if (key := (node, filter)) not in self._biases:
            bias = node.bias
            if moments := self._statistics and self._statistics.moments_of(node):
                errors = as_matrix(node, node.filter.tensor()) - decoded(node, filter)
                shift = (errors.unflatten(0, (groups_of(node), -1)) @ moments.mean[..., None]).flatten()
                bias = Constant.of(shift + bias.tensor(), bias.name) if bias else Constant.of(shift, "bias")
            self._biases[key] = bias
        return self._biases[key]

    def _quantized(self, node: Node, weights: Constant, bits: int, one_scale: bool) -> Constant:
        # Making up for errors suits one input, and would harm the other readers of tied weights.
        alone = node in self._owners or (node.op.is_layer and len(self._readers[weights]) == 1)
        moments = self._statistics.moments_of(node) if alone and self._statistics else None
        covariance = moments.covariance() if moments else None
        if bits == 4 and covariance is not None:
            power = covariance.diagonal(dim1=1, dim2=2).flatten()[: weights.shape[1]]
            scales = _scales(node, weights, self._block_size, power)
        else:
            scales = _scales_without_data(node, weights, self._block_size if bits == 4 else None)
        if bits == 4:
            encoding = Encoding("int4", Constant.of(scales, f"{weights.name}.scales"))
        elif one_scale:
            scales = scales.max().expand_as(scales)
            encoding = Encoding("int8", float(scales[0]))
        else:
            encoding = Encoding("int8", scales.flatten(), axis=node.op.channel_axis)
        if covariance is not None:
            integers = _rounded(node, weights, scales, encoding, lambda: covariance, None).tensor()
            return Constant.of(integers, weights.name, encoding=encoding)
        assumed = _assumptions(node) if alone else None
        how = "rounded", bits, self._block_size, one_scale, node.op.channel_axis, assumed
        return _rounded(node, weights, scales, encoding, assumed and partial(_assumed_covariance, *assumed), how)


def rows_are_alike(node: Node, weights: Constant) -> bool:
    """Whether one scale for all would cost no row more than half a bit."""
    scales = _scales_without_data(node, weights, None)
    return bool(scales.min() >= scales.max() * 0.5**0.5)


def _scales_without_data(node: Node, weights: Constant, block: int | None) -> Tensor:
    return cached((block, node.op.channel_axis), weights, lambda: _scales(node, weights, block, None))


def _scales(node: Node, weights: Constant, block: int | None, power: Tensor | None) -> Tensor:
    """For each row, or for each block of one."""
    peaks = torch.empty(weights.shape[node.op.channel_axis], 1)
    blocks = torch.empty(len(peaks), weights.shape[1] // block if block else 0, dtype=torch.float16)
    for rows, matrix in row_slabs(node, weights):
        peaks[rows] = rounding.row_peaks(matrix)
        if block:
            blocks[rows] = rounding.block_scales(matrix, block, power)
    if not peaks.isfinite().all():
        raise ConversionError(f"the weights of '{layers.path_of(node)}' hold NaN or infinity, and cannot be quantized")
    return blocks if block else rounding.row_scales(peaks)


def _rounded(
    node: Node, weights: Constant, scales: Tensor, encoding: Encoding, covariance: _Covariance, how: Hashable
) -> Constant:
    """Rows round independently of each other, so the integers can be had in slabs."""
    axis, groups = node.op.channel_axis, groups_of(node) if covariance else 1
    limits = (-8, 7) if encoding.dtype == "int4" else (-127, 127)

    def part(box: Box, read: SlabReader) -> Tensor:
        rows = box[axis] if groups == 1 else slice(0, len(scales))
        matrix = matrix_rows(node, weights, rows, read)
        if covariance:
            q = gptq.compensated(matrix, scales[rows].float(), limits, covariance(), groups)
        else:
            q = rounding.nearest(matrix, scales[rows], limits)
        shape = (*weights.shape[:axis], len(q), *weights.shape[axis + 1 :])
        within = slice(box[axis].start - rows.start, box[axis].stop - rows.start)
        return as_filter(node, q, shape)[(*box[:axis], within, *box[axis + 1 :])]

    result = Constant(weights.type.encoded(encoding), None, 1, weights.name)
    result.part, result.how = part, None if how is None else (how, [weights])
    least = weights.numel() if axis or groups > 1 else weights.numel() // len(scales)
    result.slab = max(COMPENSATED_SLAB if covariance else SLAB, least)
    return result


def integer_bias(node: Node, bias: Value | None, filter: Constant, x: Value) -> tuple[Constant, Constant]:
    """The filter and bias of an integer kernel. A channel whose bias would overflow gets coarser weights."""
    channels, old = filter.shape[node.op.channel_axis], torch.as_tensor(scale_of(filter))
    real = bias if isinstance(bias, Constant) else Constant.of(torch.zeros(channels), "bias")
    wide = x.dtype == torch.int16
    needed = real.tensor().abs() / (scale_of(x) * 2 ** (38 if wide else 30))
    if (needed > old).any():
        new, q = torch.maximum(needed, old), as_matrix(node, filter.tensor())
        q = as_filter(node, (q * (old / new)[:, None]).round(), filter.shape)
        filter = encoded(filter, lambda: q, Encoding("int8", new, axis=node.op.channel_axis))
    scale = scale_of(filter) * scale_of(x)
    integers = (real.tensor().double() / scale).round()
    if wide and node.op in (tfl.fully_connected, tfl.conv_2d):  # int32 is faster, where no input can overflow it
        sums = as_matrix(node, filter.tensor()).abs().sum(1, dtype=torch.int32)
        wide = bool((sums * 2.0**15 + integers.abs()).max() >= 2**31 - 2**15)
    return filter, encoded(real, lambda: integers, Encoding("int64" if wide else "int32", scale))


def _assumptions(node: Node) -> tuple[tuple[int, ...], bool, int] | None:
    """The window, whether the input is rectified, and the width of a block. None if nothing can be assumed."""
    window, rectified = node.filter.shape[1:-1], layers.is_rectified(node.x)
    if not layers.has_patches(node) or not (rectified or math.prod(window) > 1):
        return None
    return window, rectified, layers.block_width(node)


def _assumed_covariance(window: tuple[int, ...], rectified: bool, width: int) -> Tensor:
    """What holds for images in general: neighbours are alike, and a ReLU's results have a positive mean."""
    taps = torch.cartesian_prod(*(torch.arange(float(size)) for size in window or (1, 1)))
    near = NEIGHBOURS ** torch.cdist(taps, taps) + 0.05 * torch.eye(len(taps))
    return (torch.kron(torch.eye(width // len(taps)), near) + RECTIFIED * rectified)[None]
