"""Working out, during export, a value that depends neither on the inputs nor on the state."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload

from torch2tfl.pytorch.decisions.branches import BRANCH
from torch2tfl.pytorch.dispatch import named_arguments, outside_export

aten = torch.ops.aten
VARIES: Any = object()

# These read only the shape and dtype of the argument at this position.
_LIKE: dict[Any, int] = dict.fromkeys((aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like), 0)
_LIKE |= dict.fromkeys((aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty), 0)
_LIKE |= dict.fromkeys((aten.type_as, aten.expand_as, aten.view_as, aten.reshape_as), 1)


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """Operators compute, even where export is in the middle of a meta kernel."""
    with outside_export(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(False)
        with no_python_dispatcher(), torch.no_grad():
            yield


class Constants:
    """`stored` has the real tensor of each parameter and buffer. These are constants, but for those in `state`."""

    def __init__(self, root: torch.nn.Module, stored: Mapping[fx.Node, Tensor]) -> None:
        self._root, self._stored = root, stored
        self.state: set[Hashable] = set()
        self.assumed: set[Hashable] = set()  # the memory of the stored tensors that have been read as constants
        self.written_in: dict[fx.Node, set[Hashable]] = {}  # the memory that each branch may write to

    def written(self, nodes: Iterable[fx.Node]) -> set[Hashable]:
        return {memory for node in nodes for memory in self._written_by(node)}

    def is_written_by(self, nodes: Iterable[fx.Node]) -> Callable[[fx.Node], bool]:
        written = self.written(nodes)
        return lambda node: self._memory(node) in written

    def value(self, node: fx.Node, path: list[fx.Node]) -> Any:
        """The node's real result once the nodes of `path` have run, or VARIES."""
        writers: dict[Hashable, list[fx.Node]] = {}
        for one in path:
            for memory in self._written_by(one):
                writers.setdefault(memory, []).append(one)
        needed, waiting = {node}, [node]
        while waiting:
            one = waiting.pop()
            if self._varies(one):
                return VARIES
            new = {*_read_by(one), *writers.get(self._memory(one), ())} - needed
            needed |= new
            waiting += new
        values: dict[fx.Node, Any] = {}
        memories: dict[Hashable, Tensor] = {}
        with for_real():
            for one in sorted(needed):
                if (real := self._real(one)) is not None:
                    self.assumed.add(memory := self._memory(one))
                    values[one] = memories.setdefault(memory, real.clone()) if memory in writers else real
                else:
                    args, kwargs = fx.node.map_arg((one.args, one.kwargs), lambda x: _known(x, values))
                    values[one] = one.target(*args, **kwargs)  # type: ignore[operator]
        return values[node]

    def _real(self, node: fx.Node) -> Tensor | None:
        found = operator.attrgetter(str(node.target))(self._root) if node.op == "get_attr" else self._stored.get(node)
        return found if isinstance(found, Tensor) else None

    def _varies(self, node: fx.Node) -> bool:
        if node.op != "call_function":
            return self._real(node) is None or self._memory(node) in self.state
        if isinstance(node.target, OpOverload):
            return is_random(node) or node.target.namespace not in ("aten", "prims")
        return getattr(node.target, "__module__", None) not in ("_operator", "math", "torch")

    def _memory(self, node: fx.Node) -> Hashable:
        """The same for all nodes whose results may lie in one storage."""
        while node.args and isinstance(node.args[0], fx.Node) and _may_share(node):
            node = node.args[0]
        real = self._real(node) if node.op != "call_function" else None
        return node if real is None or real.layout != torch.strided else real.untyped_storage()._cdata

    def _written_by(self, node: fx.Node) -> Iterator[Hashable]:
        if node.target is BRANCH:
            yield from self.written_in[node]
        elif isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            schema = node.target._schema.arguments
            given = named_arguments(node.target, node.args, node.kwargs)
            targets: list[fx.Node] = []
            written = [given.get(one.name) for one in schema if one.alias_info and one.alias_info.is_write]
            fx.node.map_arg(written, targets.append)
            yield from self._with_sources(set(map(self._memory, targets)))

    def _with_sources(self, memories: set[Hashable]) -> set[Hashable]:
        """A branch's result is the very tensor that one of its ways ended with."""
        waiting = list(memories)
        while waiting:
            node: Any = waiting.pop()
            if (
                isinstance(node, fx.Node)
                and node.target is operator.getitem
                and node.all_input_nodes[0].target is BRANCH
            ):
                branch, position = cast(Any, node.args)
                sources = (ends[position] for ends in branch.args[1:])
                new = {self._memory(one) for one in sources if isinstance(one, fx.Node)} - memories
                memories |= new
                waiting += new
        return memories


def is_random(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def _may_share(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return any(result.alias_info for result in node.target._schema.returns)
    return node.target is operator.getitem and _may_share(node.all_input_nodes[0])


def _read_by(node: fx.Node) -> list[fx.Node]:
    if (position := _LIKE.get(getattr(node.target, "overloadpacket", None))) is None:
        return node.all_input_nodes
    like: Any = node.args[position]
    if "val" not in like.meta or not all(type(size) is int for size in like.meta["val"].shape):
        return node.all_input_nodes
    read: list[fx.Node] = []
    fx.node.map_arg((node.args[:position], node.args[position + 1 :], node.kwargs), read.append)
    return read


def _known(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    return values[node] if node in values else torch.empty(node.meta["val"].shape, dtype=node.meta["val"].dtype)
