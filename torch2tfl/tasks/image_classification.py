"""A picture in, and a probability for each class out."""

from __future__ import annotations

from dataclasses import dataclass

from torch2tfl.fileformat.standard_metadata import ModelMetadata
from torch2tfl.tasks.base import Given, Wrapped
from torch2tfl.tasks.pretrained import library_of
from torch2tfl.tasks.scores import Classifier, Scores
from torch2tfl.tasks.vision import ImageInput, VisionTask
from torch2tfl.tasks.vision_libraries import family_of, is_timm_embedder, labels_for, transformers_head


@dataclass(frozen=True, kw_only=True)
class ImageClassification(Classifier, VisionTask):
    name = "image-classification"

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

    def metadata(self) -> ModelMetadata:
        return ModelMetadata([self.input_metadata], [self.output_metadata])


TASK = ImageClassification
