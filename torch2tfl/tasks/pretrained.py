"""What a text or audio model brings along from transformers: its processor."""

from __future__ import annotations

import os
from typing import Any

from torch2tfl.errors import as_refusal, require
from torch2tfl.tasks.base import Given
from torch2tfl.tasks.vision_libraries import library_of


def input_of(model: Any) -> str:
    """The main input of a transformers model, such as "input_ids". Empty for any other model."""
    return getattr(model, "main_input_name", "") if library_of(model) == "transformers" else ""


def location_of(given: Given) -> str:
    """The hub name or folder that the model was loaded from, if any."""
    return given.location or (given.model.name_or_path if input_of(given.model) else "")


def processor_part(given: Given, part: str) -> Any:
    """The "tokenizer" or the "feature_extractor": the user's, or else the one beside the model. None without either."""
    processor = location_of(given) or None if given.options.processor is None else given.options.processor
    if not isinstance(processor, str | os.PathLike):
        return getattr(processor, part, processor)
    transformers, name = require("transformers"), os.fspath(processor).removeprefix("hf:")
    loader = transformers.AutoTokenizer if part == "tokenizer" else transformers.AutoFeatureExtractor
    with as_refusal(f"cannot load the {part.replace('_', ' ')} of {name}, which --processor NAME would replace"):
        return loader.from_pretrained(name, trust_remote_code=False)
