"""A picture in, and a probability for each class out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch2tfl.fileformat.standard_metadata import ModelMetadata, TensorMetadata
from torch2tfl.tasks.answers import Answer, ranked
from torch2tfl.tasks.base import Arrays, Given, Measure, Wrapped
from torch2tfl.tasks.labels import LABELS_FILE
from torch2tfl.tasks.pretrained import library_of
from torch2tfl.tasks.scores import Scores, same_classes
from torch2tfl.tasks.vision import ImageInput, VisionTask
from torch2tfl.tasks.vision_libraries import family_of, is_timm_embedder, labels_for, transformers_head


@dataclass(frozen=True, kw_only=True)
class ImageClassification(VisionTask):
    name = "image-classification"
    measure = Measure("same top class", 0.7)

    @classmethod
    def recognises(cls, given: Given) -> bool:
        model = given.model
        if library_of(model) == "timm":
            return not is_timm_embedder(model)
        if library_of(model) == "ultralytics":
            return model.task == "classify"
        if family := family_of(model):
            return family not in ("detection", "segmentation", "video", "optical_flow")
        return transformers_head(model).startswith("ImageClassification")

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        image = ImageInput(given)
        scores = Scores(given, image.tried, labels_for)
        return image.wrapped(cls(files=scores.files, **image.fields()), scores.finish, scores.notices)

    def interpret(self, outputs: Arrays, decoded: Any) -> Answer:
        return {"classes": ranked(outputs["probabilities"], self.labels)}

    def compare(self, want: Answer, got: Answer) -> float:
        return same_classes(want, got)

    def metadata(self) -> ModelMetadata:
        output = TensorMetadata("probabilities", "One for each class.", labels=LABELS_FILE)
        return ModelMetadata([self.input_metadata], [output])


TASK = ImageClassification
