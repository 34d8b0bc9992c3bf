"""Identities of scans, before they become loops."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from torch2tfl.ir import Builder, Constant, Graph, Layout, Node, Value, constant, current_builder, transform
from torch2tfl.ir.sizes import is_one, known, numel, same, same_shape, typical
from torch2tfl.ops import tfl
from torch2tfl.ops.quantized import came_quantized
from torch2tfl.ops.shaping import activated, joined, part, reshaped, transposed, with_rank
from torch2tfl.transforms import RuleSet

MOST_PACKED = 640 * 2**10  # bytes of weights that a round of a loop may go through, so that they stay in the L2 cache
WIDEST_PAIRED = 1100  # elements that a step reads. For more, joining the inputs costs what the shared operators save

SHORT_SUM = 32  # terms, few enough that the processor starts on the next sum before it has finished this one
FEWEST_SUMS = 4  # that pay for adding them up

RULES, WITHIN_A_STEP = RuleSet(), RuleSet()


@WITHIN_A_STEP.rule(tfl.fully_connected, tfl.batch_matmul)
def in_short_sums(node: Node) -> Value | None:
    """In a product of one row, each term waits for the one before. A grouped convolution breaks these chains."""
    (x, weights), bias = node.inputs[:2], node.bias if node.op is tfl.fully_connected else None
    if not isinstance(weights, Constant) or not node.is_static or not node.attrs.get("adj_y", True):
        return None
    *directions, width, depth = weights.shape
    count, groups = numel(directions), depth // SHORT_SUM
    if depth % SHORT_SUM or groups < FEWEST_SUMS or x.shape[-1] != depth or x.shape[:-1] != (*directions, 1):
        return None
    if x.dtype != torch.float32 or weights.uses > 1 or not isinstance(bias, Constant | None):
        return None
    filter = transposed(reshaped(weights, (count, width, groups, SHORT_SUM)), (0, 2, 1, 3))
    pixel, filter = reshaped(x, (1, 1, 1, count * depth)), reshaped(filter, (count * groups * width, 1, 1, SHORT_SUM))
    zeros = constant([0.0] * width, torch.float32)
    bias = joined([bias or zeros, *[zeros] * (count * groups - 1)], 0)
    sums = reshaped(tfl.conv_2d(pixel, filter, bias, stride=[1, 1], dilation=[1, 1]), (*directions, groups, width))
    return activated(tfl.sum(sums, axes=[len(directions)], keep_dims=True), node.attrs.get("activation", "NONE"))


@RULES.rule(tfl.slice)
def one_end_of_a_stack(node: Node) -> Value | None:
    """The last result of a scan may be a tensor that it carries, and the first needs only one step."""
    if not node.size or not is_one(node.size[0]) or is_one(node.x.shape[0]):
        return None
    both = node.x.made_only_for_this_by(tfl.concatenation)
    if both and both.axis and all(x.made_by(tfl.scan) for x in both.parts):
        return node.again(both.again(*(part(x, 0, node.begin[0], 1) for x in both.parts)), begin=[0, *node.begin[1:]])
    scan = node.x.made_by(tfl.scan)
    if not scan or (position := scan.outputs.index(node.x)) < scan.carried:
        return None
    first, last = (0, node.x.shape[0] - 1)[:: -1 if scan.backward else 1]
    carried, y = scan.step.outputs[: scan.carried], scan.step.outputs[position]
    if same(node.begin[0], last) and y in carried:
        row = scan.outputs[carried.index(y)]
    elif same(node.begin[0], first) and node.x.uses <= 1 and is_plain(scan.step):
        inputs = list(scan.inputs)
        for at in range(scan.carried, scan.carried + scan.read):
            inputs[at] = reshaped(part(inputs[at], 0, first, 1), inputs[at].shape[1:])
        row = current_builder().inline(scan.step, inputs)[position]
    else:
        return None
    return node.again(with_rank(row, node.x.ndim), begin=[0, *node.begin[1:]])


def weight_bytes(graph: Graph) -> int:
    constants = {x for node in graph.walk() for x in node.inputs if isinstance(x, Constant)}
    return sum(x.numel() * x.dtype.itemsize for x in constants)


def is_plain(step: Graph) -> bool:
    """Whether it may be copied at will: it draws no numbers, finds no size, and did not come quantized."""
    return not came_quantized(step) and not any(
        node.op.graphs or node.op.random or (node.op is tfl.define and node.x not in step.inputs) for node in step.nodes
    )


def weights_outside_scans(graph: Graph) -> set[Hashable]:
    """Their lineages. In another form within a scan, they would be stored twice."""
    rest = replace(graph, nodes=[node for node in graph.nodes if node.op is not tfl.scan])
    return {x.lineage for x in (*graph.shared, *rest.weights())}


def pair_directions(graph: Graph) -> Graph:
    """A scan and a like one that goes backwards are one scan, with a new first axis of two in all that a step computes.

    A small step's time goes mostly into starting its operators, and then there are half as many.
    """
    scans = [node for node in graph.nodes if node.op is tfl.scan]
    if len(scans) < 2:
        return graph
    alone = weights_outside_scans(graph)
    nodes, steps = list(graph.nodes), {}
    for a, b in itertools.pairwise(scans):
        if a not in nodes or not _may_pair(a, b, nodes, alone) or not (step := _paired_step(a, b)):
            continue
        both = Node(tfl.scan, a.inputs + b.inputs, a.attrs, a.origin)
        both.outputs, steps[both] = a.outputs + b.outputs, step
        nodes = [both if node is b else node for node in nodes if node is not a]

    def visit(node: Node, inputs: list[Value]) -> Sequence[Value]:
        return _paired(node, inputs, steps[node]) if node in steps else current_builder().copy(node, inputs)

    return transform(replace(graph, nodes=nodes), visit) if steps else graph


def _may_pair(a: Node, b: Node, nodes: list[Node], alone: set[Hashable]) -> bool:
    between, own = nodes[nodes.index(a) : nodes.index(b) + 1], a.carried + a.read
    return (
        (a.backward, b.backward, a.carried, a.read, a.inputs[own:]) == (False, True, b.carried, b.read, b.inputs[own:])
        and set(a.outputs).isdisjoint(x for node in between for x in node.inputs)
        and all(x.dtype == torch.float32 and 0 < x.ndim < 4 for x in a.inputs[:own])
        and all(map(_alike, a.inputs, b.inputs))
        and all(known(size > 0) for x in a.inputs for size in x.shape)  # XNNPACK fails on an empty product
        and is_plain(a.step)
        and alone.isdisjoint(x.lineage for node in (a, b) for x in node.step.weights())
        and 2 * weight_bytes(a.step) <= MOST_PACKED
        and sum(typical(numel(x.shape), a.step.examples) for x in a.step.inputs[a.carried : own]) <= WIDEST_PAIRED
    )


def _alike(x: Value, y: Value) -> bool:
    return x.dtype == y.dtype and same_shape(x.shape, y.shape)


def _both(x: Value, y: Value, axis: int = 0) -> Value:
    return joined([reshaped(one, (*one.shape[:axis], 1, *one.shape[axis:])) for one in (x, y)], axis)


def _paired_step(a: Node, b: Node) -> Graph | None:
    """None unless the steps are the same but for their constants, and every operator can take the new axis."""
    one, other, own = a.step, b.step, a.carried + a.read
    if (len(one.nodes), len(one.outputs)) != (len(other.nodes), len(other.outputs)):
        return None
    inputs = [Value((2, *x.shape), x.dtype) for x in one.inputs[:own]] + one.inputs[own:]
    made: dict[tuple[Value, Value], Value] = dict(
        zip(zip(one.inputs, other.inputs, strict=True), inputs[:own], strict=False)
    )
    with Builder() as builder:
        for node, twin in zip(one.nodes, other.nodes, strict=True):
            builder.origin = node.origin
            if node.op is not twin.op or repr(node.attrs) != repr(twin.attrs):
                return None
            if node.op is tfl.define:
                builder.copy(node, node.inputs)
            elif result := _paired_node(node, twin, made):
                made[node.out, twin.out] = result
            else:
                return None
        outputs = [made[pair] for pair in zip(one.outputs, other.outputs, strict=True) if pair in made]
        return builder.finish(one, inputs, outputs) if len(outputs) == len(one.outputs) else None


def _paired_node(node: Node, twin: Node, made: dict[tuple[Value, Value], Value]) -> Value | None:
    operands = []
    for x, y in zip(node.inputs, twin.inputs, strict=True):
        if isinstance(x, Constant) and isinstance(y, Constant) and _alike(x, y):
            operands.append(_both(with_rank(x, node.out.ndim), with_rank(y, node.out.ndim)))
        elif (x, y) in made and x.ndim == node.out.ndim:
            operands.append(made[x, y])
        elif x or y:
            return None
    if node.op.layout is Layout.ELEMENTWISE and all(x.ndim == 1 + node.out.ndim for x in operands):
        return node.again(*operands)
    if node.op is tfl.slice:
        return node.again(*operands, begin=[0, *node.begin], size=[2, *node.size])
    if node.op is tfl.fully_connected and node.out.ndim == 2 and isinstance(node.filter, Constant):
        product = tfl.batch_matmul(*operands[:2], adj_y=True)
        return activated(tfl.add(product, operands[2]) if node.bias else product, node.activation)
    return None


def _paired(node: Node, inputs: list[Value], step: Graph) -> list[Value]:
    """From the inputs of both scans, the results of both."""
    count, own, half = node.carried, node.carried + node.read, len(inputs) // 2
    pairs = list(zip(inputs[:own], inputs[half:], strict=False))
    start, xs = (
        [_both(*pair) for pair in pairs[:count]],
        [_both(x, tfl.reverse(y, axis=0), 1) for x, y in pairs[count:]],
    )
    results = tfl.scan([*start, *xs, *inputs[own:half]], **(node.attrs | {"step": step}))

    def side(x: Value, axis: int, which: int) -> Value:
        return reshaped(part(x, axis, which, 1), x.shape[:axis] + x.shape[axis + 1 :])

    forward = [*(side(y, 0, 0) for y in results[:count]), *(side(y, 1, 0) for y in results[count:])]
    return [
        *forward,
        *(side(y, 0, 1) for y in results[:count]),
        *(tfl.reverse(side(y, 1, 1), axis=0) for y in results[count:]),
    ]
