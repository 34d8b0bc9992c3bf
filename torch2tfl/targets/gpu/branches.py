"""Computing both ways of a branch and selecting between their results, as no GPU runtime has IF."""

import functools
from collections.abc import Sequence

from torch2tfl.ir import Constant, Graph, Node, Role, Value, current_builder
from torch2tfl.ir.sizes import expression, same
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import reshaped
from torch2tfl.transforms import RuleSet

_DIVISIONS = (tfl.div, tfl.floor_div, tfl.floor_mod)

BOTH_WAYS = RuleSet()


@BOTH_WAYS.rule(tfl.if_)
def selected(node: Node) -> Sequence[Value] | None:
    """Branches inside have been replaced already. SELECT passes on nothing of the other way, not even its NaN."""
    pairs = zip(node.then.outputs, node.otherwise.outputs, strict=True)
    alike = all(x.ndim == y.ndim and all(map(same, x.shape, y.shape)) for x, y in pairs)
    if not (alike and _always_ends(node.then) and _always_ends(node.otherwise)):
        return None
    builder, condition = current_builder(), reshaped(node.inputs[0], ())
    results = [
        builder.inline(way, node.inputs[1:], functools.partial(_harmless, condition, way is node.then))
        for way in (node.then, node.otherwise)
    ]
    builder.origin = node.origin
    return [x if x is y else tfl.select(condition, x, y) for x, y in zip(*results, strict=True)]


def _always_ends(way: Graph) -> bool:
    """On inputs that it is not meant for, a loop may go on for ever, and a size from the data may be invalid."""
    known = current_builder().definitions
    return not any(
        node.op.graphs or (node.op is tfl.define and expression(node.size) not in known) for node in way.nodes
    )


def _harmless(condition: Value, when: bool, node: Node, inputs: list[Value]) -> Sequence[Value]:
    """While its way is not taken, a node gets 0 for each index and 1 for an integer divisor, so that it cannot fail."""
    if node.op is tfl.define:
        return inputs
    spare = {at: 0 for at, role in enumerate(node.op.roles) if role is Role.INDEX}
    if node.op in _DIVISIONS and not node.out.dtype.is_floating_point:
        spare[1] = 1
    for at, number in spare.items():
        if not isinstance(x := inputs[at], Constant):
            inputs[at] = tfl.select(condition, x, number) if when else tfl.select(condition, number, x)
    return current_builder().copy(node, inputs)
