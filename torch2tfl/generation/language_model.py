"""A causal language model as the pipeline takes it: programs to convert, and transformers' `generate` to judge them."""

import functools
from typing import Any

import transformers
from torch.export import ExportedProgram

from torch2tfl.errors import ConversionError
from torch2tfl.generation.bundle import Bundle
from torch2tfl.generation.export import programs
from torch2tfl.generation.verification import verify_generation
from torch2tfl.options import LanguageOptions, VerifyOptions
from torch2tfl.results import Report
from torch2tfl.runtime import ModelFile


class LanguageModel:
    def __init__(self, model: Any, options: LanguageOptions) -> None:
        name = type(model).__name__
        if not isinstance(model, transformers.PreTrainedModel):
            raise ConversionError(f"{name} is no model of transformers, whose key-value caches a language model needs")
        if transformers.__version__.startswith("4."):  # whose masks and caches cannot be exported
            raise ConversionError(f"{name} cannot be converted to generate text with transformers 4. Upgrade it.")
        if model.config.is_encoder_decoder:
            raise ConversionError(
                f"{name} has an encoder, and LiteRT-LM runs only decoders. "
                "Convert its two parts as signatures, as models/encoder_decoder.py does."
            )
        if not model.can_generate() or model.main_input_name != "input_ids":
            raise ConversionError(f"{name} is no causal language model: it does not generate text from text")
        self._model, self._options = model, options
        self.bundle = Bundle(model, self._tokenizer) if options.bundled else None

    def programs(self, static: bool) -> dict[str, ExportedProgram]:
        return programs(self._model, self._options.context, self._options.prefill, static)

    def verify(self, file: ModelFile, settings: VerifyOptions) -> Report:
        return verify_generation(self._model, self._tokenizer, file, settings)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """The one beside the model, if there is one. Without its files, transformers may make an empty one."""
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._model.name_or_path, trust_remote_code=False)
        except (OSError, ValueError, TypeError, ImportError):
            return None
        return tokenizer if len(tokenizer) > 2 * len(tokenizer.all_special_tokens) else None
