"""Calibration data on the command line: .npz files, or the model file's get_calibration()."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch2tfl.errors import ConversionError, as_refusal
from torch2tfl.fileformat.metadata import DEFAULT_SIGNATURE, Axis, Interface
from torch2tfl.quantize import per_signature, placed_samples
from torch2tfl.sources.arguments import ARRAY_SUFFIXES
from torch2tfl.sources.arrays import StoredArray, arrays_for
from torch2tfl.sources.source import Source
from torch2tfl.tasks import MEDIA

_NEEDS_TASK = "For pictures, recordings or text, give --task too."


@dataclass(frozen=True)
class FromFunction:
    """What get_calibration() gives: samples, or a dict with samples for each signature."""

    get_calibration: Callable[[], Any]

    def by_signature(self, keys: list[str]) -> Any:
        with as_refusal("get_calibration() failed"):
            data = self.get_calibration()
        return {key: _refusing(one) for key, one in data.items()} if _is_keyed(data, keys) else _refusing(data)


def own_calibration(source: Source) -> Any:
    return source.get_calibration and FromFunction(source.get_calibration)


def _is_keyed(data: Any, keys: list[str]) -> bool:
    return isinstance(data, Mapping) and data.keys() == set(keys)


def _refusing(data: Any) -> Iterator[Any]:
    with as_refusal("get_calibration() failed"):
        yield from data


@dataclass(frozen=True)
class Adapted:
    """Any calibration data for one signature, with each sample changed."""

    data: Any
    change: Callable[[Any], Any]

    def samples_for(self, interface: Interface) -> Iterator[tuple[str, Any]]:
        (data,) = per_signature(self.data, [DEFAULT_SIGNATURE]).values()
        return ((place, self.change(sample)) for place, sample in placed_samples(data, interface))


@dataclass(frozen=True)
class ArrayFiles:
    """A file, or a folder of them. Each holds one sample, or many along the first axis."""

    path: Path

    def by_signature(self, keys: list[str]) -> Any:
        """For several signatures, the folder has a file or a folder named after each."""
        if len(keys) == 1:
            return self
        found = {file.stem if file.is_file() else file.name: file for file in self.path.glob("*")}
        if missing := [key for key in keys if key not in found]:
            raise ConversionError(f"{self.path} must be a folder with {missing[0]}.npz, and so for each signature")
        return {key: ArrayFiles(found[key]) for key in keys}

    def samples_for(self, interface: Interface) -> Iterator[tuple[str, Any]]:
        """Each with its place, for errors to name."""
        files = sorted(self.path.iterdir()) if self.path.is_dir() else [self.path]
        if self.path.is_dir() and not (files := [file for file in files if file.suffix.lower() in ARRAY_SUFFIXES]):
            raise ConversionError(f"the calibration folder {self.path} holds no .npz files. {_NEEDS_TASK}")
        if self.path.suffix.lower() in MEDIA and files == [self.path]:
            raise ConversionError(f"the calibration data {self.path} is no .npz file. {_NEEDS_TASK}")
        for file in files:
            samples = _samples(arrays_for(file, [leaf.name for leaf in interface.inputs.tensors]), interface)
            yield from ((f"sample {number} of {file}", sample) for number, sample in enumerate(samples, 1))


def _samples(arrays: list[StoredArray], interface: Interface) -> Iterator[Any]:
    leaves = interface.inputs.tensors
    extra = {len(array.shape) - len(leaf.shape) for array, leaf in zip(arrays, leaves, strict=True)}
    counts, firsts = ({x.shape[:1] for x in group} for group in (arrays, leaves))
    # Along a single axis of dynamic size lies one signal, not a batch.
    batched = len(firsts) == 1 and any(len(x.shape) > 1 or (x.shape and isinstance(x.shape[0], int)) for x in leaves)
    if len(counts) > 1 and (extra == {1} or (extra == {0} and batched)):
        lengths = ", ".join(f"{array.shape[0]} of {array.key}" for array in arrays)
        raise ConversionError(f"{arrays[0].path} holds different numbers of samples: {lengths}")
    if extra == {1}:
        return ([x[0] for x in rows] for rows in zip(*(array.pieces(1) for array in arrays), strict=True))
    if extra == {0} and batched:
        batch: Any = leaves[0].shape[0]
        if isinstance(batch, Axis):
            batch = batch.length(next(size.example for size in interface.sizes if size.name == batch.size))
        return zip(*(array.pieces(batch) for array in arrays), strict=True)
    return iter([[array.read() for array in arrays]])
