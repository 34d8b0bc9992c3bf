"""A picture in, and for each pixel a probability of each class out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.standard_metadata import Mask, ModelMetadata, TensorMetadata, flatbuffer
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.tasks.answers import Answer, ranked
from torch2tfl.tasks.base import Arrays, Given, Measure, Wrapped
from torch2tfl.tasks.labels import LABELS_FILE, given_labels
from torch2tfl.tasks.vision import ImageInput, VisionTask
from torch2tfl.tasks.vision_libraries import family_of, labels_for, transformers_head

if TYPE_CHECKING:
    from torch2tfl.tasks.pictures import Picture

_HEADS = ("SemanticSegmentation", "UniversalSegmentation", "InstanceSegmentation")
# MediaPipe's options for a segmenter. Empty ones say that the scores need no further activation.
_SEGMENTER_OPTIONS = {"SEGMENTER_METADATA": flatbuffer({}, b"V001")}


@dataclass(frozen=True, kw_only=True)
class ImageSegmentation(VisionTask):
    name = "image-segmentation"
    measure = Measure("mask overlap", 0.75)

    @classmethod
    def recognises(cls, given: Given) -> bool:
        return family_of(given.model) == "segmentation" or transformers_head(given.model) in _HEADS

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        from torch2tfl.tasks.detectors import is_detector
        from torch2tfl.tasks.wrapping import are_probabilities

        if is_detector(given.model):
            raise ConversionError(
                "the model finds objects, and gives no class for each pixel. Use --task object-detection for its "
                "boxes, or no task to keep all of its outputs."
            )
        image = ImageInput(given)
        example, is_final = are_probabilities(lambda: _scores(image.tried()), axis=1)
        if example.ndim != 4 or len(example) != 1 or not example.is_floating_point():
            shape = list(example.shape)
            raise ConversionError(f"a segmenter gives [1, classes, height, width] scores, but the model gives {shape}")
        is_binary = example.shape[1] == 1
        down, across = (side / whole for side, whole in zip(example.shape[2:], image.shape[:2], strict=True))
        if is_binary and not 0.5 <= down / across <= 2:  # any table, such as one of boxes, has the axes of a mask
            size = list(example.shape[2:])
            raise ConversionError(f"a mask has the proportions of its picture, but the model gives one of {size}")
        options, named = given.options, given_labels(given.options)
        if is_binary and len(named or "1") == 1:
            options = replace(options, labels=["background", *(named or ["foreground"])])
        files, notices = labels_for(replace(given, options=options), example.shape[1] + is_binary)

        def finish(result: Any) -> dict[str, Tensor]:
            x = _scores(result).float().permute(0, 2, 3, 1)
            x = x if is_final else x.sigmoid() if is_binary else x.softmax(-1)
            return {"probabilities": torch.cat([1 - x, x], -1) if is_binary else x}

        return image.wrapped(cls(files=files, **image.fields(whole=True)), finish, notices)

    def interpret(self, outputs: Arrays, decoded: Picture) -> Answer:
        mask = _mask(outputs["probabilities"][0], decoded.size)
        shares = np.bincount(mask.ravel(), minlength=len(self.labels)) / mask.size
        return {"classes": [one for one in ranked(shares, self.labels) if one["score"]], "mask": mask}

    def compare(self, want: Answer, got: Answer) -> float:
        """Each class's intersection over its union, weighted by the root of its area.

        So a background that fills the picture hides no object, and a speck does not count as much as one.
        """
        a, b, count = want["mask"].ravel(), got["mask"].ravel(), len(self.labels)
        in_a, in_b, both = (np.bincount(x, minlength=count) for x in (a, b, a[a == b]))
        either = in_a + in_b - both
        return float(np.average(both / either.clip(1), weights=np.sqrt(either)))

    def metadata(self) -> ModelMetadata:
        output = TensorMetadata("probabilities", "For each pixel and class.", Mask(), axes=(1, 2), labels=LABELS_FILE)
        return ModelMetadata([self.input_metadata], [output], custom=_SEGMENTER_OPTIONS)


def _scores(result: Any) -> Tensor:
    """[1, classes, height, width]."""
    from torch2tfl.tasks.wrapping import main_output

    if hasattr(result, "masks_queries_logits"):  # each query has a mask, and a class or, in the last place, none
        classes, masks = result.class_queries_logits.softmax(-1)[..., :-1], result.masks_queries_logits.sigmoid()
        scores = torch.einsum("bqc,bqhw->bchw", classes, masks) + 1e-6
        return scores / scores.sum(1, keepdim=True)
    scores = main_output(result, "logits", "out")
    return scores[:, None] if scores.ndim == 3 and len(scores) == 1 else scores


def _mask(probabilities: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The best class at each pixel of the picture. Scores are resized, and not classes, so that edges are smooth."""
    from PIL import Image

    mask = np.zeros(size[::-1], np.min_scalar_type(probabilities.shape[-1] - 1))
    best = np.full(size[::-1], -np.inf, np.float32)
    for number in np.unique(probabilities.argmax(-1)):
        scores = np.asarray(Image.fromarray(probabilities[..., number]).resize(size, Image.Resampling.BILINEAR))
        mask[scores > best] = number
        np.maximum(best, scores, out=best)
    return mask


TASK = ImageSegmentation
