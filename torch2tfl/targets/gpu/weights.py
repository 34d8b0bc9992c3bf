"""Quantized and float16 weights in the forms that the accelerator reads. This comes after quantization."""

from dataclasses import replace

import torch

from torch2tfl.ops import quantized, tfl
from torch2tfl.ops.declare import Layout
from torch2tfl.ops.graph import Constant, Graph, Node, Value
from torch2tfl.ops.sizes import static
from torch2tfl.targets.gpu.layers import with_groups_merged
from torch2tfl.targets.sweeping import decoded

_LAYERS = (tfl.fully_connected, tfl.conv_2d, tfl.depthwise_conv_2d, tfl.transpose_conv)


def with_readable_weights(graph: Graph) -> Graph:
    """This changes the nodes."""
    nodes: list[Node] = []
    halves: dict[Value, Constant] = {}  # by the results of their DEQUANTIZE
    for node in graph.nodes:
        if node.op is quantized.dequantize and isinstance(node.x, Constant):
            if node.x.dtype == torch.int8 and not isinstance(node.x.encoding.scale, Constant):
                # It cannot dequantize by channel, and a layer whose weights are computed has faults.
                node.inputs = [decoded(node.x, torch.float16)]
            if node.x.dtype == torch.float16:
                halves[node.out] = node.x
        elif node.op is tfl.gather and node.x in halves:
            nodes.append(Node(tfl.gather, [halves[node.x], node.index], node.attrs, node.origin))
            nodes[-1].outputs = [Value(node.out.shape, torch.float16, nodes[-1])]
            node.op, node.inputs, node.attrs = tfl.cast, [nodes[-1].out], {"dtype": torch.float32}
        elif node.op is tfl.conv_2d and node.filter.dtype == torch.int8 and node.filter.shape[1:3] == (1, 1):
            nodes += _made_plain(node)
        elif node.op not in _LAYERS and (node.op.layout is not Layout.ELEMENTWISE or node.op is tfl.select):
            node.inputs = [_widened(halves[x]) if x in halves else x for x in node.inputs]
        nodes.append(node)
    return replace(graph, nodes=nodes).pruned()


def _made_plain(node: Node) -> list[Node]:
    """It runs an int8 filter of one tap as a linear layer, without its groups or stride. Returns what must precede."""
    x, groups = node.x, node.x.shape[3] // node.filter.shape[3]
    if static(groups) and groups > 1:
        node.inputs[1] = with_groups_merged(node.filter, groups, groups)
    if node.stride == [1, 1]:
        return []
    steps = {"begin": [0] * 4, "end": list(x.shape), "strides": [1, *node.stride, 1]}
    skipping = Node(tfl.strided_slice, [x], steps, node.origin)
    skipping.outputs = [Value((*node.out.shape[:3], x.shape[3]), x.dtype, skipping)]
    skipping.out.encoding = x.encoding
    node.inputs[0], node.attrs = skipping.out, node.attrs | {"stride": [1, 1]}
    return [skipping]


def _widened(half: Constant) -> Constant:
    return Constant.derived(half.shape, torch.float32, lambda: half.tensor().float(), [half])
