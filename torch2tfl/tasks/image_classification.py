"""A picture in, and a probability for each class out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.standard_metadata import ModelMetadata, TensorMetadata
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.tasks.answers import Answer, ranked, same_top_class
from torch2tfl.tasks.base import Arrays, Given, Measure, Wrapped
from torch2tfl.tasks.labels import LABELS_FILE, given_labels
from torch2tfl.tasks.vision import ImageInput, VisionTask
from torch2tfl.tasks.vision_libraries import family_of, is_timm_embedder, labels_for, library_of, transformers_head


@dataclass(frozen=True, kw_only=True)
class ImageClassification(VisionTask):
    name = "image-classification"
    measure = Measure("same top class", 0.7)

    @classmethod
    def recognises(cls, given: Given) -> bool:
        model = given.model
        if library_of(model) == "timm":
            return not is_timm_embedder(model)
        if family := family_of(model):
            return family not in ("detection", "segmentation", "video", "optical_flow")
        return transformers_head(model).startswith("ImageClassification")

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        from torch2tfl.tasks.wrapping import are_probabilities, main_output

        def scores(result: Any) -> Tensor:
            return main_output(result, "logits")

        image = ImageInput(given)
        example, is_final = are_probabilities(lambda: torch.atleast_1d(scores(image.tried()).squeeze()), axis=0)
        if example.ndim > 1 or not example.is_floating_point():
            shape = list(scores(image.tried()).shape)
            raise ConversionError(f"a classifier gives [1, classes] scores, but the model gives {shape}")
        problem = getattr(getattr(given.model, "config", None), "problem_type", None)
        is_final |= problem == "regression"
        are_exclusive = example.numel() > 1 and problem != "multi_label_classification"
        is_binary = example.numel() == 1 and len(given_labels(given.options) or ()) == 2
        files, notices = labels_for(given, example.numel() + is_binary)

        def finish(result: Any) -> dict[str, Tensor]:
            x = scores(result).reshape(1, -1).float()
            x = x if is_final else x.softmax(-1) if are_exclusive else x.sigmoid()
            return {"probabilities": torch.cat([1 - x, x], -1) if is_binary else x}

        return image.wrapped(cls(files=files, **image.fields()), finish, notices)

    def interpret(self, outputs: Arrays, decoded: Any) -> Answer:
        return {"classes": ranked(outputs["probabilities"], self.labels)}

    def compare(self, want: Answer, got: Answer) -> float:
        return same_top_class(want, got)

    def metadata(self) -> ModelMetadata:
        output = TensorMetadata("probabilities", "One for each class.", labels=LABELS_FILE)
        return ModelMetadata([self.input_metadata], [output])


TASK = ImageClassification
