"""Quantized and float16 weights in the forms that the accelerator reads. This comes after quantization."""

from dataclasses import replace

import torch

from torch2tfl.ops import quantized, tfl
from torch2tfl.ops.declare import Layout
from torch2tfl.ops.graph import Constant, Graph, Node, Value

_LAYERS = (tfl.fully_connected, tfl.conv_2d, tfl.depthwise_conv_2d, tfl.transpose_conv)


def with_readable_weights(graph: Graph) -> Graph:
    """This changes the nodes, as a sweep would lose the encodings."""
    nodes: list[Node] = []
    halves: dict[Value, Constant] = {}  # by the results of their DEQUANTIZE
    for node in graph.nodes:
        if node.op is quantized.dequantize and isinstance(node.x, Constant):
            if node.x.dtype == torch.int8 and not isinstance(node.x.encoding.scale, Constant):
                node.inputs = [_as_half(node.x)]
            if node.x.dtype == torch.float16:
                halves[node.out] = node.x
        elif node.op is tfl.gather and node.x in halves:
            nodes.append(Node(tfl.gather, [halves[node.x], node.index], node.attrs, node.origin))
            nodes[-1].outputs = [Value(node.out.shape, torch.float16, nodes[-1])]
            node.op, node.inputs, node.attrs = tfl.cast, [nodes[-1].out], {"dtype": torch.float32}
        elif node.op not in _LAYERS and (node.op.layout is not Layout.ELEMENTWISE or node.op is tfl.select):
            node.inputs = [_widened(halves[x]) if x in halves else x for x in node.inputs]
        nodes.append(node)
    return replace(graph, nodes=nodes).pruned()


def _as_half(weights: Constant) -> Constant:
    """It cannot dequantize by channel, and a layer whose weights are computed has faults."""
    encoding = weights.encoding
    scale = torch.as_tensor(encoding.scale).view(-1, *[1] * (weights.ndim - 1 - encoding.axis))

    def recipe() -> torch.Tensor:
        return ((weights.tensor().float() - encoding.zero_point) * scale).half()

    return Constant.derived(weights.shape, torch.float16, recipe, [weights])


def _widened(half: Constant) -> Constant:
    return Constant.derived(half.shape, torch.float32, lambda: half.tensor().float(), [half])
