"""The TFL graph: values, the nodes that compute them, and constants as recipes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch2tfl.errors import Problem
from torch2tfl.ops.lazy import torch
from torch2tfl.ops.sizes import Shape, Size, symbols_in

if TYPE_CHECKING:
    from torch2tfl.ops.declare import Op

SMALL = 4096  # Constants of up to this many elements are worked out at once. Larger ones stay recipes.
LONGEST_RECIPE = 64  # Recipes remember no intermediate result, so their length is bounded.
LARGEST_GROWTH = 2**18  # Folding may grow a constant up to this many elements, and no further.


@dataclass(frozen=True)
class Encoding:
    """What the integers of a quantized tensor stand for: (integer - zero_point) * scale."""

    dtype: str  # as the file has it; "int4" is int8 until it is written
    scale: Any  # a float, a tensor along `axis`, or a float16 constant with a column for each block of a row
    zero_point: int = 0
    axis: int = 0


class Value:
    """A tensor in a graph: an input, or the result of `node`. What it stands for never changes."""

    __slots__ = ("bounds", "dtype", "encoding", "node", "shape", "uses")

    def __init__(self, shape: Sequence[Size], dtype: torch.dtype, node: Node | None = None) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.node = node
        self.uses = 0
        self.encoding: Any = None  # an Encoding, once the graph is quantized
        self.bounds: tuple[float, float] | None = None  # its least and greatest element, once worked out

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def key(self) -> Hashable:
        """Equal for values that are certainly equal."""
        return id(self)

    def made_by(self, *ops: Op) -> Node | None:
        return self.node if self.node is not None and self.node.op in ops else None

    def made_only_for_this_by(self, *ops: Op) -> Node | None:
        """As `made_by`, if nothing else reads the value, so that absorbing its node repeats no work."""
        return self.made_by(*ops) if self.uses <= 1 else None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"


class Constant(Value):
    """A tensor known at conversion. It belongs to no one graph, and may be a view of the module's own storage."""

    __slots__ = ("_key", "name", "recipe", "steps")

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, recipe: Callable[[], torch.Tensor], steps: int, name: str
    ) -> None:
        super().__init__(shape, dtype)
        self.recipe, self.steps, self.name = recipe, steps, name
        self._key: Hashable = None

    @staticmethod
    def of(tensor: torch.Tensor, name: str = "") -> Constant:
        return Constant(tensor.shape, tensor.dtype, lambda: tensor, 0, name)

    @staticmethod
    def derived(
        shape: Sequence[int], dtype: torch.dtype, recipe: Callable[[], torch.Tensor], sources: Sequence[Constant]
    ) -> Constant:
        name = max(sources, key=Constant.numel).name if sources else ""
        steps = 1 + sum(source.steps for source in sources)
        if steps > LONGEST_RECIPE or math.prod(shape) <= SMALL:
            return Constant.of(recipe(), name)
        return Constant(shape, dtype, recipe, steps, name)

    def numel(self) -> int:
        return math.prod(self.shape)

    def tensor(self) -> torch.Tensor:
        """Work the constant out. The result must not be written to."""
        return self.recipe()

    @property
    def key(self) -> Hashable:
        if self._key is None:
            by_content = self.numel() <= 64 and self.dtype != torch.bfloat16 and not self.encoding
            self._key = (self.shape, self.dtype, self.tensor().numpy().tobytes()) if by_content else id(self)
        return self._key


def blows_up(shape: Sequence[int], sources: Sequence[Constant]) -> bool:
    """Whether folding would turn small constants into a large one."""
    return math.prod(shape) > max(LARGEST_GROWTH, 2 * sum(source.numel() for source in sources))


@dataclass(frozen=True)
class Origin:
    """The place in the user's model that a node came from."""

    module: str = ""
    problem: Callable[[str], Problem] = lambda hint: Problem("", hint)


class Node:
    """One use of an operator. Its inputs and attributes are also readable by name, as in `node.x` or `node.perm`."""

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
        if self.op.variadic:
            return self.op(tensors, **(self.attrs | changes))
        tensors = [changes.pop(name, tensor) for name, tensor in zip(self.op.tensors, tensors, strict=True)]
        return self.op(*tensors, **(self.attrs | changes))

    def subgraphs(self) -> dict[str, Graph]:
        return {name: self.attrs[name] for name in self.op.graphs}

    def symbols(self) -> Iterator[Any]:
        return symbols_in(list(self.attrs.values()))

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
    examples: dict[Any, int] = field(default_factory=dict)  # a typical value for each size symbol
    state: list[Constant] = field(default_factory=list)
    shared: list[Constant] = field(default_factory=list)  # weights that other signatures hold too

    def pruned(self, symbolic: bool = True) -> Graph:
        """Without the nodes that no output needs. With `symbolic`, every symbol in sight keeps its definition."""
        live, kept = set(map(id, self.outputs)), []
        needed = set(symbols_in([value.shape for value in self.inputs] if symbolic else []))
        for node in reversed(self.nodes):
            defines = node.op.name == "define" and not needed.isdisjoint(node.symbols())
            if defines or any(id(value) in live for value in node.outputs):
                kept.append(node)
                live.update(map(id, node.inputs))
                if symbolic and self.examples:
                    needed.update(node.symbols(), symbols_in([value.shape for value in node.outputs]))
        return replace(self, nodes=kept[::-1])

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested graphs too."""
        for node in self.nodes:
            for subgraph in node.subgraphs().values():
                yield from subgraph.walk()
            yield node
