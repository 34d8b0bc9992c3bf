"""A table that is also the last layer's weights is fitted to that layer, whose errors matter far more than a lookup's.

The layer is smoothed and rotated as if the weights were its own. The lookup then reads those, and undoes both.
"""

import functools
from collections.abc import Sequence

import torch

from torch2tfl.ir import Graph, Node, Role
from torch2tfl.ops import tfl
from torch2tfl.quantize.layers import readers_in, weights_of
from torch2tfl.quantize.plan import Plan
from torch2tfl.quantize.rescaling import Rescaling, Step, times


def tied_heads(graph: Graph, plan: Plan) -> dict[Node, list[Node]]:
    """Each dense layer that shares its weights only with lookups of its own mode, and those.

    One beside another layer is left out, as smoothing would move factors between the two, where no lookup finds them.
    """
    readers, found = readers_in(graph), {}
    for head in graph.nodes:
        if head.op is tfl.fully_connected and weights_of(head) and plan[head].mode.bits:
            others = [node for node in readers[head.filter] if node is not head]
            lookups = [
                n for n in others if n and n.op is tfl.gather and weights_of(n) and plan[n].mode is plan[head].mode
            ]
            neighbours = filter(None, [head.x.node, *readers.get(head.out, [])])
            if lookups and lookups == others and not any(node.op.is_layer for node in neighbours):
                found[head] = lookups
    return found


def untying(graph: Graph, plan: Plan) -> Rescaling:
    changes = Rescaling()
    for head in tied_heads(graph, plan):
        changes.change(head, Role.WEIGHTS, times(torch.ones(head.filter.shape[1])))
    return changes


def tie(changes: Rescaling, head: Node, lookups: Sequence[Node], steps: Sequence[Step]) -> None:
    """`steps` are those that the head's input has gained. Each also undoes, in a row, what was done to the weights."""
    for lookup in lookups:
        changes.operands[lookup] = {Role.DATA: head.filter}
        changes.for_all[lookup.out] = lambda rows: functools.reduce(lambda x, step: step(x), reversed(steps), rows)


def tied_alike(plan: Plan, heads: dict[Node, list[Node]]) -> Plan:
    """A table that is raised for one reader is raised for all, as the file would else hold it twice."""
    plan = dict(plan)
    for head, lookups in heads.items():
        finest = max((plan[node] for node in (head, *lookups)), key=lambda choice: choice.mode.bits or 32)
        plan |= {node: finest for node in (head, *lookups) if plan[node].mode.bits != finest.mode.bits}
    return plan
