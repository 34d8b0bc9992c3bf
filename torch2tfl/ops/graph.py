"""The TFL graph: values, the nodes that compute them, and constants as recipes."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch2tfl.errors import Problem
from torch2tfl.ops.heap import note_reading
from torch2tfl.ops.lazy import torch
from torch2tfl.ops.sizes import Shape, Size, symbols_in

if TYPE_CHECKING:
    from torch2tfl.ops.declare import Op

SMALL = 4096  # Constants of up to this many elements are worked out at once. Larger ones stay recipes.
LONGEST_RECIPE = 64  # Recipes remember no intermediate result, so their length is bounded.
LARGEST_GROWTH = 2**18  # Folding may grow a constant up to this many elements, and no further.
SLAB = 2**18  # elements that are worked on at once: few enough for the cache, and for the allocator to reuse
LARGEST_DIGESTED = 2**16  # elements of a tensor that is told by its contents, rather than by its address

Box = tuple[slice, ...]  # a range on every axis, each with its start and stop
Part = Callable[[Box, "Reader"], "torch.Tensor"]  # works out a box of a constant, from boxes of others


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

    __slots__ = ("_key", "_lineage", "how", "name", "part", "recipe", "slab", "steps", "stored")

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, recipe: Callable[[], torch.Tensor] | None, steps: int, name: str
    ) -> None:
        super().__init__(shape, dtype)
        self.recipe, self.steps, self.name = recipe, steps, name
        self.stored: torch.Tensor | None = None  # its elements in memory, which may have a narrower dtype
        self.part: Part | None = None  # in place of a recipe for the whole
        self.slab = SLAB
        self.how: tuple[Hashable, Sequence[Constant]] | None = None  # what was done, and to which constants
        self._key: Hashable = None
        self._lineage: Hashable = None

    @staticmethod
    def of(tensor: torch.Tensor, name: str = "", dtype: torch.dtype | None = None) -> Constant:
        """With `dtype`, the elements are widened to it as they are read."""
        recipe = (lambda: tensor) if dtype in (None, tensor.dtype) else (lambda: tensor.to(dtype))
        result = Constant(tensor.shape, dtype or tensor.dtype, recipe, 0, name)
        result.stored = tensor
        return result

    @staticmethod
    def derived(
        shape: Sequence[int],
        dtype: torch.dtype,
        recipe: Callable[[], torch.Tensor] | None,
        sources: Sequence[Constant],
        how: Hashable = None,
        part: Part | None = None,
        reach: int = 1,
    ) -> Constant:
        """From a `recipe` for the whole, or from `part`, which reads `reach` elements for each that it gives.

        `how` is equal only where the same is done to the sources.
        """
        name = max(sources, key=Constant.numel).name if sources else ""
        result = Constant(shape, dtype, recipe, 1 + sum(source.steps for source in sources), name)
        result.part, result.how = part if result.numel() else None, None if how is None else (how, sources)
        result.slab = max(min([SLAB // reach, *(x.slab for x in sources if x.numel() >= result.numel())]), 1)
        if result.steps > LONGEST_RECIPE or result.numel() <= SMALL:
            return Constant.of(result.tensor(), name)
        return result

    def numel(self) -> int:
        return math.prod(self.shape)

    def tensor(self) -> torch.Tensor:
        """Work the whole constant out. The result must not be written to. For weights, `slabs` takes less memory."""
        if self.recipe and (self.part is None or self.numel() <= self.slab):
            return self.recipe()
        result = torch.empty(self.shape, dtype=self.dtype)
        for box, slab in self.slabs():
            result[box] = slab
        return result

    def slabs(self) -> Iterator[tuple[Box, torch.Tensor]]:
        """All the elements in their order, a few rows at a time, or a piece of one if rows are very long."""
        read = Reader()
        return ((box, read(self, box)) for box in _boxes(self.shape, self.slab))

    def peak(self) -> float:
        """The largest magnitude, or NaN if there is one."""
        return float(torch.tensor([float(slab.abs().max()) for _, slab in self.slabs()]).max())

    @property
    def lineage(self) -> Hashable:
        """Equal for constants that are made alike from the same memory, in any graph, while both are alive."""
        if self._lineage is None:
            if (x := self.stored) is None:
                source: Any = (self.how[0], *(x.lineage for x in self.how[1])) if self.how else id(self)
            elif x.numel() > LARGEST_DIGESTED:
                source = x.dtype, x.data_ptr(), x.stride(), x.is_neg()
            else:
                elements = torch.empty(x.numel(), dtype=x.dtype).copy_(x.flatten())
                source = x.dtype, hashlib.blake2b(elements.view(torch.uint8).numpy().data).digest()
            self._lineage = self.shape, self.dtype, source
        return self._lineage

    @property
    def key(self) -> Hashable:
        if self._key is None:
            by_content = self.numel() <= 64 and self.dtype != torch.bfloat16 and not self.encoding
            self._key = (self.shape, self.dtype, self.tensor().numpy().tobytes()) if by_content else id(self)
        return self._key


class Reader:
    """Reads boxes of constants. One that cannot be had in parts is worked out once, and kept as long as the reader."""

    def __init__(self) -> None:
        self._kept: dict[Constant, torch.Tensor] = {}

    def __call__(self, x: Constant, box: Box) -> torch.Tensor:
        if x.stored is not None:
            note_reading(math.prod(sizes_of(box)))
            return x.stored[box].to(x.dtype)
        return x.part(box, self) if x.part else self.whole(x)[box]

    def whole(self, x: Constant) -> torch.Tensor:
        if x not in self._kept:
            self._kept[x] = x.tensor().contiguous()
        return self._kept[x]


def sizes_of(box: Sequence[slice]) -> list[int]:
    return [at.stop - at.start for at in box]


def _boxes(shape: Sequence[int], most: int) -> Iterator[Box]:
    ranges = []
    for axis, length in enumerate(shape):
        step = max(most // max(math.prod(shape[axis + 1 :]), 1), 1)
        ranges.append([slice(start, min(start + step, length)) for start in range(0, length, step)])
    return itertools.product(*ranges)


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

    def weights(self) -> list[Constant]:
        """The large constants, each once."""
        inputs = (x for node in self.walk() for x in node.inputs)
        return list(dict.fromkeys(x for x in inputs if isinstance(x, Constant) and x.numel() > SMALL))

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested graphs too."""
        for node in self.nodes:
            for subgraph in node.subgraphs().values():
                yield from subgraph.walk()
            yield node
