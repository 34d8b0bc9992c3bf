"""Tables of rewrites by operator, and the few building blocks that most of them share."""

from collections.abc import Callable, Sequence
from typing import Any

from torch2tfl.ops import tfl
from torch2tfl.ops.builder import Rewrite, rebuild
from torch2tfl.ops.declare import OPS, Op
from torch2tfl.ops.graph import Graph, Node, Value
from torch2tfl.ops.shaping import part

COMPARISONS = (tfl.equal, tfl.not_equal, tfl.less, tfl.less_equal, tfl.greater, tfl.greater_equal)


class Rules:
    """`@rules(ops)` adds a function from a node to its replacement, or None. Without ops, it sees every node.

    What a rule adds is offered to the rules in turn, but with `once` not to that rule itself.
    """

    def __init__(self) -> None:
        self._rules: list[tuple[Sequence[Op], bool, Rewrite]] = []

    def __call__(self, *ops: Op, once: bool = False) -> Callable[[Rewrite], Rewrite]:
        def register(rule: Rewrite) -> Rewrite:
            self._rules.append((ops, once, rule))
            return rule

        return register

    def apply(self, graph: Graph) -> Graph:
        busy: set[Rewrite] = set()

        def first_that_applies(node: Node) -> Any:
            for ops, once, rule in self._rules:
                if (node.op in ops or not ops) and rule not in busy:
                    busy.update([rule] * once)
                    replacement = rule(node)
                    busy.discard(rule)
                    if replacement is not None:
                        return replacement
            return None

        return rebuild(graph, first_that_applies)


def pieces(x: Value, axis: int, most: int) -> list[Value]:
    return [part(x, axis, start, min(most, x.shape[axis] - start)) for start in range(0, x.shape[axis], most)]


def joined(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else tfl.concatenation(list(parts), axis=axis)


def activated(x: Value, activation: str) -> Value:
    return x if activation == "NONE" else OPS[activation.lower()](x)
