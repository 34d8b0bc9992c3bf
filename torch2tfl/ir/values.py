"""The tensors of a graph: their types, and constants as recipes that are worked out a slab at a time."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.ir.heap import note_reading
from torch2tfl.ir.lazy import torch
from torch2tfl.ir.sizes import Shape, Size

if TYPE_CHECKING:
    from torch2tfl.ir.declaration import Op
    from torch2tfl.ir.graph import Node

SMALL = 4096  # Constants of up to this many elements are worked out at once. Larger ones stay recipes.
LONGEST_RECIPE = 64  # Recipes remember no intermediate result, so their length is bounded.
LARGEST_GROWTH = 2**18  # Folding may grow a constant up to this many elements, and no further.
SLAB = 2**18  # elements that are worked on at once: few enough for the cache, and for the allocator to reuse
LARGEST_DIGESTED = 2**16  # elements of a tensor that is told by its contents, rather than by its address

Box = tuple[slice, ...]  # a range on every axis, each with its start and stop
Part = Callable[[Box, "SlabReader"], "torch.Tensor"]  # works out a box of a constant, from boxes of others


@dataclass(frozen=True)
class Encoding:
    """The quantization parameters of a tensor: an integer stands for (integer - zero_point) * scale."""

    dtype: str  # as the file has it
    scale: float | torch.Tensor | Constant  # per tensor; per channel along `axis`; or per block of a row, in float16
    zero_point: int = 0
    axis: int = 0

    @property
    def storage(self) -> torch.dtype:
        """4-bit integers take a byte each until they are written."""
        return torch.int8 if self.dtype == "int4" else getattr(torch, self.dtype)

    @property
    def step(self) -> float:
        """The scale of a per-tensor encoding."""
        assert isinstance(self.scale, float)
        return self.scale


class Type(NamedTuple):
    shape: Sequence[Size]
    dtype: torch.dtype
    encoding: Encoding | None = None

    def encoded(self, encoding: Encoding | None) -> Type:
        """The same numbers in another encoding. None changes nothing."""
        return Type(self.shape, encoding.storage, encoding) if encoding else self


class Value:
    """A tensor in a graph: an input, or the result of `node`. What it stands for never changes."""

    __slots__ = ("bounds", "dtype", "encoding", "node", "shape", "uses")

    def __init__(
        self, shape: Sequence[Size], dtype: torch.dtype, encoding: Encoding | None = None, node: Node | None = None
    ) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype: Final = dtype
        self.encoding: Final = encoding
        self.node = node
        self.uses = 0  # how many nodes read it, while rules run
        self.bounds: tuple[float, float] | None = None  # its least and greatest element, once worked out

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype, self.encoding)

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
        kind = dtype_name(self.dtype)
        if encoding := self.encoding:
            scale = f"{encoding.scale:.3g}" if isinstance(encoding.scale, float) else "scales"
            kind = f"{encoding.dtype}<{scale}, {encoding.zero_point}>"
        return f"{kind}[{', '.join(map(str, self.shape))}]"


class Constant(Value):
    """A tensor known at conversion. It belongs to no one graph, and may be a view of the module's own storage."""

    __slots__ = ("_key", "_lineage", "how", "name", "part", "recipe", "slab", "steps", "stored")

    def __init__(self, type: Type, recipe: Callable[[], torch.Tensor] | None, steps: int, name: str) -> None:
        super().__init__(*type)
        self.recipe, self.steps, self.name = recipe, steps, name
        self.stored: torch.Tensor | None = None  # its elements in memory, which may have a narrower dtype
        self.part: Part | None = None  # in place of a recipe for the whole
        self.slab = SLAB
        self.how: tuple[Hashable, Sequence[Constant]] | None = None  # what was done, and to which constants
        self._key: Hashable = None
        self._lineage: Hashable = None

    @staticmethod
    def of(
        tensor: torch.Tensor, name: str = "", dtype: torch.dtype | None = None, encoding: Encoding | None = None
    ) -> Constant:
        """With `dtype`, the elements are widened to it as they are read."""
        recipe = (lambda: tensor) if dtype in (None, tensor.dtype) else (lambda: tensor.to(dtype))
        result = Constant(Type(tensor.shape, dtype or tensor.dtype, encoding), recipe, 0, name)
        result.stored = tensor
        return result

    @staticmethod
    def derived(
        type: Type,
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
        result = Constant(type, recipe, 1 + sum(source.steps for source in sources), name)
        result.part, result.how = part if result.numel() else None, None if how is None else (how, sources)
        result.slab = max(min([SLAB // reach, *(x.slab for x in sources if x.numel() >= result.numel())]), 1)
        if result.steps > LONGEST_RECIPE or result.numel() <= SMALL:
            return Constant.of(result.tensor(), name, encoding=type.encoding)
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
        read = SlabReader()
        return ((box, read(self, box)) for box in _boxes(self.shape, self.slab))

    def dequantized(self, dtype: torch.dtype) -> Constant:
        """The numbers that its integers stand for. It has one scale, or one for each channel."""
        assert self.encoding
        along, zero_point = [-1 if a == self.encoding.axis else 1 for a in range(self.ndim)], self.encoding.zero_point
        scale = torch.as_tensor(self.encoding.scale).view(along)
        type = Type(self.shape, dtype)
        return Constant.derived(type, lambda: ((self.tensor().float() - zero_point) * scale).to(dtype), [self])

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


class SlabReader:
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
