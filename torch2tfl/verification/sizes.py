"""Which dynamic sizes to try."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from torch2tfl.fileformat import size_guards as guards
from torch2tfl.fileformat.metadata import Interface

Sizes = dict[str, int]

REACH = 1024  # how far from a wanted size to look for one that meets the guards
BRANCHES = 8


def to_try(interface: Interface, example: Sizes, runs: Callable[[Sizes], bool]) -> list[Sizes]:
    """The smallest sizes at which the source `runs`, each of them alone, and odd ones on either side of the example."""
    smallest = _smallest(interface, example, runs)
    between = {name: (smallest[name] + value) // 2 | 1 for name, value in example.items()}
    # Each size grows by another amount, since equal sizes hide a mix-up between them.
    larger = {name: (value + value // 8 + 2 + 2 * i) | 1 for i, (name, value) in enumerate(example.items())}
    chosen = [example, smallest]
    # A squeeze() or a broadcast goes another way for each size that is 1, but often the right way when all are.
    others = {name: value if value > smallest[name] else larger[name] for name, value in example.items()}
    alone = [(size.name, low) for size in interface.sizes for low in dict.fromkeys((size.low, smallest[size.name]))]
    wanted = [*(others | {name: low} for name, low in alone if len(example) > 1), between, larger]
    if len(example) == 1 and (high := interface.sizes[0].high) and high <= 4 * interface.sizes[0].example:
        wanted.append(dict.fromkeys(example, high))
    for target in wanted:
        if (sizes := nearest(interface, target)) and sizes not in chosen:
            chosen.append(sizes)
    return [sizes for sizes in chosen if sizes != example]


def label(sizes: Sizes) -> str:
    return ", ".join(f"{name} = {n}" for name, n in sizes.items())


def nearest(interface: Interface, target: Mapping[str, int]) -> Sizes | None:
    """Sizes within the ranges and the guards, each in turn as near to its target as can be."""

    def extend(chosen: Sizes) -> Iterator[Sizes]:
        if len(chosen) == len(interface.sizes):
            yield chosen
            return
        size = interface.sizes[len(chosen)]
        centre = max(size.low, min(target[size.name], size.high or target[size.name]))
        values = np.arange(max(size.low, centre - REACH), min(size.high or centre + REACH, centre + REACH) + 1)
        for guard in interface.guards:
            if size.name in (names := guards.names(guard)) and names <= {size.name, *chosen}:
                values = values[guards.evaluate(guard, {**chosen, size.name: values})]
        for value in values[np.argsort(abs(values - centre - 0.25))][:BRANCHES]:
            if next(budget) < 1000:
                yield from extend({**chosen, size.name: int(value)})

    budget = itertools.count()
    return next(extend({}), None)


def _smallest(interface: Interface, example: Sizes, runs: Callable[[Sizes], bool]) -> Sizes:
    lowest = nearest(interface, {size.name: size.low for size in interface.sizes})
    if lowest and runs(lowest):
        return lowest
    best = example
    for size in interface.sizes:
        fails, works = size.low - 1, best[size.name]
        guess = size.low
        while fails + 1 < works:
            sizes = nearest(interface, {**best, size.name: guess})
            if sizes and sizes[size.name] < works and runs(sizes):
                best, works = sizes, sizes[size.name]
            else:
                fails = guess
            guess = (fails + works) // 2
    return best
