"""Absorbing a permutation of the channels into the weights of the layers that read them.

Between layers, channels are only shuffled, sliced and concatenated. So each channel that a layer reads is some channel
of an earlier result: read runs of them from there in any order, and reorder the filter to match.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from torch2tfl.ir import Constant, Graph, Node, Value, constant, current_builder, transform
from torch2tfl.ir.sizes import numel, same, same_shape, static
from torch2tfl.ops import tfl

Channels = list[tuple[Value, int]]  # for each channel, the value that has it, and where
MOST_RUNS = 16


def absorb_shuffles(graph: Graph) -> Graph:
    """The graph is left as it is unless every shuffle goes."""
    if not any(map(_shuffle, graph.nodes)):
        return graph
    mixed: dict[Value, Channels] = {}

    def channels(x: Value) -> Channels:
        if x not in mixed and x.node and _joins_channels(x.node):
            return [pair for part in x.node.parts for pair in mixed.get(part) or _own(part)]
        return mixed.get(x) or _own(x)

    def visit(old: Node, inputs: list[Value | None]) -> Sequence[Value]:
        """Every node is kept for the readers that need it. What none of them needs is pruned."""
        results = current_builder().copy(old, inputs)
        if not (node := results[0].node):
            return results
        if shuffle := _shuffle(node):
            source = channels(shuffle[0])
            mixed[node.out] = [source[channel] for channel in shuffle[1]]
        elif not any(x in mixed for x in node.inputs):
            pass
        elif _joins_channels(node):
            mixed[node.out] = [pair for part in node.parts for pair in channels(part)]
        elif node.op is tfl.slice and same_shape(node.size[:-1], node.x.shape[:-1]):
            if static(node.begin[-1], node.size[-1]) and node.size[-1]:
                mixed[node.out] = channels(node.x)[node.begin[-1] :][: node.size[-1]]
        elif node.inputs[0] in mixed and (reader := _read(node, mixed[node.inputs[0]])):
            if isinstance(reader, Value):
                return [reader]
            mixed[node.out] = reader
        return results

    absorbed = transform(graph, visit)
    return graph if any(map(_shuffle, absorbed.nodes)) else absorbed


def _own(x: Value) -> Channels:
    return [(x, channel) for channel in range(x.shape[-1])]


def _joins_channels(node: Node) -> bool:
    last = node.op is tfl.concatenation and node.axis == node.out.ndim - 1
    return last and static(*(part.shape[-1] for part in node.parts))


def _shuffle(node: Node) -> tuple[Value, list[int]] | None:
    """If this ends a reshape, transpose, reshape that permutes only the last axis: its input, and the permutation."""
    swap = node.op is tfl.reshape and node.x.made_by(tfl.transpose)
    split = swap and swap.x.made_by(tfl.reshape)
    if not swap or not split or not split.x.ndim or not same_shape(split.x.shape, node.shape):
        return None
    kept = next((axis for axis, moved in enumerate(swap.perm) if axis != moved), 0)
    inner = split.shape[kept:]
    if not static(*inner) or not same(numel(inner), node.shape[-1]):
        return None
    order = np.arange(numel(inner)).reshape(inner).transpose([a - kept for a in swap.perm[kept:]])
    return split.x, order.ravel().tolist()


def _read(node: Node, channels: Channels) -> Value | Channels | None:
    """The node's result from the channels where they lie: a value, or channels again if it keeps them apart."""
    if node.op is tfl.pad:
        apart = same(node.before[-1], 0) and same(node.after[-1], 0)
    elif node.op in (tfl.conv_2d, tfl.fully_connected, tfl.depthwise_conv_2d):
        apart = node.op is tfl.depthwise_conv_2d
        if node.filter.shape[-1] != len(channels) or not all(
            x is None or isinstance(x, Constant) for x in node.inputs[1:]
        ):
            return None
    else:
        return None
    sources = {id(value): position for position, (value, _) in reversed(list(enumerate(channels)))}
    order = sorted(range(len(channels)), key=lambda i: (sources[id(channels[i][0])], channels[i][1]))
    groups = itertools.groupby(enumerate(channels[i] for i in order), lambda c: (id(c[1][0]), c[1][1] - c[0]))
    runs = [[pair for _, pair in run] for _, run in groups]
    if len(runs) > MOST_RUNS or (node.op is tfl.pad and not apart):
        return None
    parts = [_run_of(*run[0], len(run)) for run in runs]
    x = tfl.concatenation(parts, axis=parts[0].ndim - 1) if len(parts) > 1 else parts[0]
    index = constant(order, torch.int32)
    weights = {} if node.op is tfl.pad else {"filter": tfl.gather(node.filter, index, axis=node.filter.ndim - 1)}
    if node.op is tfl.depthwise_conv_2d:
        weights["bias"] = tfl.gather(node.bias, index, axis=0)
    result = node.again(x=x, **weights)
    return [(result, channel) for channel in np.argsort(order).tolist()] if apart else result


def _run_of(x: Value, first: int, count: int) -> Value:
    return x if count == x.shape[-1] else tfl.slice(x, begin=[0] * (x.ndim - 1) + [first], size=[*x.shape[:-1], count])
