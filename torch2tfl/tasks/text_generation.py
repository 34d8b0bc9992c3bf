"""A causal language model, as a file that prefills and decodes, and as a bundle. The work is in `generation/`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch2tfl import generation
from torch2tfl.errors import ConversionError, require
from torch2tfl.generation import Chat
from torch2tfl.options import TEXT_GENERATION
from torch2tfl.runtime import ModelFile
from torch2tfl.tasks.answers import Answer
from torch2tfl.tasks.base import BaseTask, Given, Measure, Wrapped
from torch2tfl.tasks.pretrained import input_of, processor_part
from torch2tfl.tasks.samples import TEXT, Sample
from torch2tfl.tasks.tokenizing import TOKENIZER_FILE, tokenizer_in
from torch2tfl.tasks.transcripts import characters_right


@dataclass(frozen=True, kw_only=True)
class TextGeneration(BaseTask):
    """The fields are those of `Chat`. A model converts without one too, and `mute` then says why it has none."""

    name = TEXT_GENERATION
    medium = TEXT
    measure = Measure("characters right", 0.0)
    settings = ("processor", "context", "prefill")

    template: str = ""
    start: int | None = None
    stops: Sequence[int] = ()
    sampling: Sequence[Any] = ()
    gpu: bool = False  # the file's target
    mute: str = "the bundle holds no tokenizer.json, so only LiteRT-LM can chat with it"

    @classmethod
    def recognises(cls, given: Given) -> bool:
        model = base_of(given.model)
        return input_of(model) == "input_ids" and model.can_generate() and not model.config.is_encoder_decoder

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        require("transformers")
        from torch2tfl.generation.language_model import LanguageModel

        options = given.options
        model = LanguageModel(given.model, _tokenizer(given), options.context, options.prefill)
        try:
            chat, notices = generation.chat_of(model.model, model.tokenizer)
            if hasattr(model.model, "get_image_features"):
                notices.append("The file takes only text. The task for pictures too is image-text-to-text.")
        except ConversionError as error:
            return Wrapped(cls(mute=str(error)), model, takes_samples=model.calibrate_on)
        notices = [] if given.recorded else notices
        return Wrapped(
            cls(gpu=given.target == "gpu").with_chat(chat), model, notices=notices, takes_samples=model.calibrate_on
        )

    def with_chat(self, chat: Chat) -> TextGeneration:
        fields = {name: getattr(chat, name) for name in ("template", "start", "stops", "sampling")}
        return replace(self, **fields, mute="", files={**self.files, TOKENIZER_FILE: chat.tokenizer.encode()})

    @property
    def chat(self) -> Chat:
        if self.mute:
            raise ConversionError(self.mute)
        if not self.files.get(TOKENIZER_FILE):
            raise ConversionError("the model was unpacked from a bundle, which has its tokenizer. Give the bundle.")
        return Chat(self.files[TOKENIZER_FILE].decode(), self.template, self.start, self.stops, self.sampling)

    def decode(self, sample: Sample) -> str:
        return sample.text or ""

    def conversation(self, file: ModelFile) -> Turns:
        if not generation.generates(file):
            raise ConversionError("the bundle's model has other inputs than torch2tfl gives one. Use litert-lm run.")
        return Turns(generation.Conversation(file, self.chat))

    def bundler(self) -> Callable[[ModelFile, Path], None]:
        generation.bundle_builder()
        chat = self.chat
        return lambda file, path: generation.write_bundle(file, chat, path, self.gpu)

    def compare(self, want: Answer, got: Answer) -> float:
        return characters_right(want, got)


class Turns:
    def __init__(self, conversation: generation.Conversation) -> None:
        self.conversation, self.restart = conversation, conversation.restart

    def run(self, decoded: str, stream: Callable[[str], None] = lambda piece: None, most: int | None = None) -> Answer:
        text, finished = self.conversation.answer(decoded, stream, most)
        return Answer(text=text, finished=finished)


def base_of(model: Any) -> Any:
    return model.get_base_model() if type(model).__module__.startswith("peft.") else model


def _tokenizer(given: Given) -> Any:
    """The user's; else the one beside the model, or in the file that is verified; else None."""
    transformers, given = require("transformers"), replace(given, model=base_of(given.model))
    if given.options.processor is not None:
        tokenizer = processor_part(given, "tokenizer")
        if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            raise ConversionError(f"the processor must be a tokenizer of transformers, not {type(tokenizer).__name__}")
        return tokenizer
    for place in filter(None, dict.fromkeys([given.location, getattr(given.model, "name_or_path", "")])):
        with contextlib.suppress(OSError, ValueError, TypeError, ImportError):
            tokenizer = transformers.AutoTokenizer.from_pretrained(os.fspath(place), trust_remote_code=False)
            if len(tokenizer) > 2 * len(tokenizer.all_special_tokens):  # without its files, it may be made empty
                return tokenizer
    if given.recorded and given.recorded.files.get(TOKENIZER_FILE):
        return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer_in(given.recorded.files))
    return None


TASK = TextGeneration
