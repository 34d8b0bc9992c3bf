"""A causal language model as the pipeline takes it: programs to convert, and transformers' `generate` to judge them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.export import ExportedProgram

from torch2tfl.errors import ConversionError
from torch2tfl.generation.adapters import merged, without_peft_wrapper
from torch2tfl.generation.calibration_text import CalibrationText, calibration_text
from torch2tfl.generation.decoding import window_of
from torch2tfl.generation.export import longest_trace, programs, whole_program, window_for
from torch2tfl.generation.generator import Generator, WholeModel
from torch2tfl.generation.verification import verify_generation
from torch2tfl.options import VerifyOptions
from torch2tfl.results import Report
from torch2tfl.runtime import ModelFile


class LanguageModel(Generator):
    """A length of None is the default. The tokenizer, which may be None, makes the prompts that verify the file."""

    prompts: Any = None  # if a processor's chat template counts, and not the tokenizer's

    def __init__(self, model: Any, tokenizer: Any, context: int | None, prefill: int | None) -> None:
        model = without_peft_wrapper(model)
        self.name = name = type(model).__name__
        if not isinstance(model, transformers.PreTrainedModel):
            raise ConversionError(f"{name} is no model of transformers, whose key-value caches a language model needs")
        if transformers.__version__.startswith("4."):  # whose masks and caches cannot be exported
            raise ConversionError(f"{name} cannot be converted to generate text with transformers 4. Upgrade it.")
        if model.config.is_encoder_decoder:
            raise ConversionError(
                f"{name} has an encoder, and LiteRT-LM runs only decoders. Convert it to a .tflite with --task auto."
            )
        if not model.can_generate() or model.main_input_name != "input_ids":
            raise ConversionError(f"{name} is no causal language model: it does not generate text from text")
        self.model, self.tokenizer, self.context, self.prefill = model, tokenizer, context, prefill
        self._lines: Sequence[str] | None = None

    def calibrate_on(self, lines: Sequence[str]) -> None:
        if self.tokenizer is None:
            raise ConversionError(
                "calibrating on text needs the model's tokenizer, and there is none. "
                "Convert with --processor NAME, or in Python with Task(..., processor=tokenizer)."
            )
        self._lines = lines

    def whole(self) -> WholeModel | None:
        if not (text := self._text(window_for(self.model, self.context, self.prefill)[0])):
            return None
        positions = torch.arange(len(text.windows[0]), dtype=torch.int32)
        samples, held_out = (
            [[torch.tensor([tokens], dtype=torch.int32), positions] for tokens in windows]
            for windows in (text.windows, text.held_out)
        )
        return WholeModel(whole_program(self._merged, len(positions)), samples, held_out, text.notices)

    def programs(self, static: bool) -> dict[str, ExportedProgram]:
        return programs(self._merged, self.context, self.prefill, static)

    def verify(self, file: ModelFile, settings: VerifyOptions) -> Report:
        text = self._text(window_of(file)[1])
        return verify_generation(self.model, self.tokenizer, file, settings, text.held_out if text else ())

    @functools.cached_property
    def _merged(self) -> Any:
        """Made once, as weights are known to be the same by their memory."""
        return merged(self.model)

    def _text(self, context: int) -> CalibrationText | None:
        if self._lines is None:
            return None
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        return calibration_text(
            self._lines, self.tokenizer, vocabulary, longest_trace(self.model, context), self.prompts
        )
