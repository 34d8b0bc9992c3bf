"""Long attention a few heads at a time, so that the scores stay in the cache from one product to the next."""

import torch

from torch2tfl.ir import Layout, Node, Value
from torch2tfl.ir.sizes import ceil_div, numel
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import joined, part, resized
from torch2tfl.passes.regions import Region, Span, plan, whole
from torch2tfl.transforms import RuleSet

CACHED = 2**20  # scores
LEAST = 3 * CACHED  # of all the heads. With fewer, the slices cost what the cache gains.
MOST_PIECES, MOST_STEPS = 16, 5

RULES = RuleSet()


@RULES.rule(tfl.batch_matmul, once=True)
def head_by_head(node: Node) -> Value | None:
    if not node.is_static or node.adj_x or node.out.ndim < 3 or (count := numel(node.x.shape)) < LEAST:
        return None
    if node.out.dtype != torch.float32:  # only floats are computed by regions
        return None
    axis = max(range(node.out.ndim - 2), key=node.out.shape.__getitem__)
    heads, steps = node.out.shape[axis], _steps_to_a_product(node.x)
    size = ceil_div(heads, min(count // CACHED, MOST_PIECES))
    if not steps or size == heads or not all(step.is_static for step in steps):
        return None

    def computed(x: Value, region: Region) -> Value:
        if x.node and x.node in steps and (found := plan(x.node, region)):
            return x.node.again(*map(computed, x.node.inputs, found.inputs))
        return next((part(x, at, span.begin, span.size) for at, span in enumerate(region) if span), x)

    spans = [Span(start, min(size, heads - start)) for start in range(0, heads, size)]
    steps.append(node)
    return joined([computed(node.out, resized(whole(node.out), axis, span)) for span in spans], axis)


def _steps_to_a_product(x: Value) -> list[Node]:
    """The operators that alone lead from a product to `x`, and that product. Empty if there is none."""
    steps: list[Node] = []
    while len(steps) < MOST_STEPS and (step := x.node) and x.uses <= 1:
        steps.append(step)
        if step.op is tfl.batch_matmul:
            return steps
        if step.op is not tfl.softmax and step.op.layout is not Layout.ELEMENTWISE:
            break
        x = step.inputs[0]
    return []
