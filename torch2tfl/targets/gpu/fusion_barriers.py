"""Keeping the accelerator from merging neighbours where that changes the result.

It merges a padding, or a constant factor or term, into a layer or a pool. On the way it forgets the padding's value,
a layer's groups, and that the tensor between them may be an output. It merges nothing across a subtraction of zero.
"""

from torch2tfl.ir import Constant, Graph, Node, Value, current_builder, with_outputs
from torch2tfl.ir.sizes import same
from torch2tfl.ops import tfl
from torch2tfl.targets.gpu.axis_workarounds import is_bottom
from torch2tfl.transforms import RuleSet

_POOLS = (tfl.average_pool_2d, tfl.max_pool_2d)


def with_barriers(graph: Graph) -> Graph:
    graph = RuleSet.of(dict.fromkeys((*_POOLS, tfl.conv_2d, tfl.depthwise_conv_2d, tfl.add), _apart))(graph)
    read = {x for node in graph.nodes for x in node.inputs}

    def fenced_if_read(position: int, y: Value) -> Value:
        if not (y.node and y in read and y.dtype.is_floating_point):
            return y
        current_builder().origin = y.node.origin
        return _fenced(y)

    return with_outputs(graph, fenced_if_read)


def _fenced(x: Value) -> Value:
    return tfl.sub(x, 0.0)


def _apart(node: Node) -> Value | None:
    if node.op is tfl.max_pool_2d and (pad := node.x.made_by(tfl.padv2)) and is_bottom(pad.value):
        return None
    if node.op in (*_POOLS, tfl.conv_2d, tfl.depthwise_conv_2d):
        padded = _is_padded(node.x) if node.op in _POOLS else node.x.made_by(tfl.padv2)
        grouped = node.op is tfl.conv_2d and not same(node.x.shape[3], node.filter.shape[3])
        scaled = grouped and (node.x.made_by(tfl.mul, tfl.add) or _is_padded(node.x))  # the padding merges first
        return node.again(x=_fenced(node.x)) if padded or scaled else None
    if node.op is tfl.add and any(map(_has_padded_channels, node.inputs)):
        return node.again(*(_fenced(x) if _has_padded_channels(x) else x for x in node.inputs))
    return None


def _is_padded(x: Value) -> bool:
    """It takes a concatenation with zeros for a padding too."""
    if not x.dtype.is_floating_point:
        return False
    pair = x.node.parts if x.node and x.node.op is tfl.concatenation and len(x.node.parts) == 2 else ()
    return bool(x.made_by(tfl.pad, tfl.padv2)) or any(isinstance(y, Constant) and not y.tensor().any() for y in pair)


def _has_padded_channels(x: Value) -> bool:
    return bool(x.node and _is_padded(x) and not same(x.node.inputs[0].shape[-1], x.shape[-1]))
