"""Calibration data: checked against the model's inputs as it arrives, then read back from disk for each pass."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.metadata import Interface, Tree
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.pytorch import pytrees

MOST_HELD_OUT = 32

Sample = list[Tensor]  # the file's inputs, in its order
_ARRAYS = Tensor | np.ndarray | np.generic


@dataclass(frozen=True)
class Samples:
    """On disk, so that a generator can be read more than once, in memory that does not grow with its length."""

    _file: IO[bytes]
    _starts: list[list[int]]  # of each tensor of each sample
    _change: Callable[[Sample], Sample] = list

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Sample]:
        for starts in self._starts:
            yield self._change(list(map(self._read, starts)))

    def _read(self, start: int) -> Tensor:
        self._file.seek(start)
        return torch.from_numpy(np.load(self._file))

    def mapped(self, change: Callable[[Sample], Sample]) -> "Samples":
        return replace(self, _change=change)

    def is_blank(self) -> bool:
        """Whether there are float inputs, and every input holds one value throughout, as placeholders do."""
        first = next(iter(self))
        return any(x.is_floating_point() and x.numel() > 1 for x in first) and all(
            (x == start.flatten()[0]).all() for sample in self for x, start in zip(sample, first, strict=True)
        )

    def only(self, positions: Iterable[int]) -> "Samples":
        return replace(self, _starts=[self._starts[position] for position in positions])

    def spread(self, most: int) -> "Samples":
        """At most so many, from all over: data is often sorted by class."""
        return self.only(range(0, len(self), -(-len(self) // most)))


def held_out(count: int) -> range:
    """The positions of the samples that judge and do not calibrate: a quarter, from all over."""
    every = max(min(4, count), -(-count // MOST_HELD_OUT))
    return range(every - 1, count, every)


class SampleWriter(contextlib.AbstractContextManager["SampleWriter"]):
    """Samples on their way to disk. A tensor that repeats, as an encoder's result does, is stored once."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._last: dict[int, Tensor] = {}
        self.starts: list[list[int]] = []

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def add(self, sample: Sample) -> None:
        starts = []
        for at, x in enumerate(sample):
            if at in self._last and torch.equal(x, self._last[at]):
                starts.append(self.starts[-1][at])
            else:
                starts.append(self._file.tell())
                np.save(self._file, x.numpy())
                self._last[at] = x.clone()  # a loader may write its next batch into the same memory
        self.starts.append(starts)

    def samples(self) -> Samples:
        return Samples(self._file, self.starts)


@contextlib.contextmanager
def stored(
    data: Any, interface: Interface, progress: Callable[[str, int, int], None] = lambda *_: None
) -> Iterator[Samples | None]:
    if data is None:
        yield None
        return
    items = placed_samples(data, interface)
    with SampleWriter() as writer:
        for sample in _samples(items, interface):
            writer.add(sample)
            progress("read calibration data", len(writer.starts), 0)
        if not writer.starts:
            raise ConversionError("the calibration data is empty, or has less than one batch. Is it a spent generator?")
        yield writer.samples()


@contextlib.contextmanager
def in_a_file(samples: Iterable[Sample]) -> Iterator[Samples]:
    """Of samples that need no checking."""
    with SampleWriter() as writer:
        for sample in samples:
            writer.add(sample)
        yield writer.samples()


def placed_samples(data: Any, interface: Interface) -> Iterator[tuple[str, Any]]:
    """Each with its place, for errors to name."""
    if hasattr(data, "samples_for"):  # stacked arrays, which only the inputs' shapes can take apart
        return data.samples_for(interface)
    return ((f"sample {number}", item) for number, item in enumerate(_iterator(data), 1))


def _iterator(data: Any) -> Iterator[Any]:
    iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    if not iterable or isinstance(data, str | bytes | Mapping) or getattr(data, "ndim", None) == 0:
        kind = type(data).__name__
        hint = ". A folder or a text file needs a task, as in task='auto'" * isinstance(data, str | os.PathLike)
        raise ConversionError(f"calibration must be an iterable of example inputs, such as a list, not {kind}{hint}")
    return iter(data)


def _samples(items: Iterable[tuple[str, Any]], interface: Interface) -> Iterator[Sample]:
    """A loader's batches are cut, or joined, to the batch size that the file has."""
    leaves = interface.inputs.tensors
    firsts = {leaf.shape[0] if leaf.shape else None for leaf in leaves}
    batch = firsts.pop() if len(firsts) == 1 else None
    rest: Sample = []
    for place, item in items:
        try:
            sample = list(map(_checked, _values(item, interface), leaves))
            if not isinstance(batch, int) or any(not x.ndim or len(x) != len(sample[0]) for x in sample):
                interface.sizes_of({leaf.name: tuple(x.shape) for leaf, x in zip(leaves, sample, strict=True)})
                yield sample
                continue
            interface.sizes_of({leaf.name: (batch, *x.shape[1:]) for leaf, x in zip(leaves, sample, strict=True)})
        except ConversionError as error:
            raise ConversionError(f"calibration {place}: {error}") from None
        if rest and all(a.shape[1:] == b.shape[1:] for a, b in zip(rest, sample, strict=True)):
            sample = list(map(torch.cat, zip(rest, sample, strict=True)))
        whole = len(sample[0]) // batch * batch
        yield from ([x[at : at + batch] for x in sample] for at in range(0, whole, batch))
        rest = [x[whole:] for x in sample] if whole < len(sample[0]) else []


def _values(item: Any, interface: Interface) -> list[Any]:
    """By name from a mapping, or else in order. What is left over is labels."""
    paths = [(path, leaf.name) for path, leaf in interface.inputs.leaves() if leaf.kind == "tensor"]
    if isinstance(item, tuple | list):  # as the model is called: the order within a dict of inputs means nothing
        given = pytrees.by_path(dict(zip(interface.positional, item, strict=False)))
        if all(isinstance(given.get(path), _ARRAYS) for path, _ in paths):
            return [given[path] for path, _ in paths]
    named = item[0] if isinstance(item, tuple | list) and item else item
    if isinstance(named, Mapping):
        given = pytrees.by_path(dict(named))
        values = [next((given[key] for key in (path, path[1:], (name,)) if key in given), None) for path, name in paths]
        if missing := [name for (_, name), value in zip(paths, values, strict=True) if value is None]:
            raise ConversionError(f"it lacks the input {missing[0]}, and has {', '.join(map(str, named))}")
        return values
    values = [x for x in pytrees.flatten(item)[0] if isinstance(x, _ARRAYS)]
    if len(values) < len(paths):
        raise ConversionError(f"it has {len(values)} tensors, but the model takes {', '.join(n for _, n in paths)}")
    return list(itertools.islice(values, len(paths)))


def _checked(value: Any, leaf: Tree) -> Tensor:
    try:
        x = value.detach().cpu().to_dense() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, NotImplementedError):
        raise ConversionError(f"input {leaf.name} is not a tensor of numbers") from None
    dtype = getattr(torch, leaf.dtype)
    if x.is_floating_point() != dtype.is_floating_point or x.is_complex():
        raise ConversionError(f"input {leaf.name} is {dtype_name(x.dtype)}, but the model takes {leaf.dtype}")
    x = x.to(torch.float32 if dtype.is_floating_point else dtype)
    if not (x.isfinite() | ((x == -torch.inf) & ("mask" in leaf.name.lower()))).all():
        raise ConversionError(f"input {leaf.name} holds NaN or infinity")
    if not x.numel():
        raise ConversionError(f"input {leaf.name} is empty")
    return x[None] if x.ndim == len(leaf.shape) - 1 else x


def per_signature(calibration: Any, keys: Sequence[str]) -> dict[str, Any]:
    """Calibration data, which for several signatures is a mapping with the data of each."""
    if hasattr(calibration, "by_signature"):  # from the command line
        calibration = calibration.by_signature(list(keys))
    keyed = isinstance(calibration, Mapping) and calibration.keys() == set(keys)
    if calibration is None or (len(keys) == 1 and not keyed):
        return dict.fromkeys(keys, calibration)
    if not keyed:
        raise ConversionError(f"the calibration data must be a dict with samples for each of {', '.join(keys)}")
    return {key: calibration[key] for key in keys}
