"""A language model that also reads pictures, as one bundle with its vision encoder. The work is in `generation/`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch2tfl import generation
from torch2tfl.errors import ConversionError, as_refusal, require
from torch2tfl.tasks.answers import Answer
from torch2tfl.tasks.base import Given, Wrapped
from torch2tfl.tasks.pictures import RESAMPLING, pixels_of, read_picture
from torch2tfl.tasks.pretrained import PROCESSOR_FILES, location_of
from torch2tfl.tasks.samples import PICTURES, Sample
from torch2tfl.tasks.text_generation import TextGeneration, Turns, base_of
from torch2tfl.tasks.vision_libraries import Preprocessing, preprocessing_of

if TYPE_CHECKING:
    from torch2tfl.runtime import ModelFile
    from torch2tfl.tasks.pictures import Picture

Message = tuple["Picture | None", str]


@dataclass(frozen=True, kw_only=True)
class ImageTextToText(TextGeneration):
    name = "image-text-to-text"
    medium = replace(PICTURES, prompted=True)

    crop: float | None = None
    resample: str = "bicubic"

    def __post_init__(self) -> None:
        """For a record that is damaged."""
        if not (0 < (self.crop or 1) <= 1 and self.resample in RESAMPLING):
            raise ValueError("no picture can be prepared in this way")

    @classmethod
    def recognises(cls, given: Given) -> bool:
        return super().recognises(given) and hasattr(base_of(given.model), "get_image_features")

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        require("transformers")
        require("PIL", "pictures need Pillow", "'torch2tfl[pictures]'")
        from torch2tfl.generation.vision_language_model import VisionLanguageModel

        options, processor = given.options, _processor(replace(given, model=base_of(given.model)))
        steps = preprocessing_of(replace(given, options=replace(options, processor=processor))) or Preprocessing()
        model = VisionLanguageModel(given.model, processor, steps.mean, steps.std, options.context, options.prefill)
        chat, notices = generation.chat_of(model.model, model.tokenizer, model.prompts, model.frame)
        if model.prompts.tiles:
            height, width = model.size
            notices.append(
                f"The processor would cut a picture into tiles. The file sees it whole, at {width} by {height}."
            )
        task = cls(crop=steps.crop, resample=steps.resample, gpu=given.target == "gpu").with_chat(chat)
        notices = [] if given.recorded else notices
        return Wrapped(task, model, notices=notices, takes_samples=model.calibrate_on, sampled_as=TextGeneration())

    def decode(self, sample: Sample) -> Message:  # type: ignore[override]
        if sample.content is None:
            return None, sample.text or ""
        return read_picture(sample), generation.DESCRIBE if sample.text is None else sample.text

    def conversation(self, file: ModelFile) -> Turns:
        return _PicturedTurns(super().conversation(file).conversation, self)


class _PicturedTurns(Turns):
    def __init__(self, conversation: generation.Conversation, task: ImageTextToText) -> None:
        super().__init__(conversation)
        self._task = task

    def run(self, decoded: Any, stream: Callable[[str], None] = lambda piece: None, most: int | None = None) -> Answer:
        (picture, question), task = decoded, self._task

        def pixels(shape: tuple[int, int, int]) -> Any:
            return pixels_of(picture, shape, task.crop, task.resample) / 255

        text, finished = self.conversation.answer(question, stream, most, pixels if picture else None)
        return Answer(text=text, finished=finished)


def _processor(given: Given) -> Any:
    """The user's, or else the one beside the model."""
    processor = (
        location_of(given, *PROCESSOR_FILES) or None if given.options.processor is None else given.options.processor
    )
    if isinstance(processor, str | os.PathLike):
        name = os.fspath(processor).removeprefix("hf:")
        with as_refusal(f"cannot load the processor of {name}, which --processor NAME would replace"):
            processor = require("transformers").AutoProcessor.from_pretrained(name, trust_remote_code=False)
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise ConversionError(
            "image-text-to-text needs transformers' processor, with a tokenizer and an image processor. Convert with "
            "--processor NAME, or in Python with Task(..., processor=processor). For text alone, use text-generation."
        )
    return processor


TASK = ImageTextToText
