"""The contents of a checkpoint in any format, read with none of its code run."""

import contextlib
import json
import pickle
import tarfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torch2tfl.errors import ConversionError, as_refusal
from torch2tfl.pytorch import inert_pickle
from torch2tfl.pytorch.inert_pickle import Inert
from torch2tfl.sources.checksums import refuse_damaged

DEEPEST = 8  # containers within containers, round a state dict
_MAGIC = pickle.encode_long(torch.serialization.MAGIC_NUMBER)


@dataclass(frozen=True)
class Entry:
    """A value anywhere in a checkpoint. `container` is the dotted name of what holds it, with its final dot."""

    container: str
    key: str
    value: Any

    @property
    def name(self) -> str:
        return self.container + self.key


def read_checkpoint(path: Path) -> Any:
    """`path` may also be an index of shards, any one of them, or their folder."""
    with as_refusal(f"cannot read {path} as safetensors or a PyTorch checkpoint"):
        if not (shards := _shards(path)):
            return _read_file(path)
        state: dict[str, Any] = {}
        for shard in shards:
            if not shard.is_file():
                raise ConversionError(f"{shard}, a shard of {path}, does not exist")
            part = _read_file(shard)
            if twice := state.keys() & part.keys():
                raise ConversionError(f"several files of {path} hold {min(twice)}. Name the one to load.")
            state |= part
        return state


def entries_of(checkpoint: Any) -> list[Entry]:
    """A pickled module gives those of its state dict."""
    seen: set[int] = set()

    def walk(holder: Any, container: str, depth: int) -> Iterator[Entry]:
        is_new = id(holder) not in seen
        seen.add(id(holder))
        for key, value in _items(holder):
            yield (entry := Entry(container, str(key), value))
            if is_new and depth < DEEPEST:
                yield from walk(value, f"{entry.name}.", depth + 1)

    return list(walk(checkpoint, "", 0))


def is_pickled_module(value: Any) -> bool:
    return isinstance(value, Inert) and all(isinstance(value.entries.get(x), dict) for x in ("_modules", "_parameters"))


def is_torchscript(path: Path) -> bool:
    return "constants.pkl" in archive_members(path)


def is_program(path: Path) -> bool:
    return bool(archive_members(path) & {"archive_format", "serialized_exported_program.json"})


def is_plain_pickle(path: Path) -> bool:
    """Whether `pickle.dump` wrote it. PyTorch's old format is a series of pickles, which begins with a magic number."""
    with path.open("rb") as file:
        start = file.read(32)
    return start.startswith(pickle.PROTO) and _MAGIC not in start


def starts_as_archive(path: Path) -> bool:
    """True also of a zip that has lost its end."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def archive_members(path: Path) -> set[str]:
    """The names in a zip archive, below the one folder in which torch puts them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.split("/", 1)[-1] for name in archive.namelist()}
    except zipfile.BadZipFile:
        return set()


def _items(holder: Any) -> list[tuple[Any, Any]]:
    if is_pickled_module(holder):
        return list(_state_of(holder, ()))
    holder = holder.entries if isinstance(holder, Inert) else holder
    if isinstance(holder, Mapping):
        return list(holder.items())
    return list(enumerate(holder)) if isinstance(holder, list | tuple) else []


def _state_of(module: Inert, parents: tuple[Inert, ...]) -> Iterator[tuple[str, Any]]:
    own = module.entries
    for key, tensor in (*own["_parameters"].items(), *own.get("_buffers", {}).items()):
        if tensor is not None and key not in own.get("_non_persistent_buffers_set", ()):
            yield key, tensor
    for name, child in own["_modules"].items():
        if is_pickled_module(child) and child not in parents:
            yield from ((f"{name}.{key}", tensor) for key, tensor in _state_of(child, (*parents, module)))


def _shards(path: Path) -> list[Path]:
    """Empty for a file that stands alone."""
    if path.is_dir():
        indices = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.bin.index.json"))
        found = [shard for index in indices for shard in _listed(index)]
        if not (found := found or sorted(path.glob("*.safetensors")) or sorted(path.glob("*model.bin"))):
            raise ConversionError(f"the folder {path} holds no safetensors file and no index of shards")
        return found
    if path.suffix.lower() == ".json":
        return _listed(path)
    indices = sorted(path.parent.glob("*.index.json")) if "-of-" in path.name else []
    return next((shards for shards in map(_listed, indices) if path in shards), [])


def _listed(index: Path) -> list[Path]:
    contents = json.loads(index.read_bytes())
    if not (isinstance(contents, dict) and contents.get("weight_map")):
        raise ConversionError(f"{index} is no index of shards, as it has no weight_map")
    return [index.parent / name for name in sorted(set(contents["weight_map"].values()))]


def _read_file(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":
            return safetensors.torch.load_file(path)
    if is_torchscript(path) or is_program(path):
        kind = "an exported program" if is_program(path) else "TorchScript"
        raise ConversionError(f"{path} is {kind}, which is a whole model. Give it as MODEL.")
    refuse_damaged(path)
    # From an open file, as torch would take a path's suffix on trust.
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of pickle's protocol, and of classes whose source cannot be compared
        if is_plain_pickle(path):
            return inert_pickle.load(file, encoding="latin1")
        if not _is_plain_tar(path):
            if not (zipfile.is_zipfile(path) or _MAGIC in file.read(32)):
                raise ConversionError(f"{path} is truncated, or is neither safetensors nor a file that PyTorch saved")
            file.seek(0)
            with contextlib.suppress(pickle.UnpicklingError):
                return torch.load(file, map_location="cpu", weights_only=True)
        file.seek(0)
        return torch.load(file, "cpu", inert_pickle, weights_only=False, errors="replace")


def _is_plain_tar(path: Path) -> bool:
    """PyTorch's first format, which it unpacks to disk. So one that holds links is left for it to refuse."""
    try:
        with tarfile.open(path, "r:") as archive:
            return all(member.isfile() for member in archive)
    except tarfile.TarError:
        return False
