"""The TFL graph: a list of nodes, each one use of an operator on values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch2tfl.errors import Problem
from torch2tfl.ir.lazy import Symbol
from torch2tfl.ir.sizes import static, symbols_in
from torch2tfl.ir.values import SMALL, Constant, Value

if TYPE_CHECKING:
    from torch2tfl.ir.declaration import Op


@dataclass(frozen=True)
class Origin:
    """The place in the user's model that a node came from."""

    module: str = ""
    problem: Callable[[str], Problem] = lambda hint: Problem("", hint)
    may_wrap: bool = False  # it was int64, and is now int32 without proof that its result fits


class Node:
    """One use of an operator, made by a `Builder`. Inputs and attributes have names too: `node.x`, `node.perm`."""

    __slots__ = ("attrs", "inputs", "op", "origin", "outputs")

    def __init__(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any], origin: Origin) -> None:
        self.op = op
        self.inputs: list[Any] = list(inputs)  # values, with None for an omitted one
        self.attrs = attrs
        self.origin = origin
        self.outputs: list[Value] = []

    def __getattr__(self, name: str) -> Any:
        if name in self.attrs:
            return self.attrs[name]
        if name in self.op.tensors:
            return self.inputs if self.op.variadic else self.inputs[self.op.tensors.index(name)]
        raise AttributeError(f"{self.op.name} has no argument {name!r}")

    @property
    def out(self) -> Value:
        return self.outputs[0]

    def again(self, *inputs: Any, **changes: Any) -> Any:
        """Apply the operator anew, to these inputs if any are given, with some arguments changed by name."""
        tensors = list(inputs or self.inputs)
        if self.out.encoding:
            changes.setdefault("encoding", self.out.encoding)
        if self.op.variadic:
            return self.op(tensors, **(self.attrs | changes))
        tensors = [changes.pop(name, tensor) for name, tensor in zip(self.op.tensors, tensors, strict=True)]
        return self.op(*tensors, **(self.attrs | changes))

    def subgraphs(self) -> dict[str, Graph]:
        return {name: self.attrs[name] for name in self.op.graphs}

    def symbols(self) -> Iterator[Any]:
        return symbols_in(list(self.attrs.values()))

    @property
    def is_random(self) -> bool:
        return self.op.random or (bool(self.op.graphs) and any(graph.is_random for graph in self.subgraphs().values()))

    @property
    def is_static(self) -> bool:
        return all(static(*x.shape) for x in (*self.inputs, *self.outputs) if x)

    @property
    def data(self) -> list[Value]:
        """The inputs but for indices and conditions."""
        return [self.inputs[position] for position in self.op.data(self.inputs)]

    def __repr__(self) -> str:
        return f"{self.op.name}({self.inputs}, {self.attrs}) -> {self.outputs}"


@dataclass(eq=False)
class Graph:
    """Nodes in an order that they can run in. Nothing in it has side effects.

    The last `len(state)` inputs and outputs carry state from one call to the next; `state` has its first values.
    """

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    examples: dict[Symbol, int] = field(default_factory=dict)  # a typical value for each size symbol
    state: list[Constant] = field(default_factory=list)
    shared: list[Constant] = field(default_factory=list)  # weights that other signatures hold too

    @functools.cached_property
    def is_random(self) -> bool:
        return any(node.is_random for node in self.nodes)

    def pruned(self) -> Graph:
        """Without the nodes that no output needs. Every symbol in sight keeps its definition."""
        live, kept = set(self.outputs), []
        needed = set(symbols_in([value.shape for value in self.inputs]))
        for node in reversed(self.nodes):
            defines = node.op.name == "define" and not needed.isdisjoint(node.symbols())
            if defines or not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update(node.inputs)
                if self.examples:
                    needed.update(node.symbols(), symbols_in([value.shape for value in node.outputs]))
        return replace(self, nodes=kept[::-1])

    def weights(self) -> list[Constant]:
        """The large constants, each once."""
        inputs = (x for node in self.walk() for x in node.inputs)
        return list(dict.fromkeys(x for x in inputs if isinstance(x, Constant) and x.numel() > SMALL))

    def walk(self) -> Iterator[Node]:
        """Every node, after those of the graphs that it holds."""
        pending, found = list(self.nodes), []
        while pending:
            found.append(node := pending.pop())
            for name in node.op.graphs:
                pending += node.attrs[name].nodes
        return reversed(found)

    def nested(self) -> Iterator[Graph]:
        """This graph, and all that it holds."""
        yield self
        for node in self.walk():
            yield from node.subgraphs().values()

    def __str__(self) -> str:
        """A line for each node. Values are numbered as they appear, and constants are spelled out."""
        numbers: dict[Value, int] = {}

        def use(x: Value | None) -> str:
            if isinstance(x, Constant):
                return str(x.tensor().tolist()) if x.numel() <= 4 and not x.encoding else f"{x.name or 'constant'}: {x}"
            return f"%{numbers.setdefault(x, len(numbers))}" if x else "None"

        def definitions(values: Sequence[Value]) -> str:
            return ", ".join(f"{use(x)}: {x}" for x in values)

        lines = [f"graph({definitions(self.inputs)})"]
        for node in self.nodes:
            defaults = node.op.defaults
            given = {k: v for k, v in node.attrs.items() if k not in node.op.graphs and v is not defaults.get(k)}
            arguments = ", ".join([*map(use, node.inputs), *(f"{name}={value}" for name, value in given.items())])
            lines.append(f"{definitions(node.outputs)} = {node.op.name}({arguments})")
            for name, inner in node.subgraphs().items():
                lines += [f"  {line}" for line in f"{name} = {inner}".splitlines()]
        return "\n  ".join([*lines, f"return {', '.join(map(use, self.outputs))}"])


Pass = Callable[[Graph], Graph]
