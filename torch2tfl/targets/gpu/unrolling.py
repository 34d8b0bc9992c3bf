"""Unrolling the loops whose number of steps is constant, as no GPU runtime has WHILE."""

from collections.abc import Sequence

from torch2tfl.ir import Constant, Node, Value, current_builder
from torch2tfl.ops import tfl
from torch2tfl.transforms import RuleSet

MOST_NODES = 2**14  # of one unrolled loop
MOST_WEIGHTS = 2**28  # elements, over all its steps: the GPU keeps a copy for each


UNROLLING = RuleSet()


@UNROLLING.rule(tfl.while_)
def unrolled(node: Node) -> Sequence[Value] | None:
    """An attempt that is given up leaves nodes that nothing reads, and those are pruned."""
    inner = [*node.body.walk(), *node.condition.walk()]
    if any(one.op is tfl.define for one in inner):
        return None
    weights = sum(x.numel() for one in inner for x in one.inputs if isinstance(x, Constant))
    builder, values = current_builder(), node.inputs
    limit = len(builder.nodes) + MOST_NODES
    for _ in range(min(MOST_NODES, MOST_WEIGHTS // max(weights, 1))):
        (going,) = builder.inline(node.condition, values)
        if not isinstance(going, Constant) or len(builder.nodes) > limit:
            return None
        if not going.tensor().item():
            return values
        values = builder.inline(node.body, values)
    return None
