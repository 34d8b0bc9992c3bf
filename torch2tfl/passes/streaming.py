"""Layers with few rows, in a model whose weights do not fit the cache.

XNNPACK's kernel takes a tile of rows through all the weights. With few rows, much of the time goes to the first tile,
which waits for the weights to come from memory, and to the last, which is partly empty.
"""

from torch2tfl.ir import Constant, Graph, Node, Value, constant
from torch2tfl.ir.sizes import ceil_div, numel, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import activated, reshaped, swapped
from torch2tfl.passes.layout import lay_out
from torch2tfl.transforms import RuleSet

CACHED = 2**23  # weights that a large cache holds
LEAST_CHANNELS = 256  # with fewer, moving the data costs more than is gained
FEW_ROWS = 64
FULL_COLUMNS = (16, 32, 64)  # rows that fill the kernel's tiles, once they are its columns
WIDEST = 2**14  # channels. A wider result is slow to transpose, and its bias of zeros would take room.
LAYER_TILE, CONVOLUTION_TILE = 6, 5  # rows, with AVX2, the one kind of processor on which this was measured

RULES = RuleSet()


def stream_weights(graph: Graph) -> Graph:
    layers = [node for node in graph.nodes if _suits_the_left(node) or _suits_a_convolution(node)]
    return lay_out(RULES(graph)) if sum(layer.filter.numel() for layer in layers) >= CACHED else graph


def _rows(node: Node) -> int:
    """Of a layer that is worth changing, and else 0."""
    if node.op is not tfl.fully_connected or not static(*node.x.shape):
        return 0
    if not all(isinstance(x, Constant) for x in node.inputs[1:] if x):
        return 0
    return numel(node.x.shape[:-1]) if node.x.shape[-1] >= LEAST_CHANNELS else 0


def _suits_the_left(node: Node) -> bool:
    rows = _rows(node)
    return rows in FULL_COLUMNS and (node.filter.shape[0] <= WIDEST or rows < FEW_ROWS)


def _suits_a_convolution(node: Node) -> bool:
    rows = _rows(node)
    layer, convolution = (tile * ceil_div(rows, tile) for tile in (LAYER_TILE, CONVOLUTION_TILE))
    return LAYER_TILE < rows <= FEW_ROWS and convolution < layer and node.filter.shape[0] <= WIDEST


@RULES.rule(tfl.fully_connected)
def weights_on_the_left(node: Node) -> Value | None:
    """x W^T is (W x^T)^T. The kernel reads its left side at an even pace, and from the file itself."""
    if not _suits_the_left(node):
        return None
    y = tfl.batch_matmul(node.filter, reshaped(node.x, (1, _rows(node), node.x.shape[-1])), adj_y=True)
    if node.bias:
        y = tfl.add(y, reshaped(node.bias, (y.shape[1], 1)), activation=node.activation)
    return reshaped(swapped(y if node.bias else activated(y, node.activation)), node.out.shape)


@RULES.rule(tfl.fully_connected)
def as_a_convolution(node: Node) -> Value | None:
    """Its kernel fetches weights ahead. The stride skips nothing, but without one XNNPACK would use the layer's."""
    if not _suits_a_convolution(node):
        return None
    outputs, inputs = node.filter.shape
    x, filter = reshaped(node.x, (1, _rows(node), 1, inputs)), reshaped(node.filter, (outputs, 1, 1, inputs))
    bias = node.bias or constant([0.0] * outputs, node.out.dtype)
    y = tfl.conv_2d(x, filter, bias, stride=[1, 2], dilation=[1, 1], activation=node.activation)
    return reshaped(y, node.out.shape)
