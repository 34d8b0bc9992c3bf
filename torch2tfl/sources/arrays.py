"""Real input values from .npy and .npz files. Headers are read first, so that no size is taken on trust."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy

from torch2tfl.errors import ConversionError


@dataclass(frozen=True)
class StoredArray:
    path: Path
    key: str  # empty for a .npy file
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self) -> torch.Tensor:
        with _open(self.path, self.key) as file:
            array = npy.read_array(file, allow_pickle=False)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))


def stored_arrays(path: Path) -> list[StoredArray]:
    if not zipfile.is_zipfile(path):
        return [_header(path, "")]
    with _readable(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not keys:
        raise ConversionError(f"{path} holds no NumPy arrays")
    return [_header(path, key) for key in keys]


def _header(path: Path, key: str) -> StoredArray:
    with _open(path, key) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.kind not in "biuf" or min(shape, default=1) < 1:
            raise ValueError(f"an input needs real numbers or booleans, but it holds {dtype} of shape {list(shape)}")
        return StoredArray(path, key, shape, torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype)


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
