"""--weights: a checkpoint, loaded strictly."""

import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from torch2tfl.errors import ConversionError, as_refusal
from torch2tfl.pytorch import HalfWeights
from torch2tfl.sources.checksums import refuse_damaged
from torch2tfl.sources.program import refuse_torchscript

KEYS_SHOWN = 8
CONTAINERS = ("state_dict", "model_state_dict", "model")


def load_weights(model: nn.Module, path: Path) -> None:
    wanted = model.state_dict(keep_vars=True)
    own_keys = {_bare(key): key for key in wanted}
    state = {key if key in wanted else own_keys.get(_bare(key), key): value for key, value in _read(path).items()}

    # safetensors keeps one name of a tied weight. Old checkpoints lack batch norm's counter, which inference ignores.
    loaded = {id(wanted[key]) for key in state if key in wanted}
    faults = {
        "missing": [key for key in wanted if id(wanted[key]) not in loaded and not key.endswith("num_batches_tracked")],
        "extra": [key for key in state if key not in wanted],
        "misshapen": [
            f"{key} is {list(value.shape)} in the file but {list(wanted[key].shape)} in the model"
            for key, value in state.items()
            if torch.is_tensor(value) and torch.is_tensor(wanted.get(key)) and value.shape != wanted[key].shape
        ],
    }
    if lines := [f"  {len(keys)} {fault}: {some(keys)}" for fault, keys in faults.items() if keys]:
        raise ConversionError("\n".join([f"the weights in {path} do not fit {type(model).__name__}", "", *lines]))
    with as_refusal(f"cannot load the weights in {path}"):
        model.load_state_dict({key: x for key, x in state.items() if not _adopted(wanted[key], x)}, strict=False)


def some(names: Sequence[str], shown: int = KEYS_SHOWN) -> str:
    rest = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {rest} more" if rest > 0 else "")


def _adopted(own: Any, given: Any) -> bool:
    """Weights that the model keeps in half precision stay so."""
    return isinstance(own, HalfWeights) and torch.is_tensor(given) and own.adopt(given)


def _bare(key: str) -> str:
    """A key without the marks of DataParallel, which wraps a whole model, and torch.compile, which wraps any part."""
    return re.sub(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.", "", key)


def _read(path: Path) -> dict[str, Any]:
    refuse_torchscript(path)
    with as_refusal(f"cannot read {path} as safetensors or a PyTorch checkpoint"):
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        found = safetensors.torch.load_file(path) if is_safetensors else _unpickle(path)
    while isinstance(found, Mapping) and (inner := [key for key in CONTAINERS if isinstance(found.get(key), Mapping)]):
        found = found[inner[0]]
    if not (isinstance(found, Mapping) and any(isinstance(value, torch.Tensor) for value in found.values())):
        holds = f"the keys {some([*map(str, found)])}" if isinstance(found, Mapping) else f"a {type(found).__name__}"
        raise ConversionError(f"{path} holds {holds}, but no state dict: bare, or under {', '.join(CONTAINERS)}")
    return {str(key): value for key, value in found.items()}


def _unpickle(path: Path) -> Any:
    refuse_damaged(path)
    try:
        # From an open file, as torch would take a path's suffix on trust.
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not (match := re.search(r"GLOBAL (\S+)", str(error))):
            raise ConversionError(f"{path} is neither safetensors nor a PyTorch checkpoint of plain tensors") from error
        raise ConversionError(
            f"{path} holds a pickled {match[1]}, and reading that could run code.\n"
            "Save the weights alone: torch.save(model.state_dict(), path)"
        ) from error
