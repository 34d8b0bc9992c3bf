"""Real input values from .npy and .npz files. Headers are read first, so that no size is taken on trust."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from torch2tfl.errors import ConversionError
from torch2tfl.ir.lazy import torch
from torch2tfl.sources.checksums import refuse_damaged


@dataclass(frozen=True)
class StoredArray:
    path: Path
    key: str  # empty for a .npy file
    shape: tuple[int, ...]
    numpy_dtype: np.dtype

    @property
    def dtype(self) -> torch.dtype:
        return torch.from_numpy(np.empty(0, self.numpy_dtype)).dtype

    def read(self) -> torch.Tensor:
        return torch.from_numpy(self.array())

    def array(self) -> np.ndarray:
        with _open(self.path, self.key) as file:
            array = npy.read_array(file, allow_pickle=False)
        return array.astype(self.numpy_dtype, order="C", copy=False)

    def pieces(self, rows: int) -> Iterator[torch.Tensor]:
        """So many rows at a time, without holding the rest."""
        with _open(self.path, self.key) as file:
            _, by_columns, dtype = _read_header(file)
            if by_columns:
                yield from self.read().split(rows)
                return
            for start in range(0, self.shape[0], rows):
                shape = (min(rows, self.shape[0] - start), *self.shape[1:])
                piece = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
                yield torch.from_numpy(piece.astype(dtype.newbyteorder("=")))


def stored_arrays(path: Path) -> list[StoredArray]:
    if not zipfile.is_zipfile(path):
        return [_header(path, "")]
    with _readable(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not keys:
        raise ConversionError(f"{path} holds no NumPy arrays")
    refuse_damaged(path)
    return [_header(path, key) for key in keys]


def arrays_for(file: Path, names: list[str]) -> list[StoredArray]:
    """By name; or in order, if they are unnamed or there is only one."""
    arrays = {array.key: array for array in stored_arrays(file)}
    for keys in (names, [f"arr_{i}" for i in range(len(names))], list(arrays) if len(arrays) == 1 else []):
        if len(keys) == len(names) and all(key in arrays for key in keys):
            return [arrays[key] for key in keys]
    raise ConversionError(f"{file} holds {', '.join(arrays) or 'one array'}, but the model takes {', '.join(names)}")


def _header(path: Path, key: str) -> StoredArray:
    with _open(path, key) as file:
        shape, _, dtype = _read_header(file)
        if dtype.kind not in "biuf" or dtype.itemsize > 8 or min(shape, default=1) < 1:
            raise ValueError(f"an input needs real numbers or booleans, but it holds {dtype} of shape {list(shape)}")
        return StoredArray(path, key, shape, dtype.newbyteorder("="))


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)


@contextmanager
def _open(path: Path, key: str) -> Iterator[IO[bytes]]:
    with _readable(path), path.open("rb") as file:
        if key:
            with zipfile.ZipFile(file) as archive, archive.open(f"{key}.npy") as member:
                yield member
        else:
            yield file


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NumPy, zipfile and zlib each have several kinds for a damaged file.
        raise ConversionError(f"cannot read {path} as NumPy arrays: {error}") from error
