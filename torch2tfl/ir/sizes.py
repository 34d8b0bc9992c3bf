"""Reasoning about sizes that may be symbolic. `==` and `<` on such a size cannot be branched on: use these."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch2tfl.ir.lazy import Symbol, torch

Size = Any  # int or torch.SymInt, which supports int's arithmetic
Shape = tuple[Size, ...]
TYPICAL_LENGTH = 128  # of a dynamic axis, for an estimate that has no example


def static(*sizes: Size) -> bool:
    for size in sizes:  # noqa: SIM110 - every pass asks this of every node, and a generator takes twice as long
        if not isinstance(size, int):
            return False
    return True


def known(condition: bool | torch.SymBool) -> bool:
    """Whether the condition holds for every size in range. False means "not always"."""
    if isinstance(condition, bool):
        return condition
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def same(a: Size, b: Size) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    a, b = expression(a), expression(b)
    return bool(a == b or (a - b).expand() == 0)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def numel(shape: Sequence[Size]) -> Size:
    return simplified(math.prod(shape))


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def least(a: Size, b: Size) -> Size:
    return a if known(a <= b) else b if known(b <= a) else torch.sym_min(a, b)


def greatest(a: Size, b: Size) -> Size:
    return a if known(a >= b) else b if known(b >= a) else torch.sym_max(a, b)


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if is_one(result[axis]) or (static(size) and size != 1):
                result[axis] = size
    return tuple(result)


def is_symbolic(number: object) -> bool:
    return isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool))


def expression(number: Any) -> Any:
    """The sympy expression of a symbolic number. Anything else is returned as it is."""
    # `node.expr` would apply equalities that PyTorch's decompositions assumed along the way.
    return number.node._expr if is_symbolic(number) else number


def simplified(size: Size) -> Size:
    """An int, if the size is the same whatever its symbols are."""
    return int(expression(size)) if isinstance(size, torch.SymInt) and expression(size).is_number else size


def typical(size: Size, examples: Mapping[Symbol, int]) -> int:
    """A dynamic size as it is in the example."""
    return size if static(size) else max(int(expression(size).xreplace(examples)), 0)


def symbols_in(thing: object) -> Iterator[Symbol]:
    """The sympy symbols in a number, or in nested lists of numbers."""
    if isinstance(thing, (list, tuple)):
        for part in thing:
            if not isinstance(part, int):
                yield from symbols_in(part)
    elif is_symbolic(thing):
        yield from sorted(expression(thing).free_symbols, key=str)
