"""A whole model that `torch.save` or `pickle.dump` wrote. Loading it runs code."""

import pickle
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import nn

from torch2tfl.capture import as_exportable
from torch2tfl.errors import ConversionError, WrongUsage, as_refusal, one_line, some
from torch2tfl.pytorch import HALVES, inert_pickle, replace_tensors
from torch2tfl.sources.checkpoints import is_plain_pickle
from torch2tfl.sources.scripts import Scripts
from torch2tfl.sources.source import Source
from torch2tfl.sources.ultralytics import note_training

_ACCELERATOR = re.compile(r"(cuda|mps|xpu)(:\d+)?")


def load_pickled(path: Path, key: str | None) -> Source:
    folders = list(dict.fromkeys([path.resolve().parent, Path.cwd()]))
    sys.path[:0] = map(str, folders)
    # A training script may parse its command line on import, and must not see ours.
    with as_refusal(f"cannot load {path}"), mock.patch.object(sys, "argv", [str(path)]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        reader = _pickle_module(path, Scripts(folders))
        with path.open("rb") as file:
            contents = (
                reader.Unpickler(file).load()
                if is_plain_pickle(path)
                else torch.load(file, "cpu", reader, weights_only=False)
            )
        model, notices = _choose(contents, key, path)
        note_training(model, contents)
        _move_to_cpu(model)
        replace_tensors(model, lambda x: x.float() if x.dtype in HALVES else x, parameters=True)
    source = Source(as_exportable(model))
    source.notices += notices
    return source


def no_model(path: Path) -> WrongUsage:
    return WrongUsage(f"{path} shows no model. If it is a checkpoint, name the model's code: model.py --weights {path}")


def _pickle_module(path: Path, scripts: Scripts) -> ModuleType:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name == "DistributedDataParallel" and module.startswith("torch."):
                return nn.DataParallel  # the same wrapper, but it needs no group of processes
            if (module, name) == ("torch.storage", "_load_from_bytes"):  # how `pickle.dump` keeps a tensor
                return inert_pickle.storage_from
            if module == "__main__":
                return scripts.find(name, path)
            try:
                return super().find_class(module, name)
            except ModuleNotFoundError as error:
                raise ConversionError(
                    f"{path} needs {one_line(error.name or module)}, for {one_line(f'{module}.{name}')}. "
                    "Install that package, or put its code beside the file or in the working folder."
                ) from error

    module = ModuleType("pickle")
    vars(module).update(Unpickler=Unpickler, load=pickle.load)
    return module


def _choose(contents: Any, key: str | None, path: Path) -> tuple[nn.Module, list[str]]:
    models = dict(_models(contents, ""))
    if not models:
        raise no_model(path)
    if key is not None:
        if key not in models:
            raise WrongUsage(
                f"{path} has no model under {key}. It has: {some([name or 'just one' for name in models])}"
            )
        return models[key], []
    # A loss function is a module too.
    models = {name: one for name, one in models.items() if next(one.parameters(), None) is not None} or models
    if len(set(map(id, models.values()))) == 1:
        return next(iter(models.values())), []
    if models.keys() == {"ema", "model"}:  # the average is what such trainers validate and publish
        return models["ema"], ["the model is the one under ema. For the other, give --weights-key model"]
    names = list(models)
    raise WrongUsage(f"{path} holds several models: {some(names)}. Choose one, as in --weights-key {some(names[:1])}")


def _models(value: Any, name: str, depth: int = 3) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield name, value
    elif depth:
        holder = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        for key, item in (holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})).items():
            yield from _models(item, f"{name}.{key}" if name else str(key), depth - 1)


def _move_to_cpu(model: nn.Module) -> None:
    """`map_location` has moved the tensors, but not the devices that modules remember."""
    for module in model.modules():
        if isinstance(module, nn.DataParallel):
            module.device_ids = []
        for name, value in vars(module).items():
            if isinstance(value, str | torch.device) and _ACCELERATOR.fullmatch(str(value)):
                vars(module)[name] = "cpu" if isinstance(value, str) else torch.device("cpu")
