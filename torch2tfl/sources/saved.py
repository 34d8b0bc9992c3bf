"""A model in one file, told by its contents: an exported program, TorchScript, or a whole pickled model."""

from pathlib import Path
from typing import cast

import torch

from torch2tfl.capture import as_exportable
from torch2tfl.errors import ConversionError, WrongUsage, as_refusal, require
from torch2tfl.pytorch.inert_pickle import Inert
from torch2tfl.pytorch.torchscript import load_script, traced_inputs
from torch2tfl.sources.arguments import MODEL_FORMS, WEIGHT_SUFFIXES, Arguments
from torch2tfl.sources.checkpoints import (
    entries_of,
    is_pickled_module,
    is_program,
    is_torchscript,
    read_checkpoint,
    starts_as_archive,
)
from torch2tfl.sources.checksums import refuse_damaged
from torch2tfl.sources.inputs import invented_like
from torch2tfl.sources.pickled import load_pickled, no_model
from torch2tfl.sources.source import Source
from torch2tfl.sources.ultralytics import already_built


def load_saved(arguments: Arguments) -> Source:
    path = Path(arguments.model.location)
    key = None if arguments.weights else arguments.weights_key
    if arguments.model_args.keys() - {"nms"}:
        raise already_built()
    if is_program(path) or is_torchscript(path):
        if key is not None:
            raise WrongUsage(f"{path} holds one model, so --weights-key has no effect without --weights")
        refuse_damaged(path)
        with as_refusal(f"torch {torch.__version__} cannot load {path}"):
            return _load_program(path) if is_program(path) else _load_torchscript(path)
    _require_pickled_model(path, arguments.trust)
    if not arguments.trust:
        raise WrongUsage(
            f"{path} is a whole pickled model, and loading it runs the code that it names.\n"
            "If you trust the file, give --trust. In Python, convert torch.load(path, weights_only=False).\n"
            f"To read only its tensors, name the model's code: model.py --weights {path}"
        )
    return load_pickled(path, key)


def _load_program(path: Path) -> Source:
    with path.open("rb") as file:
        program = torch.export.load(file)
    args, kwargs = program.example_inputs or ((), {})
    return Source(program, tuple(args), dict(kwargs))


def _load_torchscript(path: Path) -> Source:
    try:
        script = load_script(path)
    except RuntimeError as error:
        if "torchvision::" not in str(error):
            raise
        require("torchvision")  # which registers its operators
        script = load_script(path)
    model = cast(torch.nn.Module, as_exportable(script))
    return Source(model, invented_like(traced_inputs(path), model))


def _require_pickled_model(path: Path, trust: bool) -> None:
    try:
        contents = read_checkpoint(path)
    except ConversionError as error:
        if path.suffix.lower() == ".pt2":
            raise ConversionError(f"{path} is truncated, or was not written by torch.export.save") from error
        if starts_as_archive(path) or path.suffix.lower() in WEIGHT_SUFFIXES:
            raise
        raise WrongUsage(f"{path} is not a kind of model that converts. MODEL is {MODEL_FORMS}.") from error
    inner = [entry.value for entry in entries_of(contents)]
    # An object that rebuilds itself, as a GraphModule does, shows what it is only once its code has run.
    opaque = [contents, *inner] if trust else [contents]
    if not (any(map(is_pickled_module, inner)) or any(isinstance(value, Inert) for value in opaque)):
        raise no_model(path)
