"""A text, or a pair of them, in, and a probability for each class out. A reranker has one class."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.standard_metadata import ModelMetadata
from torch2tfl.ir.lazy import Tensor
from torch2tfl.tasks.base import Given, Wrapped
from torch2tfl.tasks.pretrained import input_of
from torch2tfl.tasks.scores import Classifier, Scores
from torch2tfl.tasks.text import TextInput, TextTask
from torch2tfl.tasks.vision_libraries import transformers_head


@dataclass(frozen=True, kw_only=True)
class TextClassification(Classifier, TextTask):
    name = "text-classification"
    settings = ("labels", "processor")
    takes_pairs = True

    @classmethod
    def recognises(cls, given: Given) -> bool:
        return transformers_head(given.model) == "SequenceClassification" and input_of(given.model) == "input_ids"

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        from torch2tfl.tasks.wrapping import wrapper

        text = TextInput(given)
        if input_of(given.model) and not text.dim and getattr(given.model.config, "pad_token_id", 0) is None:
            raise ConversionError(
                "the model's configuration has no pad_token_id, so it would classify the padding. "
                "Set one, as with --model-arg pad_token_id=ID."
            )
        scores = Scores(given, text.tried)

        def forward(outer: Any, ids: Tensor, mask: Tensor, segment_ids: Tensor) -> dict[str, Tensor]:
            return scores.finish(text.call(outer.model, ids, mask, segment_ids))

        return text.wrapped(cls(**text.fields(scores.files)), wrapper(given, forward), scores.notices)

    def metadata(self) -> ModelMetadata:
        return self.described(self.output_metadata)


TASK = TextClassification
