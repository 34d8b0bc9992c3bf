"""Rewrite rules, and the one driver that applies them."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch2tfl.ir import Constant, Graph, Node, Op, Pass, Replacement, Rewrite, Value, current_builder, transform
from torch2tfl.ir.values import LARGEST_GROWTH

Function = TypeVar("Function", bound=Rewrite)
DEEPEST = 32  # rules within rules: one that steps back along a chain would otherwise overflow the stack


@dataclass(frozen=True)
class Rule:
    rewrite: Rewrite
    ops: tuple[Op, ...]  # empty if it sees every node
    once: bool = False  # the nodes that it adds are not offered to it again


class RuleSet:
    """Rules in an explicit order: the sets that it is made from, then its own as they are added. Calling it is a pass.

    A rule is a function from a node to its replacement, or to None. The first that gives one wins. A node's inputs have
    been rewritten already, and the nodes that a rule adds are rewritten in turn.
    """

    def __init__(self, *parts: "RuleSet") -> None:
        self._rules: list[Rule] = [rule for part in parts for rule in part._rules]

    def rule(self, *ops: Op, once: bool = False) -> Callable[[Function], Function]:
        """A decorator that adds a rule for these operators, or with none for all."""

        def add(rewrite: Function) -> Function:
            self._rules.append(Rule(rewrite, ops, once))
            return rewrite

        return add

    @staticmethod
    def of(rewrites: Mapping[Op, Rewrite]) -> "RuleSet":
        """With one rule for each operator."""
        rules = RuleSet()
        rules._rules = [Rule(rewrite, (op,)) for op, rewrite in rewrites.items()]
        return rules

    def __call__(self, graph: Graph) -> Graph:
        rules_for = functools.cache(lambda op: [rule for rule in self._rules if op in rule.ops or not rule.ops])
        running: list[Rule] = []

        def first_that_applies(node: Node) -> Replacement:
            for rule in rules_for(node.op) if len(running) < DEEPEST else ():
                if not (rule.once and rule in running):
                    running.append(rule)
                    replacement = rule.rewrite(node)
                    running.pop()
                    if replacement is not None:
                        return replacement
            return None

        return _sweep(graph, first_that_applies) if any(rules_for(node.op) for node in graph.walk()) else graph


def run_passes(passes: Iterable[Pass], graph: Graph) -> Graph:
    return functools.reduce(lambda graph, one: one(graph), passes, graph)


def _sweep(graph: Graph, rewrite: Rewrite) -> Graph:
    """Meanwhile `Value.uses` counts a value's readers, both those already copied and those still to come."""
    readers = Counter(filter(None, (*graph.outputs, *graph.shared, *(x for node in graph.nodes for x in node.inputs))))
    for value, count in readers.items():
        value.uses = count

    def visit(node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        results = current_builder().copy(node, inputs, lambda inner: _sweep(inner, rewrite))
        for old, new in zip(node.outputs, results, strict=True):
            new.uses += readers[old]
        for x in filter(None, inputs):
            x.uses -= 1
        return results

    return transform(graph, visit, rewrite)


def uniform(value: Value) -> Any:
    """The number that fills a constant, or None."""
    if not isinstance(value, Constant) or not 0 < value.numel() <= LARGEST_GROWTH:
        return None
    elements = value.tensor().numpy()
    return elements.item(0) if elements.size == 1 or (elements == elements.flat[0]).all() else None


def plain(node: Node | None) -> Node | None:
    """The node, unless it has an activation fused into it."""
    return node if node and node.attrs.get("activation", "NONE") == "NONE" else None
