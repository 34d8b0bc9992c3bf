"""Adding nodes to a graph, with constants folded and repeated work shared on the way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch2tfl.ops.graph import Constant, Graph, Node, Origin, Value, blows_up
from torch2tfl.ops.lazy import torch
from torch2tfl.ops.parts import as_view, part_of
from torch2tfl.ops.sizes import expression, simplified, static

if TYPE_CHECKING:
    from torch2tfl.ops.declare import Op

_CURRENT: ContextVar[Builder] = ContextVar("builder")

# Given a node that is about to be added, its replacement: a value, one for each output, or None to keep the node.
Rewrite = Callable[[Node], Any]


def current_builder() -> Builder:
    return _CURRENT.get()


class Builder:
    """Within `with Builder():`, calling an operator on values adds a node here."""

    def __init__(self, rewrite: Rewrite | None = None, origin: Origin | None = None) -> None:
        self.nodes: list[Node] = []
        self.origin = origin or Origin()
        self.definitions: dict[Any, Value] = {}  # for each size symbol, a value of rank 0
        self.rewrite = rewrite
        self._seen: dict[Hashable, tuple[Node, Sequence[Value]]] = {}

    def __enter__(self) -> Builder:
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _CURRENT.reset(self._token)

    def emit(
        self, op: Op, inputs: Sequence[Value | None], attrs: dict[str, Any], like: Sequence[Value] | None = None
    ) -> Sequence[Value]:
        """The operator's results. `like` gives their shapes and dtypes where these are known already."""
        if like is None:
            attrs = {name: _simplified(value) for name, value in attrs.items()}
        key = (op, *(x and x.key for x in inputs), *(_hashable(attrs[name]) for name in sorted(attrs)))
        if key in self._seen:
            return self._seen[key][1]
        node = Node(op, inputs, attrs, self.origin)
        if like is None:
            types = op.result(node)
            node.outputs = [Value(_simplified(s), t, node) for s, t in (types if isinstance(types, list) else [types])]
        else:
            node.outputs = [Value(value.shape, value.dtype, node) for value in like]
        random = op.random or any(inner.op.random for graph in node.subgraphs().values() for inner in graph.walk())
        outputs = (None if random else _folded(node)) or self._rewritten(node) or self.append(node)
        if not random:
            self._seen[key] = node, outputs  # the node keeps alive the inputs whose ids are in the key
        return outputs

    def append(self, node: Node) -> Sequence[Value]:
        self.nodes.append(node)
        for value in filter(None, node.inputs):
            value.uses += 1
        if node.op.name == "define":
            self.definitions[expression(node.size)] = node.x
        return node.outputs

    def _rewritten(self, node: Node) -> Sequence[Value] | None:
        replacement = self.rewrite(node) if self.rewrite else None
        return [replacement] if isinstance(replacement, Value) else replacement


def rebuild(graph: Graph, rewrite: Rewrite | None = None, inputs: Sequence[Value] | None = None) -> Graph:
    """One sweep: add every node to a new graph, offering it, and whatever replaces it, to `rewrite` first.

    Meanwhile `Value.uses` counts a value's readers, both those already added and those still to come.
    """
    readers: dict[int, int] = {}
    for value in filter(None, (*graph.outputs, *graph.shared, *(x for node in graph.nodes for x in node.inputs))):
        readers[id(value)] = readers.get(id(value), 0) + 1
        value.uses = readers[id(value)]
    new = dict(zip(map(id, graph.inputs), inputs or graph.inputs, strict=True))
    with Builder(rewrite) as builder:
        for node in graph.nodes:
            builder.origin = node.origin
            operands = [new.get(id(x), x) for x in node.inputs]
            attrs = node.attrs | {name: rebuild(inner, rewrite) for name, inner in node.subgraphs().items()}
            for old, value in zip(node.outputs, builder.emit(node.op, operands, attrs, node.outputs), strict=True):
                new[id(old)] = value
                value.uses += readers.get(id(old), 0)
            for value in filter(None, operands):
                value.uses -= 1
    outputs = [new.get(id(value), value) for value in graph.outputs]
    return replace(graph, inputs=list(inputs or graph.inputs), nodes=builder.nodes, outputs=outputs).pruned()


def _folded(node: Node) -> list[Value] | None:
    sources = list(filter(None, node.inputs))
    if node.op.code is None or node.op.graphs or node.op.name == "copy":
        return None
    if all(static(*x.shape) and 0 in x.shape for x in node.outputs):
        return [Constant.of(torch.zeros(x.shape, dtype=x.dtype)) for x in node.outputs]
    if not all(isinstance(x, Constant) for x in sources):
        return None
    if any(True for _ in node.symbols()) or any(
        not static(*x.shape) or blows_up(x.shape, sources) for x in node.outputs
    ):
        return None
    if view := as_view(node):
        return [view]
    part, reach = part_of(node) or (None, 1)

    def result(position: int, like: Value) -> Constant:
        def recipe() -> torch.Tensor:
            return node.op.run([x and x.tensor() for x in node.inputs], node.attrs)[position]

        how = node.op, repr(node.attrs), position, *(x is None for x in node.inputs)
        return Constant.derived(like.shape, like.dtype, recipe, sources, how, part, reach)

    return [result(*pair) for pair in enumerate(node.outputs)]


def _simplified(thing: Any) -> Any:
    return [simplified(part) for part in thing] if isinstance(thing, (list, tuple)) else simplified(thing)


def _hashable(thing: Any) -> Hashable:
    if isinstance(thing, list):
        return tuple(part if isinstance(part, int) else expression(part) for part in thing)
    return expression(thing)
