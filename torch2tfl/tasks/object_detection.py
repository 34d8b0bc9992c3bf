"""A picture in, and a fixed number of boxes out, each with a class and a score."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from torch2tfl.fileformat.standard_metadata import Boxes, ModelMetadata, TensorMetadata
from torch2tfl.ir.lazy import Tensor
from torch2tfl.tasks.answers import LIKELY, Answer, Box
from torch2tfl.tasks.base import Arrays, Given, Measure, Wrapped
from torch2tfl.tasks.labels import LABELS_FILE
from torch2tfl.tasks.pictures import letterbox, letterboxed
from torch2tfl.tasks.vision import VisionTask

if TYPE_CHECKING:
    from torch2tfl.tasks.pictures import Picture

ROWS, MICRO_ROWS = 100, 20  # TFLite Micro takes about 25 operators for each
LEAST_OVERLAP = 0.5  # of a box with the one that it is taken for
SLACK = 0.5  # a box is found again if it keeps this share of its score


@dataclass(frozen=True, kw_only=True)
class ObjectDetection(VisionTask):
    name = "object-detection"
    measure = Measure("boxes found again", 0.6)
    float_outputs = True  # as MediaPipe needs. And 8 bits would hold only the classes that the calibration data shows.

    letterbox: bool = False  # a picture keeps its proportions, between grey bars
    target: str = "cpu"

    @classmethod
    def recognises(cls, given: Given) -> bool:
        from torch2tfl.tasks.detectors import is_detector

        return is_detector(given.model)

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        from torch2tfl.tasks import suppression
        from torch2tfl.tasks.detectors import detector_for
        from torch2tfl.tasks.wrapping import wrapper

        given = replace(given, target=getattr(given.recorded, "target", given.target))
        detector, is_micro = detector_for(given), given.target == "micro"
        image = detector.image

        def forward(outer: Any, image: Tensor) -> dict[str, Tensor]:
            found = detector.candidates(outer.model, image, is_micro)
            select, rows = (suppression.picked, MICRO_ROWS) if is_micro else (suppression.selected, ROWS)
            boxes, scores, classes = select(found, rows, detector.overlap)
            return {
                "location": boxes[None, :, [1, 0, 3, 2]],
                "category": classes[None],
                "score": scores[None],
                "count": (scores > 0).float().sum(0, keepdim=True),
            }

        files, notices = detector.label_files()
        task = cls(files=files, letterbox=detector.letterbox, target=given.target, **image.fields(whole=True))
        notices = [*image.notices, *detector.notices, *notices]
        return Wrapped(
            task, wrapper(image.given, forward), (image.example(),), notices=notices, from_own=image.from_own
        )

    def prepare(self, decoded: Picture) -> Arrays:
        return {"image": letterboxed(decoded, self.shape)} if self.letterbox else super().prepare(decoded)

    def interpret(self, outputs: Arrays, decoded: Picture) -> Answer:
        height, width, _ = self.shape
        left, top, wide, high = letterbox(decoded.size, (width, height)) if self.letterbox else (0, 0, width, height)
        corners = outputs["location"].reshape(-1, 2, 2)[..., ::-1] * (width, height)
        corners = (np.clip((corners - (left, top)) / (wide, high), 0, 1) * decoded.size).reshape(-1, 4)
        labels = dict(enumerate(self.labels))
        rows = zip(
            corners.tolist(), outputs["category"].ravel().tolist(), outputs["score"].ravel().tolist(), strict=True
        )
        boxes = [
            Box(label=labels.get(round(number), str(round(number))), score=score, box=[round(x, 2) for x in box])
            for box, number, score in rows
            if score > 0 and box[2] > box[0] and box[3] > box[1]
        ]
        return {"boxes": boxes}

    def compare(self, want: Answer, got: Answer) -> float:
        return found_again(want["boxes"], got["boxes"])

    def pairing(self) -> Callable[..., Any]:
        from torch2tfl.tasks.box_pairing import paired

        return paired

    def metadata(self) -> ModelMetadata:
        where = "Top, left, bottom and right, as shares of the picture."
        outputs = [
            TensorMetadata("location", where, Boxes((1, 0, 3, 2)), axes=(2, 2)),
            TensorMetadata("category", "The number of each box's class.", axes=(2, 2), value_labels=LABELS_FILE),
            TensorMetadata("score", "From 0 to 1, best first.", axes=(2, 2)),
            TensorMetadata("number of detections", "How many rows hold a box."),
        ]
        groups = {"detection_result": [one.name for one in outputs[:3]]}
        return ModelMetadata([self.input_metadata], outputs, output_groups=groups)


def found_again(want: list[Box], got: list[Box]) -> float:
    """The share of either answer's likely boxes that the other has too, with the same class and in about that place."""

    def is_among(one: Box, others: list[Box]) -> bool:
        alike = (x for x in others if x["label"] == one["label"] and x["score"] >= SLACK * one["score"])
        return any(_overlap(one, other) >= LEAST_OVERLAP for other in alike)

    sides = (want, got), (got, want)
    found = [[is_among(one, others) for one in side if one["score"] >= LIKELY] for side, others in sides]
    return min((sum(side) / len(side) for side in found if side), default=1.0)


def _overlap(one: Box, other: Box) -> float:
    a, b = np.reshape([one["box"], other["box"]], (2, 2, 2))
    shared = np.clip(np.minimum(a[1], b[1]) - np.maximum(a[0], b[0]), 0, None).prod()
    return float(shared / max((a[1] - a[0]).prod() + (b[1] - b[0]).prod() - shared, 1e-9))


TASK = ObjectDetection
