"""A causal language model as the pipeline takes it: programs to convert, and transformers' `generate` to judge them."""

from typing import Any

import transformers
from torch.export import ExportedProgram

from torch2tfl.errors import ConversionError
from torch2tfl.generation.adapters import merged, without_peft_wrapper
from torch2tfl.generation.export import programs
from torch2tfl.generation.generator import Generator
from torch2tfl.generation.verification import verify_generation
from torch2tfl.options import VerifyOptions
from torch2tfl.results import Report
from torch2tfl.runtime import ModelFile


class LanguageModel(Generator):
    """A length of None is the default. The tokenizer, which may be None, makes the prompts that verify the file."""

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

    def programs(self, static: bool) -> dict[str, ExportedProgram]:
        return programs(merged(self.model), self.context, self.prefill, static)

    def verify(self, file: ModelFile, settings: VerifyOptions) -> Report:
        return verify_generation(self.model, self.tokenizer, file, settings)
