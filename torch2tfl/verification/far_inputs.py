"""Inputs that are unlike the example on purpose, so that a model decides otherwise. The mildest come first."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from torch2tfl.fileformat.metadata import Interface, Tree
from torch2tfl.verification import inputs, sizes
from torch2tfl.verification.trials import Candidate, Trial, shape_at

FACTORS = (3, 0.3, 10, 0.1, 100, 0.01, 1000, 0.001, 10_000)
MOST_THRESHOLDS = 6
MOST_ELEMENTS = 2**14  # of inputs whose dynamic sizes are more than doubled

Change = tuple[str, Callable[[Tensor], Tensor]]  # what is done, in words that follow an input's name


def far_inputs(
    example: Trial,
    leaves: Sequence[Tree],
    interface: Interface,
    table_rows: Mapping[int, int],
    thresholds: Sequence[float],
    seed: int,
) -> Iterator[Candidate]:
    """Without end. `thresholds` are numbers that the model compares with, and `table_rows` bounds its token ids."""
    generator = torch.Generator().manual_seed(seed + 2)
    thresholds = thresholds[:MOST_THRESHOLDS]
    xs = example.inputs
    floats = [i for i, x in enumerate(xs) if x.is_floating_point() and x.numel()]
    changes = {i: list(_changes(x, table_rows.get(i), thresholds)) for i, x in enumerate(xs) if x.numel()}

    def changed(positions: Sequence[int], change: Change) -> Candidate:
        what = leaves[positions[0]].name if len(positions) == 1 else "every float"
        values = [change[1](x).to(x.dtype) if i in positions else x for i, x in enumerate(xs)]
        return Candidate(f"{example.label} with {what} {change[0]}", example.sizes, values)

    def drawn(number: int) -> Candidate:
        values = [inputs.drawn(leaves[i].name, x, x.shape, table_rows.get(i), generator) for i, x in enumerate(xs)]
        reach = (0.5, 1, 2)[number % 3]  # in powers of ten
        for i, x in enumerate(values):
            power, shift, chance = torch.rand(3, generator=generator).tolist()
            if i in floats:
                values[i] = 10 ** (reach * (2 * power - 1)) * (x + (chance < 0.3) * (4 * shift - 2) * _spread(x))
            elif len(xs) > 1 and changes.get(i) and chance < 0.5:  # some ways need a flag and a value together
                values[i] = changes[i][int(power * len(changes[i]))][1](x).to(x.dtype)
        return Candidate(f"scaled random input {number}", example.sizes, values)

    series = [map(functools.partial(changed, [i]), some) for i, some in changes.items()]
    if len(floats) > 1:
        series.insert(0, map(functools.partial(changed, floats), _float_changes(thresholds)))
    yield from _larger(example, leaves, interface)
    randoms = map(drawn, itertools.count(1))
    for turn in itertools.zip_longest(*series):
        yield from filter(None, turn)
        yield next(randoms)
    yield from randoms


def _larger(example: Trial, leaves: Sequence[Tree], interface: Interface) -> Iterator[Candidate]:
    for factor in (2, 4, 16) if interface.sizes else ():
        if chosen := sizes.nearest(interface, {name: factor * n for name, n in example.sizes.items()}):
            values = [inputs.resized(x, shape_at(leaf, chosen)) for leaf, x in zip(leaves, example.inputs, strict=True)]
            yield Candidate(sizes.label(chosen), chosen, values)
            if 4 * sum(x.numel() for x in values) > MOST_ELEMENTS:
                return


def _changes(x: Tensor, table_rows: int | None, thresholds: Sequence[float]) -> Iterator[Change]:
    if x.is_floating_point():
        yield from _float_changes(thresholds)
    elif x.dtype == torch.bool:
        yield from (("inverted", torch.logical_not), ("all true", torch.ones_like), ("all false", torch.zeros_like))
    elif not x.is_complex():
        limits = torch.iinfo(x.dtype)  # the file may hold int64 in 32 bits
        low, high = (0, table_rows - 1) if table_rows else (max(limits.min, -(2**20)), min(limits.max, 2**20))
        yield from _integer_changes(low, high, thresholds)


def _float_changes(thresholds: Sequence[float]) -> Iterator[Change]:
    def shifted(by: int) -> Change:
        return f"shifted by {by:+} times its spread", lambda x: x + by * _spread(x)

    def about(level: float) -> Change:
        return f"at about {level:.4g}", lambda x: level * (1 + 0.01 * (x - x.mean()) / _spread(x))

    def scaled(factor: float) -> Change:
        return f"times {factor:g}", lambda x: x * factor

    yield "negated", torch.neg
    yield from map(scaled, FACTORS[:4])
    yield from map(shifted, (1, -1, 4, -4))
    yield from (("made positive", torch.abs), ("made negative", lambda x: -x.abs()))
    yield from map(scaled, FACTORS[4:])
    yield from (about(number * side) for number in thresholds if 0 < abs(number) < 1e6 for side in (1.05, 0.95))
    yield from (("all ones", torch.ones_like), ("all zeros", torch.zeros_like))


def _integer_changes(low: int, high: int, thresholds: Sequence[float]) -> Iterator[Change]:
    def ending_in(number: int) -> Change:
        return f"ending in {number}", lambda x: _with_last(x, number)

    def filled(number: int) -> Change:
        return f"all {number}", lambda x: torch.full_like(x, number)

    def mapped(words: str, factor: int, offset: int) -> Change:
        return words, lambda x: (x.long() * factor + offset).clamp(low, high)

    wanted = [int(number) + step for step in (0, 1, -1) for number in thresholds]
    numbers = [number for number in dict.fromkeys([*wanted, 1, 0, 2]) if low <= number <= high]
    yield from map(ending_in, numbers)
    yield from (mapped("plus 1", 1, 1), mapped("minus 1", 1, -1), mapped("doubled", 2, 0), mapped("negated", -1, 0))
    yield from map(filled, numbers)
    yield mapped("times 10", 10, 0)


def _with_last(x: Tensor, number: int) -> Tensor:
    values = x.flatten().clone()
    values[-1] = number
    return values.view(x.shape)


def _spread(x: Tensor) -> float:
    """The deviation; or of equal values their size, or 1."""
    finite = x.float().nan_to_num(0, 0, 0)
    return float(finite.std(correction=0)) or float(finite.abs().max()) or 1.0
