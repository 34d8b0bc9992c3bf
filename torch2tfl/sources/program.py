"""Programs saved by torch.export.save, and the files that are mistaken for them."""

import zipfile
from pathlib import Path

import torch

from torch2tfl.errors import ConversionError, WrongUsage, as_refusal
from torch2tfl.sources.arguments import MODEL_FORMS, WEIGHT_SUFFIXES
from torch2tfl.sources.checksums import refuse_damaged
from torch2tfl.sources.source import Source


def load_program(path: Path) -> Source:
    refuse_torchscript(path)
    members = _members(path)
    if not members & {"archive_format", "serialized_exported_program.json"}:
        if "data.pkl" in members or path.suffix.lower() in WEIGHT_SUFFIXES:
            raise WrongUsage(
                f"{path} is not an exported program. If it is a checkpoint, name the model's code too: "
                f"model.py --weights {path}"
            )
        if path.suffix.lower() == ".pt2":
            raise ConversionError(f"{path} is truncated, or was not written by torch.export.save")
        raise WrongUsage(f"{path} is not a kind of model that converts. MODEL is {MODEL_FORMS}.")
    with as_refusal(f"torch {torch.__version__} cannot load {path}"), path.open("rb") as file:
        refuse_damaged(path)
        program = torch.export.load(file)
    args, kwargs = program.example_inputs or ((), {})
    return Source(program, tuple(args), dict(kwargs))


def refuse_torchscript(path: Path) -> None:
    if "constants.pkl" in _members(path):
        raise ConversionError(
            f"{path} is a TorchScript archive, which torch.export cannot read.\n"
            "Give the model's Python code, with its state_dict() as --weights, or a .pt2 from torch.export.save."
        )


def _members(path: Path) -> set[str]:
    """The names in a zip archive, below the one folder in which torch puts them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.split("/", 1)[-1] for name in archive.namelist()}
    except zipfile.BadZipFile:
        return set()
