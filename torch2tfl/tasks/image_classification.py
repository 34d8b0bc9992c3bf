"""A picture in, and a probability for each class out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.standard_metadata import ModelMetadata, TensorMetadata
from torch2tfl.ir.lazy import Tensor
from torch2tfl.tasks.answers import Answer, ranked, same_top_class
from torch2tfl.tasks.base import Arrays, Given, Measure, Wrapped
from torch2tfl.tasks.labels import LABELS_FILE, label_files
from torch2tfl.tasks.vision import ImageInput, VisionTask
from torch2tfl.tasks.vision_libraries import family_of, labels_of, library_of, transformers_head


@dataclass(frozen=True, kw_only=True)
class ImageClassification(VisionTask):
    name = "image-classification"
    measure = Measure("same top class", 0.7)

    @classmethod
    def recognises(cls, given: Given) -> bool:
        model = given.model
        if library_of(model) == "timm":
            return bool(getattr(model, "num_classes", 0))
        if family := family_of(model):
            return family not in ("detection", "segmentation", "video", "optical_flow")
        return transformers_head(model).startswith("ImageClassification")

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        from torch2tfl.tasks.wrapping import main_output

        image = ImageInput(given)
        example = main_output(image.tried(), "logits")
        if example.squeeze().ndim > 1 or not example.is_floating_point():
            raise ConversionError(f"a classifier gives [1, classes] scores, but the model gives {list(example.shape)}")
        files, notices = label_files(given.options, example.numel(), labels_of(given))

        def finish(result: Any) -> dict[str, Tensor]:
            return {"probabilities": main_output(result, "logits").reshape(1, -1).float().softmax(-1)}

        return image.wrapped(cls(files=files, **image.fields()), finish, notices)

    def interpret(self, outputs: Arrays, decoded: Any) -> Answer:
        return {"classes": ranked(outputs["probabilities"], self.labels)}

    def compare(self, want: Answer, got: Answer) -> float:
        return same_top_class(want, got)

    def metadata(self) -> ModelMetadata:
        output = TensorMetadata("probabilities", "One for each class.", labels=LABELS_FILE)
        return ModelMetadata([self.input_metadata], [output])


TASK = ImageClassification
