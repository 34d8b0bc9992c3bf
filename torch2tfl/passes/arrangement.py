"""A value with reshapes and transposes pending: any chain of them that can be is carried out as one transpose."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch2tfl.ir import Value
from torch2tfl.ir.sizes import Shape, Size, is_one, numel, same, simplified, static
from torch2tfl.ops.shaping import inverse, reshaped, transposed

Place = tuple[int, ...]  # where a factor lies in memory: the lower, the further out. Splitting one extends its place.
Factor = tuple[Place, Size]
LAST = 2**31


@dataclass(frozen=True)
class Arrangement:
    """The memory of `base`, seen as a tensor of factors. Each axis of the value meant is a run of such factors."""

    base: Value
    axes: tuple[tuple[Factor, ...], ...]
    shape: Shape

    @staticmethod
    def of(value: Value, order: Sequence[int] | None = None) -> "Arrangement":
        """`order` says which axis meant each axis of `value` is."""
        plain = Arrangement(value, tuple((((axis,), size),) for axis, size in enumerate(value.shape)), value.shape)
        return plain if order is None else plain.transposed(inverse(order))

    def transposed(self, perm: Sequence[int]) -> "Arrangement":
        return Arrangement(self.base, tuple(self.axes[a] for a in perm), tuple(self.shape[a] for a in perm))

    def regrouped(self, shape: Sequence[Size]) -> "Arrangement | None":
        """Reshaped, if every factor can stay within its own axis of the base."""
        axes = _grouped(_long(self.axes), shape)
        return None if axes is None else Arrangement(self.base, axes, tuple(shape))

    def reshaped(self, shape: Sequence[Size]) -> "Arrangement":
        if regrouped := self.regrouped(shape):
            return regrouped
        if (axes := _grouped(_runs(self.axes), shape)) is not None:
            return Arrangement(self.base, axes, tuple(shape))
        if self.is_free():
            return replace(Arrangement.of(Value(shape, self.base.dtype)), base=self.base)
        return Arrangement.of(self.value()).reshaped(shape)

    def is_free(self) -> bool:
        """Whether the elements lie in memory as they are meant."""
        places = [place for place, _ in _long(self.axes)]
        return places == sorted(places)

    def order(self) -> list[int]:
        """The order of axes that is nearest to that in memory."""
        keys: dict[int, Place] = {}
        for axis, factors in reversed(list(enumerate(self.axes))):  # a new axis of size 1 goes with the next one
            keys[axis] = max(place for place, _ in factors) if factors else keys.get(axis + 1, (LAST,)) if axis else ()
        return sorted(range(len(keys)), key=keys.__getitem__)

    def value(self, order: Sequence[int] | None = None) -> Value:
        """The value meant, with its axes in this order."""
        if order is not None:
            return self.transposed(order).value()
        if self.is_free():
            return reshaped(self.base, self.shape)
        # A reshape on only one side of the transpose, if that can be.
        if (perm := self._of_whole_base_axes()) is not None:
            return reshaped(transposed(self.base, perm), self.shape)
        nearest = self.transposed(order := self.order())
        if nearest.is_free():
            return transposed(nearest.value(), inverse(order))
        runs = _runs(self.axes)
        lying = sorted(runs, key=lambda factor: factor[0])
        perm = inverse(sorted(range(len(runs)), key=lambda position: runs[position][0]))
        return reshaped(transposed(reshaped(self.base, [size for _, size in lying]), perm), self.shape)

    def _of_whole_base_axes(self) -> list[int] | None:
        factors = [factor for axis in self.axes for factor in axis]
        if all(len(place) == 1 for place, _ in factors):
            perm = [place[0] for place, _ in factors]
            missing = [axis for axis in range(self.base.ndim) if axis not in perm]
            sized = all(a < self.base.ndim and same(self.base.shape[a], size) for (a,), size in factors)
            if sized and all(is_one(self.base.shape[axis]) for axis in missing):
                return missing + perm
        return None


def _long(axes: Sequence[Sequence[Factor]]) -> list[Factor]:
    return [factor for factor in itertools.chain(*axes) if not is_one(factor[1])]


def _runs(axes: Sequence[Sequence[Factor]]) -> list[Factor]:
    """The factors, with those that follow each other both in memory and in meaning as one."""
    factors = _long(axes)
    rank = {place: position for position, place in enumerate(sorted(place for place, _ in factors))}
    groups = [[f for _, f in run] for _, run in itertools.groupby(enumerate(factors), lambda f: rank[f[1][0]] - f[0])]
    return [(run[0][0] + (0,) * (len(run) > 1), numel([size for _, size in run])) for run in groups]


def _grouped(factors: list[Factor], shape: Sequence[Size]) -> tuple[tuple[Factor, ...], ...] | None:
    """Deal the factors out to axes of these sizes, splitting them where they divide."""
    pending, axes = factors[::-1], []
    for size in shape:
        own: list[Factor] = []
        while not is_one(size):
            if not pending:
                return None
            place, length = pending.pop()
            if (rest := quotient(size, length)) is not None:
                own.append((place, length))
                size = rest
            elif (rest := quotient(length, size)) is not None:
                own.append(((*place, 0), size))
                pending.append(((*place, 1), rest))
                size = 1
            else:
                return None
        axes.append(tuple(own))
    return None if pending else tuple(axes)


def quotient(a: Size, b: Size) -> Size | None:
    if static(a, b):
        return a // b if a and b and a % b == 0 else None
    if same(a, b):
        return 1
    if static(a) or same(b, 0):
        return None
    times = simplified(a // b)
    return times if same(times * b, a) else None
