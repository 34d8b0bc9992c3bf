"""Finding a step of the source among the file's tensors, whatever their layout, and measuring its error.

An error here is the power of the difference over that of the source's variation: 0.01 is 20 dB.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch2tfl.transforms.masks import MASKED
from torch2tfl.transforms.noise import power_of, signal_and_error
from torch2tfl.verification.eager_trace import Step
from torch2tfl.verification.intermediates import Probe

ROWS, CHANNELS = 32, 16  # of the sample that picks a tensor and a layout
LAYOUTS = 120
FEW_ROWS, LEAST_WIDTH = 16, 8  # of a tensor that is held whole, as it may be some rows of the source's
MOST_PARTIAL = 16  # such tensors of one module and width
RELATED = 0.6  # unrelated tensors have an error of 1 or more
WORST = 1e10

Order = tuple[int, ...]
Candidate = tuple[float, Probe, Order]  # by its distance on the sample


@dataclass(frozen=True)
class Match:
    """`error` is against the nearest tensor. `least` is what remains if the converter moved factors out of it."""

    probe: Probe
    error: float
    least: float
    unordered: float = 0.0  # the least in any order of the elements; measured only where `least` is large
    overfits: bool = False  # too few rows for `least` to show that the channels are right


class Counterparts:
    """The file's tensors after one call. Of a large one, only a small sample is held."""

    def __init__(self, probes: Sequence[Probe], read: Callable[[Probe], Tensor], paths: Mapping[str, str]) -> None:
        """`paths` gives one name to a module that has several."""
        self._read, self._paths = read, paths
        self._groups: dict[int, dict[torch.Size, list[tuple[Probe, Tensor]]]] = defaultdict(lambda: defaultdict(list))
        self.leaving: dict[tuple[str | None, int], list[Probe]] = defaultdict(list)
        self._few_rows: dict[tuple[str | None, int], list[Tensor]] = defaultdict(list)  # by module and width
        self.sizes: dict[Probe, int] = {}
        for probe in probes:
            if (x := read(probe)).numel():
                self.sizes[probe] = x.numel()
                if x.ndim and x.shape[-1] >= LEAST_WIDTH and len(_as_rows(x)) <= FEW_ROWS:
                    few = self._few_rows[self.module_of(probe), x.shape[-1]]
                    few += [x] * (len(few) < MOST_PARTIAL)
                self._groups[x.numel()][x.shape].append((probe, _tamed(x.flatten()[_grid(x.shape)])))
                self.leaving[self.module_of(probe), x.numel()] += [probe] * probe.leaves_module

    def module_of(self, probe: Probe) -> str | None:
        return probe.module and self._paths.get(probe.module, probe.module)

    def match(self, step: Step, want: Tensor) -> Match | None:
        if want.is_complex():
            return None
        want, module = want.detach().float(), self._paths.get(step.place.module, step.place.module)
        found = self._match(step, want, module)
        if not want.ndim or (found and found.least < RELATED):
            return found
        partial = [one for rows in self._rows_held(want, module) if (one := self._match(step, rows, module, True))]
        best = min(partial, key=lambda one: one.error, default=None)
        return best if best and (not found or best.error < RELATED) else found

    def _rows_held(self, want: Tensor, module: str) -> Iterator[Tensor]:
        """The file may compute only the rows that are read, or their mean. For each such tensor, the nearest rows."""
        if held := [x for x in self._few_rows[module, want.shape[-1]] if x.numel() < want.numel()]:
            rows = torch.cat([_as_rows(want), _as_rows(want).mean(0, keepdim=True)])
            tamed = _tamed(rows)
            yield from (rows[torch.cdist(_tamed(_as_rows(x)), tamed).argmin(1)].view(x.shape) for x in held)

    def _match(self, step: Step, want: Tensor, module: str, partial: bool = False) -> Match | None:
        scored = list(self._scored(want, None if step.rearranges else module))
        if not scored:
            return None
        _, probe, order = min((plain for plain, _ in scored), key=lambda one: one[0])
        got = self._read(probe)
        error = error_of(got, want.permute(order).reshape(got.shape))
        is_result = probe.leaves_module and not (probe.may_be_scaled or probe.may_be_affine)
        if step.rearranges or error < 1e-11 or (partial and is_result):  # so few rows would fit any other tensor
            return Match(probe, error, error)
        _, fitted, order = min((best for _, best in scored), key=lambda one: one[0])
        least, overfits = error, False
        if fitted.may_be_scaled or fitted.may_be_affine:
            x = _as_rows(self._read(fitted))
            y = want.permute(order).reshape(x.shape)
            least, overfits = min(error, error_of(_fit(x, y, fitted.may_be_affine), y)), len(x) < ROWS / 2
            probe = fitted if least < error / 4 else probe
        if least < RELATED or probe.may_be_affine or probe.may_be_scaled:
            return Match(probe, error, least, overfits=overfits)
        return Match(probe, error, least, error_of(*(x.flatten().sort()[0] for x in (got, want))))

    def _scored(self, want: Tensor, module: str | None) -> Iterator[tuple[Candidate, Candidate]]:
        """Each tensor as it is, and fitted. Without a module: any tensor, but only in this very order."""
        for shape, group in self._groups.get(want.numel(), {}).items():
            if not (group := [one for one in group if module is None or self.module_of(one[0]) in (module, None)]):
                continue
            probes, got = [probe for probe, _ in group], torch.stack([sample for _, sample in group])
            orders = [tuple(range(want.ndim))] if module is None else _orders(want.shape, shape)
            samples = _tamed(torch.stack([want.permute(order).take(_grid(shape)) for order in orders]))
            scale = samples[0].numel() ** -0.5  # samples of different shapes must compare
            plain = torch.cdist(got.flatten(1), samples.flatten(1)).min(1)
            for i, probe in enumerate(probes):
                distance, order = scale * float(plain.values[i]), orders[plain.indices[i]]
                if module is None or not (probe.may_be_affine or probe.may_be_scaled):
                    yield (distance, probe, order), (distance, probe, order)
                    continue
                fitted = (_fit(got[i], samples, probe.may_be_affine) - samples).flatten(1).norm(dim=1).min(0)
                yield (distance, probe, order), (scale * float(fitted.values), probe, orders[fitted.indices])


def error_of(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape or not want.numel():
        return WORST * (got.shape != want.shape)
    got, want = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.float() for x in (got, want))
    signal, error = signal_and_error(got, want)
    noise, power = float(error.square().mean()), power_of(signal)
    return 0.0 if not noise else noise / power if noise < WORST * power else WORST


def _fit(x: Tensor, y: Tensor, affine: bool) -> Tensor:
    """x with the factor for each column that brings it nearest to y; and the shift too, if `affine`."""
    x, offset = (x - x.mean(-2, keepdim=True), y.mean(-2, keepdim=True)) if affine else (x, 0)
    factors = (x * (y - offset)).sum(-2, keepdim=True) / x.square().sum(-2, keepdim=True)
    if affine:
        return x * factors.nan_to_num(0, 0, 0) + offset
    # The quantizer's factors are positive, and lie on both sides of 1: one that all channels share is a fault.
    factors = factors.where(factors > 0, torch.nan)
    uniform = (factors / factors.nanmedian(-1, keepdim=True)[0]).log().abs().nanmedian(-1, keepdim=True)[0] < 0.01
    return x * factors.where(~uniform, 1).nan_to_num(1, 1)


@functools.lru_cache(256)
def _orders(ours: torch.Size, theirs: torch.Size) -> list[Order]:
    """The orders of our axes that merge or split into the file's."""
    ones, axes = ([i for i, n in enumerate(ours) if (n > 1) == long] for long in (False, True))
    orders = [(*ones, *order) for order in itertools.islice(itertools.permutations(axes), 6 * LAYOUTS)]
    cuts = set(itertools.accumulate((1, *theirs), lambda a, b: a * b))

    def nests(order: Order) -> bool:
        both = sorted(cuts.union(itertools.accumulate((ours[i] for i in order), lambda a, b: a * b)))
        return all(b % a == 0 for a, b in itertools.pairwise(both))

    return list(filter(nests, orders))[:LAYOUTS] or orders[:1]


@functools.lru_cache(256)
def _grid(shape: torch.Size) -> Tensor:
    """Flat positions: some channels of some rows."""
    width, generator = shape[-1] if shape else 1, torch.Generator().manual_seed(0)
    height = shape.numel() // width
    rows = torch.randint(height, (ROWS,), generator=generator) if height > ROWS else torch.arange(height)
    count = max(CHANNELS, ROWS * CHANNELS // len(rows))
    channels = torch.randint(width, (count,), generator=generator) if width > count else torch.arange(width)
    return rows[:, None] * width + channels


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1] if x.ndim else 1)


def _tamed(sample: Tensor) -> Tensor:
    return sample.double().nan_to_num(0, 0, -MASKED).clamp(min=-MASKED)
