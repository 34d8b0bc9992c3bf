"""Tracing the ways of a branch apart from each other, and joining what they return and what they write."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch2tfl.decomps.tracing.symbols import SYMBOLS, size_of
from torch2tfl.decomps.tracing.tensor import JOURNAL, Cell, Journal, Traced, Unknown, narrowed, traced, untraced, wrap
from torch2tfl.errors import Unsupported
from torch2tfl.fileformat.nesting import MAX_NESTING
from torch2tfl.ir import Builder, Constant, Value, current_builder
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.ir.sizes import Shape, Size, expression, same, symbols_in

Pair = tuple[Value, Value]  # what a tensor holds at the end of each way
_RESHAPED = (
    "This reads a tensor whose shape was changed in place under an earlier decision.\n"
    "Assign a view there, as in x = x.unsqueeze(0) for x.unsqueeze_(0)."
)


@dataclass(frozen=True)
class Way:
    """A function's nodes, and its effects, which have been undone."""

    builder: Builder
    journal: Journal
    results: list[Cell]
    values: list[Value]  # of the results
    written: dict[Cell, Value]  # the last contents of bases from outside
    reshaped: list[Traced]  # tensors from outside


def trace_way(function: Callable[[], Sequence[Tensor]]) -> Way:
    outer, around = current_builder(), JOURNAL.get()
    journal = Journal(1 + (around.depth if around else 1))
    if journal.depth > MAX_NESTING:
        hint = "Use torch.while_loop, or compute both ways and choose with torch.where."
        raise Unsupported(f"Branches and loops nest more than {MAX_NESTING} deep here. {hint}")
    token = JOURNAL.set(journal)
    try:
        with Builder(origin=outer.origin) as builder:
            builder.definitions.update(outer.definitions)
            results = list(map(traced, function()))
            values = [narrowed(x).cell.read() for x in results]
            written = {cell: _narrow(cell.value) for cell in journal.cells if not cell.view}
        reshaped = [x for x, _ in journal.reshaped.values()]
        return Way(builder, journal, [x.cell for x in results], values, written, reshaped)
    finally:
        for x, cell in list(journal.reshaped.values()):
            x.become(cell)
        journal.undo()
        JOURNAL.reset(token)


def join(then: Way, otherwise: Way, choose: Callable[[list[Pair]], Sequence[Value]]) -> list[Tensor]:
    """The results of a branch, with its writes made. `choose` adds the node that gives one value of each pair."""
    if len(then.results) != len(otherwise.results):
        raise Unsupported(f"One way gives {len(then.results)} tensors, and the other {len(otherwise.results)}.")
    cells = list(zip(then.results, otherwise.results, strict=True))
    returned = list(zip(then.values, otherwise.values, strict=True))
    for (first, second), (a, b) in zip(cells, returned, strict=True):
        if (a.dtype, a.ndim, first.is_complex) != (b.dtype, b.ndim, second.is_complex):
            kinds = f"One way gives {_describe(a, first)}, and the other {_describe(b, second)}."
            raise Unsupported(f"{kinds} Give them one dtype and one number of axes.")
    written = {
        base: (then.written.get(base) or _narrow(base.value), otherwise.written.get(base) or _narrow(base.value))
        for base in then.written | otherwise.written
    }
    joined = _Joined([*written.values(), *(pair for (a, b), pair in zip(cells, returned, strict=True) if a is not b)])
    joined.choose(choose, {_key(pair): base.value.shape for base, pair in written.items()})
    for base, pair in written.items():
        base.replace(joined[pair])
    results: dict[tuple[Cell, Cell], Cell] = {}
    for (first, second), pair in zip(cells, returned, strict=True):
        if (first, second) not in results:
            results[first, second] = first if first is second else Cell(joined[pair], first.is_complex)
    _link_twins({new: old for old, new in results.items() if new is not old[0]}, (then.journal, otherwise.journal))
    for x in then.reshaped + otherwise.reshaped:
        x.become(Cell(Unknown(x.cell.value, _RESHAPED), x.cell.is_complex))
    return list(map(Traced, map(results.__getitem__, cells)))


class _Joined:
    """One value for each pair. Only those whose halves differ need a result of the node."""

    def __init__(self, pairs: list[Pair]) -> None:
        self._values: dict[Hashable, Value] = {}
        self._open: dict[Hashable, Pair] = {}
        self._sizes: dict[tuple[Any, Any], Size] = {}  # so that results that are equally long in each way stay so
        for pair in pairs:
            if unknown := next((value for value in pair if isinstance(value, Unknown)), None):
                self._values[_key(pair)] = unknown
            elif len(set(_key(pair))) == 1:
                self._values[_key(pair)] = pair[0]
            else:
                self._open[_key(pair)] = pair

    def __getitem__(self, pair: Pair) -> Value:
        return self._values[_key(pair)]

    def choose(self, choose: Callable[[list[Pair]], Sequence[Value]], shapes: dict[Hashable, Shape]) -> None:
        """`shapes` has those that are known beforehand."""
        results = choose(list(self._open.values())) if self._open else []
        for (key, (a, b)), y in zip(self._open.items(), results, strict=True):
            axes = enumerate(zip(a.shape, b.shape, strict=True))
            y.shape = shapes.get(key) or tuple(self._size(y, axis, *sizes) for axis, sizes in axes)
            self._values[key] = y

    def _size(self, y: Value, axis: int, a: Size, b: Size) -> Size:
        if same(a, b) and all(symbol in current_builder().definitions for symbol in symbols_in(a)):
            return a
        key = expression(a), expression(b)
        if key not in self._sizes:
            (a_low, a_high), (b_low, b_high) = map(SYMBOLS.get().bounds, (a, b))
            high = None if a_high is None or b_high is None else max(a_high, b_high)
            self._sizes[key] = size_of(wrap(y), axis, min(a_low, b_low), high)
        return self._sizes[key]


def _link_twins(results: dict[Cell, tuple[Cell, Cell]], journals: tuple[Journal, Journal]) -> None:
    """A result is a new tensor here. In PyTorch it shares memory with whatever its way's result did."""
    links = []  # made at the end, or one way's would count on the other
    for side, journal in enumerate(journals):
        by_base: dict[Cell, dict[Cell, bool]] = {}  # its results, and whether each is all of it, as it is
        for result, sources in results.items():
            by_base.setdefault(sources[side].base, {})[result] = not sources[side].view
            result.memory.read_only |= sources[side].memory.read_only
        for base, own in by_base.items():
            for shared, identical in {base: True, **base.memory.twins}.items():
                others = by_base.get(shared, {}) | ({} if shared.home is journal else {shared: True})
                links += [(a, b, identical and own[a] and others[b]) for a, b in itertools.product(own, others)]
    for one in links:
        link(*one)


def link(a: Cell, b: Cell, identical: bool) -> None:
    if a is not b:
        a.memory.twins[b] = b.memory.twins[a] = identical and a.memory.twins.get(b, True)


def _key(pair: Pair) -> tuple[Hashable, Hashable]:
    with untraced():
        return pair[0].key, pair[1].key


def _narrow(value: Value) -> Value:
    return narrowed(wrap(value)).cell.value if isinstance(value, Constant) else value


def _describe(value: Value, cell: Cell) -> str:
    dtype = value.dtype.to_complex() if cell.is_complex else value.dtype
    return f"{dtype_name(dtype)} of rank {value.ndim - cell.is_complex}"
