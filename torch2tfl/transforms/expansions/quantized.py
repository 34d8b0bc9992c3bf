"""Quantized operators, from forms of them that more kernels get right."""

from torch2tfl.ir import Node, Value
from torch2tfl.ops import tfl


def through_floats(node: Node) -> Value:
    """An operator of one input, between a DEQUANTIZE and a QUANTIZE."""
    return tfl.quantize(node.again(tfl.dequantize(node.x), encoding=None), encoding=node.out.encoding)


def stride_as_slice(node: Node) -> Value:
    """A convolution of one tap, on only the pixels that its stride reaches."""
    skipping = tfl.strided_slice(node.x, begin=[0] * 4, end=list(node.x.shape), strides=[1, *node.stride, 1])
    return node.again(x=skipping, stride=[1, 1])
