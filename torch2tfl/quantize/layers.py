"""Nodes that have weights, seen alike: as a matrix with a row for each channel of the result."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch2tfl.ir import SLAB, Constant, Graph, Layout, Node, SlabReader, Value
from torch2tfl.ops import tfl
from torch2tfl.ops.layers import padded_nchw, window_of
from torch2tfl.ops.quantized import PACKED

WIDEST_BLOCK = 576  # inputs whose correlations are tracked together; time and memory grow with it
Readers = dict[Value, list[Node | None]]  # None stands for being an output, or for a reader in another signature
SMALLEST_TABLE = 16  # a table with shorter rows holds coordinates or the like, not embeddings


def weights_of(node: Node) -> Constant | None:
    """The filter of a layer whose weights are known, or the table of an embedding."""
    if node.op is tfl.gather:
        is_table = node.axis == 0 and node.x.ndim == 2 and isinstance(node.x, Constant)
        return node.x if is_table and node.x.dtype == torch.float32 and node.x.shape[1] >= SMALLEST_TABLE else None
    known = node.op.is_layer and all(x is None or isinstance(x, Constant) for x in (node.filter, node.bias))
    return node.filter if known and node.filter.numel() else None


def is_quantized(graph: Graph) -> bool:
    return any(node.op is tfl.fake_quantize or is_packed(node, *PACKED) for node in graph.walk())


def is_packed(node: Node, *kinds: str) -> bool:
    weights = weights_of(node)
    return bool(weights and weights.name.endswith(kinds))


def groups_of(node: Node) -> int:
    return node.x.shape[-1] // (1 if node.op.channel_axis else node.filter.shape[-1])


def as_matrix(node: Node, weights: Tensor) -> Tensor:
    """Each input channel's taps are side by side."""
    return weights.transpose(0, node.op.channel_axis).movedim(-1, 1).flatten(1)


def as_filter(node: Node, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    like = torch.empty(shape, device="meta").transpose(0, node.op.channel_axis).movedim(-1, 1)
    return matrix.reshape(like.shape).movedim(1, -1).transpose(0, node.op.channel_axis)


def matrix_rows(node: Node, weights: Constant, rows: slice, read: SlabReader) -> Tensor:
    box = tuple(rows if axis == node.op.channel_axis else slice(0, n) for axis, n in enumerate(weights.shape))
    return as_matrix(node, read(weights, box))


def row_slabs(node: Node, weights: Constant) -> Iterator[tuple[slice, Tensor]]:
    """The matrix, a few whole rows at a time."""
    read, count = SlabReader(), weights.shape[node.op.channel_axis]
    step = max(SLAB * count // weights.numel(), 1)
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        yield rows, matrix_rows(node, weights, rows, read)


def block_width(node: Node) -> int:
    """The matrix's columns fall into blocks of whole channels, the last padded."""
    taps, channels = math.prod(node.filter.shape[1:-1]), node.x.shape[-1] // groups_of(node)
    return taps * math.ceil(channels / math.ceil(channels / max(WIDEST_BLOCK // taps, 1)))


def has_patches(node: Node) -> bool:
    """Whether each result is the matrix times one vector of inputs: a row, or a window of an image."""
    return node.op.is_layer and (node.op.layout is Layout.LAST_AXIS or "dilation" in node.attrs)


def patches(node: Node, x: Tensor, most: int) -> Tensor:
    """Some of the vectors that the matrix multiplies: [count, groups, columns]."""
    if node.op.layout is Layout.LAST_AXIS:
        x = x.reshape(-1, 1, x.shape[-1])
        return x if len(x) <= most else x[torch.randperm(len(x))[:most]]
    (height, width), (down, across) = window_of(node), node.dilation
    x = padded_nchw(x, [height, width], node.stride, node.padding).permute(0, 2, 3, 1)
    x = x.unfold(1, height, node.stride[0]).unfold(2, width, node.stride[1])[..., ::down, ::across]
    at = torch.randperm(math.prod(x.shape[:3]))[:most]
    chosen = x[at // (x.shape[1] * x.shape[2]), at // x.shape[2] % x.shape[1], at % x.shape[2]]
    return chosen.reshape(len(at), groups_of(node), -1)


def path_of(node: Node) -> str:
    """A fused layer has the origin of its last part, but its weights keep their name."""
    weights = weights_of(node)
    return weights.name.rpartition(".")[0] if weights and "." in weights.name else node.origin.module


def readers_in(graph: Graph) -> Readers:
    readers: Readers = {weights: [None] for weights in graph.shared}
    for inner in graph.nested():
        for value in inner.outputs:
            readers.setdefault(value, []).append(None)
        for node in inner.nodes:
            for value in filter(None, node.inputs) if node.op is not tfl.shape else ():
                readers.setdefault(value, []).append(node)
    return readers


def is_rectified(x: Value) -> bool:
    while node := x.made_by(tfl.reshape, tfl.transpose, tfl.pad, tfl.mean, tfl.max_pool_2d, tfl.average_pool_2d):
        x = node.x
    return bool(x.made_by(tfl.relu, tfl.relu6) or (x.node and x.node.attrs.get("activation") in ("RELU", "RELU6")))


def floats(values: list[Value]) -> list[Value]:
    """Those that are float32, and computed when the file runs."""
    return [x for x in values if x is not None and x.dtype == torch.float32 and not isinstance(x, Constant)]
