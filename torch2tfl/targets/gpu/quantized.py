"""Quantized and float16 weights in the forms that the accelerator reads. This comes after quantization."""

import torch

from torch2tfl.ir import Constant, Layout, Node, Replacement, Value, current_builder, mapped
from torch2tfl.ir.sizes import static
from torch2tfl.ops import tfl
from torch2tfl.targets.gpu.layers import with_groups_merged
from torch2tfl.transforms import RuleSet
from torch2tfl.transforms.expansions.quantized import stride_as_slice

RULES = RuleSet()


@RULES.rule(tfl.dequantize)
def weights_in_float16(node: Node) -> Value | None:
    """It cannot dequantize by channel, and a layer whose weights are computed has faults."""
    x = node.x
    if isinstance(x, Constant) and x.encoding and x.encoding.dtype == "int8":
        return tfl.dequantize(x.dequantized(torch.float16))
    return None


@RULES.rule(tfl.gather)
def widen_after_gathering(node: Node) -> Value | None:
    half = _half(node.x)
    return half and tfl.cast(node.again(x=half), dtype=torch.float32)


@RULES.rule(tfl.conv_2d)
def plain_pointwise_filter(node: Node) -> Value | None:
    """It runs an int8 filter of one tap as a linear layer, without its groups or stride."""
    if node.filter.dtype != torch.int8 or node.filter.shape[1:3] != (1, 1):
        return None
    groups = node.x.shape[3] // node.filter.shape[3]
    if static(groups) and groups > 1:
        return node.again(filter=with_groups_merged(node.filter, groups, groups))
    if node.stride == [1, 1]:
        return None
    return stride_as_slice(node)


@RULES.rule()
def other_constants_in_float32(node: Node) -> Replacement:
    """Only layers and arithmetic read float16."""
    if node.op.is_layer or (node.op.layout is Layout.ELEMENTWISE and node.op is not tfl.select):
        return None
    inputs = [mapped(torch.Tensor.float, "widened", torch.float32, h) if (h := _half(x)) else x for x in node.inputs]
    return None if inputs == node.inputs else current_builder().copy(node, inputs)


def _half(x: Value | None) -> Constant | None:
    """The float16 constant that a value is widened from."""
    widening = x and x.made_by(tfl.dequantize)
    return widening.x if widening and isinstance(widening.x, Constant) and widening.x.dtype == torch.float16 else None
