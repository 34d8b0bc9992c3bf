"""`@rewrite`, and the one driver that runs the rewrites."""

import enum
from collections.abc import Callable
from typing import Any

from torch2tfl.ops.builder import Rewrite, rebuild
from torch2tfl.ops.declare import Op
from torch2tfl.ops.graph import LARGEST_GROWTH, Constant, Graph, Node, Value


class Stage(enum.Enum):
    SIMPLIFY = enum.auto()  # towards one plain form, before and after the layout is chosen
    FUSE = enum.auto()  # into the convolutions and products, once no transposes stand between
    DELEGATE = enum.auto()  # into forms that XNNPACK takes, which SIMPLIFY would undo


DEEPEST = 32  # rewrites within rewrites: one that steps back along a chain would otherwise overflow the stack
_REWRITES: dict[Op, list[tuple[Stage, Rewrite]]] = {}


def rewrite(*ops: Op, stage: Stage = Stage.SIMPLIFY) -> Callable[[Rewrite], Rewrite]:
    """The function gets a node of one of these operators, and returns a value to replace it, or None.

    The node's inputs have been rewritten already, and the nodes that the function adds are rewritten in turn.
    """

    def register(function: Rewrite) -> Rewrite:
        for op in ops:
            _REWRITES.setdefault(op, []).append((stage, function))
        return function

    return register


def sweep(graph: Graph, *stages: Stage) -> Graph:
    table = {op: [function for stage, function in found if stage in stages] for op, found in _REWRITES.items()}
    depth = 0

    def first_that_applies(node: Node) -> Any:
        nonlocal depth
        depth += 1
        replacement = None
        for function in table.get(node.op, ()) if depth <= DEEPEST else ():
            if (replacement := function(node)) is not None:
                break
        depth -= 1
        return replacement

    return rebuild(graph, first_that_applies)


def uniform(value: Value) -> Any:
    """The number that fills a constant, or None."""
    if not isinstance(value, Constant) or not 0 < value.numel() <= LARGEST_GROWTH:
        return None
    elements = value.tensor().numpy()
    return elements.item(0) if elements.size == 1 or (elements == elements.flat[0]).all() else None


def plain(node: Node | None) -> Node | None:
    """The node, unless it has an activation fused into it."""
    return node if node and node.attrs.get("activation", "NONE") == "NONE" else None
