"""Products and convolutions in the forms, and within the sizes, that the GPU computes rightly."""

import functools
from collections.abc import Iterable

import torch

from torch2tfl.ir import OPS, Constant, Graph, Node, Value
from torch2tfl.ir.sizes import ceil_div, is_one, numel, same_shape, static
from torch2tfl.ops import tfl
from torch2tfl.ops.layers import same_padding
from torch2tfl.ops.shaping import activated, expanded, joined, pieces, reshaped, swapped, with_rank
from torch2tfl.targets.gpu.faults import LANES, TEXTURE, WIDEST, assumed_crop
from torch2tfl.transforms import RuleSet

MOST_GROUPS = 64  # that become a convolution each

RULES = RuleSet()


def _zeros(count: int) -> Constant:
    return Constant.of(torch.zeros(count))


def _total(terms: Iterable[Value]) -> Value:
    return functools.reduce(tfl.add, terms)


@RULES.rule(tfl.batch_matmul)
def plain_product(node: Node) -> Value | None:
    """Two distinct tensors with the same batch, and no flags. The accelerator reads zeros instead of broadcasting."""
    x, y, shape = swapped(node.x) if node.adj_x else node.x, swapped(node.y) if node.adj_y else node.y, node.out.shape
    if isinstance(y, Constant) and is_one(numel(y.shape[:-2])):
        return reshaped(tfl.fully_connected(x, swapped(reshaped(y, y.shape[-2:]))), shape)
    if isinstance(x, Constant) and not isinstance(y, Constant):
        return swapped(tfl.batch_matmul(swapped(y), swapped(x)))
    if same_shape(x.shape[:-2], y.shape[:-2]):
        y = tfl.mul(y, 1.0) if x is y else y
        return None if x is node.x and y is node.y else tfl.batch_matmul(x, y)
    x, y, kept = with_rank(x, len(shape)), with_rank(y, len(shape)), len(shape) - 2
    while kept and is_one(y.shape[kept - 1]):  # the matrices that share their right side are its rows
        kept -= 1
    x = reshaped(x, (*x.shape[:kept], numel(x.shape[kept:-1]), x.shape[-1]))
    y = reshaped(y, (*y.shape[:kept], *y.shape[-2:]))
    return reshaped(tfl.batch_matmul(*(expanded(z, (*shape[:kept], *z.shape[-2:])) for z in (x, y))), shape)


@RULES.rule(tfl.fully_connected)
def product_of_tensors(node: Node) -> Value | None:
    """With weights that are no constant, FULLY_CONNECTED loses its bias."""
    if isinstance(node.filter, Constant):
        return None
    product = tfl.batch_matmul(with_rank(node.x, max(node.x.ndim, 2)), swapped(node.filter))
    return activated(reshaped(tfl.add(product, node.bias) if node.bias else product, node.out.shape), node.activation)


@RULES.rule(*(op for op in OPS.values() if op.is_layer))
def constant_bias(node: Node) -> Value | None:
    if node.bias is None or isinstance(node.bias, Constant) or not static(*node.bias.shape):
        return None
    plain = node.again(bias=_zeros(node.bias.shape[0]), activation="NONE")
    return tfl.add(plain, node.bias, activation=node.activation)


@RULES.rule(tfl.conv_2d)
def groups_in_whole_lanes(node: Node) -> Value | None:
    """Other groups give zeros. Neighbouring ones merge, with zeros between their weights, until they fit."""
    (out, _, _, depth), channels = node.filter.shape, node.x.shape[3]
    if not static(out, depth, channels) or channels == depth:
        return None
    groups = channels // depth
    if not isinstance(node.filter, Constant):
        operands = pieces(node.x, 3, depth), pieces(node.filter, 0, out // groups), pieces(node.bias, 0, out // groups)
        return joined(list(map(node.again, *operands)), 3) if groups <= MOST_GROUPS else None
    fitting = (n for n in (1, 2, 4) if groups % n == 0 and n * depth % LANES == n * out // groups % LANES == 0)
    if (merged := next(fitting, groups)) == 1:
        return None
    return node.again(filter=with_groups_merged(node.filter, groups, merged))


def with_groups_merged(filter: Constant, groups: int, merged: int) -> Constant:
    out, height, width, depth = filter.shape
    places = torch.nn.functional.one_hot(torch.arange(out) // (out // groups) % merged, merged).bool()

    def recipe() -> torch.Tensor:
        return torch.where(places[:, None, None, :, None], filter.tensor()[:, :, :, None], 0).flatten(3)

    return Constant.derived(filter.type._replace(shape=(out, height, width, merged * depth)), recipe, [filter])


@RULES.rule(tfl.depthwise_conv_2d)
def one_filter_for_each_channel(node: Node) -> Value | None:
    """Filters cannot share a channel if they are no constant, and read the wrong one if they have a single tap."""
    channels, out = node.x.shape[3], node.out.shape[3]
    shareable = isinstance(node.filter, Constant) and node.filter.shape[1:3] != (1, 1)
    if shareable or not static(channels, out) or channels == out:
        return None
    return node.again(x=tfl.gather(node.x, Constant.of((torch.arange(out) // (out // channels)).int()), axis=3))


@RULES.rule(tfl.transpose_conv)
def cropped_afterwards(node: Node) -> Value | None:
    if node.activation != "NONE":
        return activated(node.again(activation="NONE"), node.activation)
    if node.padding == "VALID" or not static(*node.size, *node.x.shape[1:3], *node.filter.shape):
        return None
    axes = list(zip(node.x.shape[1:3], node.size, node.filter.shape[1:3], node.stride, strict=True))
    crops = [same_padding(size, window, step)[0] for _, size, window, step in axes]
    if crops == [assumed_crop(given, window, step) for given, _, window, step in axes]:
        return None
    whole = [max((given - 1) * step + window, size) for given, size, window, step in axes]
    return tfl.slice(node.again(size=whole, padding="VALID"), begin=[0, *crops, 0], size=list(node.out.shape))


@RULES.rule(tfl.fully_connected, tfl.conv_2d, tfl.transpose_conv)
def weights_within_a_texture(node: Node) -> Value | None:
    """Weights that exceed a texture give zeros. It has a column for four results, and a row for four terms."""
    (out, *window, depth), last = node.filter.shape, node.x.ndim - 1
    if not static(*node.filter.shape, node.x.shape[last]) or node.x.shape[last] != depth:
        return None
    if out > WIDEST:
        filters = pieces(node.filter, 0, WIDEST)
        biases = pieces(node.bias, 0, WIDEST) if node.bias else [None] * len(filters)
        return joined([node.again(filter=w, bias=b) for w, b in zip(filters, biases, strict=True)], last)
    most = TEXTURE // max(numel(window), 1) * LANES
    if not 0 < most < depth:
        return None
    pairs = enumerate(zip(pieces(node.x, last, most), pieces(node.filter, node.filter.ndim - 1, most), strict=True))
    terms = (node.again(x, w, _zeros(out) if i else node.bias, activation="NONE") for i, (x, w) in pairs)
    return activated(_total(terms), node.activation)


@RULES.rule(tfl.batch_matmul)
def product_within_a_texture(node: Node) -> Value | None:
    """The right side is the weights, with all its matrices below each other."""
    if not static(*node.y.shape):
        return None
    (*batch, depth, out), last = node.y.shape, node.y.ndim - 1
    if out > WIDEST:
        return joined([node.again(y=y) for y in pieces(node.y, last, WIDEST)], last)
    if depth > WIDEST:
        return _total(map(node.again, pieces(node.x, last, WIDEST), pieces(node.y, last - 1, WIDEST)))
    most = TEXTURE // max(ceil_div(depth, LANES), 1)
    if numel(batch) <= most:
        return None
    sides = (pieces(reshaped(z, (numel(batch), *z.shape[-2:])), 0, most) for z in node.inputs)
    return reshaped(joined(list(map(node.again, *sides)), 0), node.out.shape)


def with_tied_tables_split(graph: Graph) -> Graph:
    """A table that is also a layer's weights is read in the pieces that the layer will have, and so stored once."""
    filters = [node.filter for node in graph.walk() if node.op is tfl.fully_connected]
    wide = {weights for weights in filters if isinstance(weights, Constant) and weights.shape[0] > WIDEST}

    def split(node: Node) -> Value | None:
        if node.op is tfl.fully_connected and node.filter in wide:
            return weights_within_a_texture(node)
        if node.op is not tfl.gather or node.axis or node.x not in wide:
            return None
        index = reshaped(node.index, (*node.index.shape, 1))
        first, *others = pieces(node.x, 0, WIDEST)
        rows = tfl.gather(first, tfl.minimum(node.index, WIDEST - 1), axis=0)
        for start, table in zip(range(WIDEST, node.x.shape[0], WIDEST), others, strict=True):
            within = tfl.maximum(tfl.sub(node.index, start), 0)
            within = within if table is others[-1] else tfl.minimum(within, WIDEST - 1)
            rows = tfl.select(tfl.less(index, start), rows, tfl.gather(table, within, axis=0))
        return rows

    return RuleSet.of(dict.fromkeys((tfl.fully_connected, tfl.gather), split))(graph) if wide else graph
