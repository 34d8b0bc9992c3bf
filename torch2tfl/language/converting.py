"""The commands' work on a causal language model: the general pipeline, between its own export and verification."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from torch2tfl import pipeline
from torch2tfl.errors import ConversionError
from torch2tfl.findings import Findings
from torch2tfl.language.bundle import Bundle
from torch2tfl.language.decoding import window_of
from torch2tfl.language.generating import judge_generation
from torch2tfl.language.programs import programs
from torch2tfl.model import Model
from torch2tfl.verify import Report, Settings


class LanguageModel:
    """With `bundled`, it is saved for LiteRT-LM. A context or prefill of None is the default."""

    def __init__(self, model: Any, context: int | None = None, prefill: int | None = None, bundled: bool = False):
        name = type(model).__name__
        if not isinstance(model, transformers.PreTrainedModel):
            raise ConversionError(f"{name} is no model of transformers, whose key-value caches a language model needs")
        if model.config.is_encoder_decoder:
            raise ConversionError(
                f"{name} has an encoder, and LiteRT-LM runs only decoders. "
                "Convert its two parts as signatures, as models/encoder_decoder.py does."
            )
        if not model.can_generate() or model.main_input_name != "input_ids":
            raise ConversionError(f"{name} is no causal language model: it does not generate text from text")
        self._model, self._window = model, (context, prefill)
        self._bundle = Bundle(model, self._tokenizer()) if bundled else None

    def convert(
        self, options: pipeline.Options, verification: Settings | None, on_stage: Callable[[str], None]
    ) -> pipeline.Conversion:
        on_stage("capture")
        conversion = pipeline.run_conversion(
            self._programs(options), (), None, options, verification=None, on_stage=on_stage
        )
        on_stage("verify by generating")
        report = self.verify(conversion.model, verification) if verification else None
        notices = conversion.notices + (self._bundle.notices if self._bundle else [])
        return dataclasses.replace(conversion, name=type(self._model).__name__, report=report, notices=notices)

    def check(self, options: pipeline.Options, on_stage: Callable[[str], None]) -> Findings:
        try:
            exported = self._programs(options)
        except ConversionError as error:
            return Findings(pipeline.problems_of(error))
        return pipeline.run_check(exported, (), None, options, on_stage)

    def verify(self, file: Model, settings: Settings) -> Report:
        return judge_generation(self._model, self._tokenizer(), file, settings)

    def save(self, file: Model, path: Path) -> None:
        if self._bundle:
            self._bundle.save(file._file.path, window_of(file)[1], path)
        else:
            file.save(path)

    def _programs(self, options: pipeline.Options) -> dict[str, Any]:
        """Only today's CPU runtime takes sizes that change from call to call."""
        return programs(self._model, *self._window, static=bool(options.target.runtimes))

    def _tokenizer(self) -> Any:
        """The one beside the model, if there is one. Without its files, transformers may make an empty one."""
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._model.name_or_path, trust_remote_code=False)
        except (OSError, ValueError, TypeError, ImportError):
            return None
        return tokenizer if len(tokenizer) > 2 * len(tokenizer.all_special_tokens) else None
