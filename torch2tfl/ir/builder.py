"""Making graphs. Every node is made here, and `Builder.inline` is the one loop that copies a graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from torch2tfl.ir.folding import fold
from torch2tfl.ir.graph import Graph, Node, Origin, Pass
from torch2tfl.ir.lazy import Symbol
from torch2tfl.ir.sizes import expression, simplified
from torch2tfl.ir.values import Encoding, Type, Value

if TYPE_CHECKING:
    from torch2tfl.ir.declaration import Op

_CURRENT: ContextVar[Builder] = ContextVar("builder")

T = TypeVar("T")
Replacement = Value | Sequence[Value] | None  # for a node's result, or for each of several. None keeps the node.
Rewrite = Callable[[Node], Replacement]
Visit = Callable[[Node, list[Any]], Sequence[T]]


def current_builder() -> Builder:
    return _CURRENT.get()


class Builder:
    """Within `with Builder():`, calling an operator on values adds a node here.

    On the way, constants are folded, common subexpressions are shared, and each node is offered to `rewrite`.
    A `verbatim` builder does none of that: it is for the last steps, which add copies on purpose.
    """

    def __init__(self, rewrite: Rewrite | None = None, origin: Origin | None = None, verbatim: bool = False) -> None:
        self.nodes: list[Node] = []
        self.origin = origin or Origin()
        self.definitions: dict[Symbol, Value] = {}  # for each size symbol, a value of rank 0
        self._rewrite, self._verbatim = rewrite, verbatim
        self._seen: dict[Hashable, tuple[Node, Sequence[Value]]] = {}

    def __enter__(self) -> Builder:
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _CURRENT.reset(self._token)

    def emit(
        self,
        op: Op,
        inputs: Sequence[Value | None],
        attrs: dict[str, Any],
        types: Sequence[Type] | None = None,
        encoding: Encoding | None = None,
    ) -> Sequence[Value]:
        """The operator's results. Without `types`, the declaration gives them, and the first gets the `encoding`."""
        if types is None:
            attrs = {name: _simplified(value) for name, value in attrs.items()}
        elif types:
            encoding = types[0].encoding
        key: Hashable = None
        if not self._verbatim:
            key = (op, encoding, *[x and x.key for x in inputs], *[_hashable(attrs[name]) for name in sorted(attrs)])
            if key in self._seen:
                return self._seen[key][1]
        node = Node(op, inputs, attrs, self.origin)
        if types is None:
            found = op.result(node)
            types = [Type([*map(simplified, s)], t) for s, t in (found if isinstance(found, list) else [found])]
            types[:1] = [first.encoded(encoding) for first in types[:1]]
        node.outputs = [Value(*type, node) for type in types]
        if self._verbatim:
            return self._append(node)
        pure = not node.is_random
        outputs = (pure and fold(node)) or self._rewritten(node) or self._append(node)
        if pure:
            self._seen[key] = node, outputs  # the node keeps alive the inputs whose ids are in the key
        return outputs

    def copy(self, node: Node, inputs: Sequence[Value | None], nested: Pass | None = None) -> Sequence[Value]:
        """A node of another graph, on new inputs of the same types. `nested` is applied to the graphs that it holds."""
        attrs = node.attrs | ({name: nested(node.attrs[name]) for name in node.op.graphs} if nested else {})
        return self.emit(node.op, inputs, attrs, [y.type for y in node.outputs])

    def inline(self, graph: Graph, inputs: Sequence[T], visit: Visit[T] | None = None) -> list[T]:
        """Go through a graph's nodes, copying each, and return what stands for its outputs.

        `visit` takes the place of the copying. It gets an old node and what stands for its inputs, adds any nodes, and
        returns what stands for its results: values, or anything that it likes. A constant stands for itself.
        """
        new: dict[Value, Any] = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            self.origin = node.origin
            results = (visit or self.copy)(node, [new.get(x, x) for x in node.inputs])
            new.update(zip(node.outputs, results, strict=True))
        return [new.get(y, y) for y in graph.outputs]

    def finish(self, like: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """The nodes that the outputs need, as a graph with the state and size examples of `like`."""
        return replace(like, inputs=list(inputs), nodes=self.nodes, outputs=list(outputs)).pruned()

    def _append(self, node: Node) -> Sequence[Value]:
        self.nodes.append(node)
        for value in filter(None, node.inputs):
            value.uses += 1
        if node.op.name == "define":
            self.definitions[expression(node.size)] = node.x
        return node.outputs

    def _rewritten(self, node: Node) -> Sequence[Value] | None:
        replacement = self._rewrite(node) if self._rewrite else None
        return [replacement] if isinstance(replacement, Value) else replacement


def transform(graph: Graph, visit: Visit[Value], rewrite: Rewrite | None = None, verbatim: bool = False) -> Graph:
    """A new graph with the same inputs. `visit` is as for `Builder.inline`."""
    with Builder(rewrite, verbatim=verbatim) as builder:
        return builder.finish(graph, graph.inputs, builder.inline(graph, graph.inputs, visit))


def with_inputs(graph: Graph, inputs: Sequence[Value], convert: Callable[[int, Value], Value]) -> Graph:
    """A graph that takes `inputs`. From each and its position, `convert` computes what the old graph took there."""
    with Builder() as builder:
        return builder.finish(graph, inputs, builder.inline(graph, list(itertools.starmap(convert, enumerate(inputs)))))


def with_outputs(graph: Graph, convert: Callable[[int, Value], Value], verbatim: bool = False) -> Graph:
    """A graph that returns what `convert` computes from each output and its position."""
    with Builder(verbatim=verbatim) as builder:
        outputs = list(itertools.starmap(convert, enumerate(graph.outputs)))
    return replace(graph, nodes=graph.nodes + builder.nodes, outputs=outputs)


def _simplified(thing: object) -> object:
    return [simplified(part) for part in thing] if isinstance(thing, (list, tuple)) else simplified(thing)


def _hashable(thing: object) -> Hashable:
    if isinstance(thing, list):
        return tuple([part if isinstance(part, int) else expression(part) for part in thing])
    return expression(thing)
