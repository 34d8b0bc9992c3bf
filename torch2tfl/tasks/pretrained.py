"""Which library a model is from, and the files that it brings along from transformers, such as its processor."""

from __future__ import annotations

import os
from typing import Any

from torch2tfl.errors import as_refusal, require
from torch2tfl.tasks.base import Given

PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"  # of pictures or recordings, in either form


def library_of(model: Any) -> str:
    """Empty for a model of one's own."""
    if isinstance(getattr(model, "pretrained_cfg", None), dict):
        return "timm"
    if type(model).__module__ == f"{__package__}.ultralytics":
        return "ultralytics"
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return next((name for name in ("transformers", "torchvision") if name in packages), "")


def input_of(model: Any) -> str:
    """The main input of a transformers model, such as "input_ids". Empty for any other model."""
    return getattr(model, "main_input_name", "") if library_of(model) == "transformers" else ""


def location_of(given: Given, *files: str) -> str:
    """The hub name or folder to read any of these files from, if any: an adapter's that has one, or else its base's."""
    base = given.model.name_or_path if input_of(given.model) else ""
    if given.location in ("", base) or not base:
        return given.location or base
    return given.location if any(file_in(given.location, file) for file in files) else base


def file_in(location: str, file: str) -> str | None:
    """Its path, after any download."""
    return require("transformers").utils.cached_file(location, file, _raise_exceptions_for_missing_entries=False)


def processor_part(given: Given, part: str) -> Any:
    """The "tokenizer" or the "feature_extractor": the user's, or else the one beside the model. None without either."""
    if (processor := given.options.processor) is None:
        processor = location_of(given, *(["tokenizer_config.json"] if part == "tokenizer" else PROCESSOR_FILES)) or None
    if not isinstance(processor, str | os.PathLike):
        return getattr(processor, part, processor)
    transformers, name = require("transformers"), os.fspath(processor).removeprefix("hf:")
    loader = transformers.AutoTokenizer if part == "tokenizer" else transformers.AutoFeatureExtractor
    with as_refusal(f"cannot load the {part.replace('_', ' ')} of {name}, which --processor NAME would replace"):
        return loader.from_pretrained(name, trust_remote_code=False)
