"""Reading boxes and scores from each library's detectors, and from a user's own. This imports torch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.tasks import torchvision_detectors, ultralytics
from torch2tfl.tasks.base import Given
from torch2tfl.tasks.labels import given_labels, label_files
from torch2tfl.tasks.pretrained import library_of
from torch2tfl.tasks.suppression import Candidates, Scored, best_class, every_class
from torch2tfl.tasks.vision import ImageInput
from torch2tfl.tasks.vision_libraries import Preprocessing, labels_of, transformers_head

OVERLAP, YOLO_OVERLAP = 0.5, 0.7  # above which NMS drops a box: for a user's own detector, and as Ultralytics predicts
_LEFT_OUT = {"segment": "masks", "pose": "keypoints", "obb": "angles: a box is the upright one round its object"}
_CONVENTION = (
    "A detector returns (boxes, scores): [1, N, 4] with left, top, right and bottom in the input's pixels, and "
    "[1, N, classes] probabilities.\nIf it has done its own NMS, it returns a dict of boxes, scores and labels."
)


@dataclass(frozen=True)
class Detector:
    """`read` takes the module and its arguments. Without an `overlap`, the model needs no NMS."""

    image: ImageInput
    read: Callable[..., Scored | Candidates]
    classes: int
    overlap: float | None = None
    labels: Sequence[str] | None = None
    several_classes: bool = False  # a box may be given once for each of its likely classes
    background: bool = False  # is class 0
    letterbox: bool = False
    notices: list[str] = field(default_factory=list)

    def candidates(self, model: Any, image: Tensor, unsorted: bool) -> Candidates:
        """With `unsorted`, for a runtime that cannot sort, each box has only its best class."""
        found = self.image.call(lambda *args, **kwargs: self.read(model, *args, **kwargs), image)
        if isinstance(found, Candidates):
            return found
        return every_class(*found) if self.several_classes and not unsorted else best_class(*found)

    def label_files(self) -> tuple[dict[str, bytes], list[str]]:
        options = self.image.given.options
        if self.background and len(names := given_labels(options) or []) == self.classes - 1:
            options = replace(options, labels=["background", *names])
        return label_files(options, self.classes, self.labels)


def is_detector(model: Any) -> bool:
    if ultralytics.is_ultralytics(model):
        return ultralytics.task_of(model) in ("detect", *_LEFT_OUT)
    if transformers_head(model) == "ObjectDetection":
        return "input_ids" not in inspect.signature(model.forward).parameters  # which would name what to look for
    return torchvision_detectors.kind_of(model) is not None


def detector_for(given: Given) -> Detector:
    if isinstance(given.model, ultralytics.Yolo):
        return _from_ultralytics(given)
    if kind := torchvision_detectors.kind_of(given.model):
        return _from_torchvision(given, kind)
    image = ImageInput(given)
    example = image.tried()
    if isinstance(example, Mapping) and "pred_boxes" in example and example.keys() & {"logits", "pred_logits"}:
        return _from_queries(image, example)
    return _from_own(image, example)


def _from_ultralytics(given: Given) -> Detector:
    yolo, image = given.model, ImageInput(given)
    if yolo.task not in ("detect", *_LEFT_OUT):
        raise ConversionError(f"this Ultralytics model is for the task {yolo.task}, and gives no boxes")
    height, width, _ = image.shape
    classes, is_selected = len(yolo.labels), yolo.is_nms_free or yolo.is_transformer

    def read(model: Any, pixels: Tensor) -> Scored | Candidates:
        result = model(pixels)
        rows = result[0][0] if yolo.task == "segment" else result[0]
        rows = rows if is_selected else rows.t()
        boxes = rows[:, :4]
        if yolo.task == "obb":
            cos, sin = rows[:, -1:].cos().abs(), rows[:, -1:].sin().abs()
            boxes = _corners(torch.cat([boxes[:, :2], boxes[:, 2:] * cos + boxes[:, [3, 2]] * sin], 1))
        elif not yolo.is_nms_free:
            boxes = _corners(boxes)
        boxes = boxes if yolo.is_transformer else boxes / torch.tensor([width, height] * 2)
        return Candidates(boxes, rows[:, 4], rows[:, 5]) if is_selected else Scored(boxes, rows[:, 4 : 4 + classes])

    notices = [
        f"The file gives only boxes, and leaves out the {lost}. Without --task, it keeps all, for Ultralytics to run."
        for lost in filter(None, [_LEFT_OUT.get(yolo.task)])
    ]
    overlap = None if is_selected else YOLO_OVERLAP
    return Detector(image, read, classes, overlap, yolo.labels, letterbox=not yolo.is_transformer, notices=notices)


def _from_torchvision(given: Given, kind: torchvision_detectors.Kind) -> Detector:
    model = given.model
    if kind.proposes and given.target == "micro":
        raise ConversionError("TFLite Micro has no kernels to sort and suppress an R-CNN's proposals. Use an SSD.")
    if not (given.sized and (given.args or given.kwargs)):  # the size that it would resize a picture to
        width, height = model.transform.fixed_size or [model.transform.min_size[-1]] * 2
        given = replace(given, args=([torch.zeros(3, height, width)],), kwargs={}, sized=False)
    heads = getattr(model, "roi_heads", model)
    lost = [f"{name}s" for name in ("mask", "keypoint") if getattr(heads, f"{name}_head", None) is not None]
    notices = [f"The file gives only boxes, and leaves out the {name}. Without --task, it keeps all." for name in lost]
    image, classes = ImageInput(given, Preprocessing()), kind.classes(model)
    return Detector(image, kind.read, classes, heads.nms_thresh, labels_of(given), True, True, notices=notices)


def _from_queries(image: ImageInput, example: Mapping[str, Any]) -> Detector:
    """DETR and its kin. A softmax head has one class more than there are labels, which means "no object"."""
    given, key = image.given, "logits" if "logits" in example else "pred_logits"
    columns = example[key].shape[-1]
    if library_of(given.model) == "transformers":
        is_softmax = columns == given.model.config.num_labels + 1
    elif (labels := given_labels(given.options)) is not None:
        is_softmax = columns == len(labels) + 1
    else:
        raise ConversionError(f'give --labels, whose number tells whether the last of {columns} {key} is "no object"')

    def read(model: Any, *args: Any, **kwargs: Any) -> Scored:
        result = model(*args, **kwargs)
        logits = result[key][0]
        return Scored(_corners(result["pred_boxes"][0]), logits.softmax(-1)[:, :-1] if is_softmax else logits.sigmoid())

    return Detector(image, read, columns - is_softmax, labels=labels_of(given), several_classes=not is_softmax)


def _from_own(image: ImageInput, example: Any) -> Detector:
    boxes, scores, numbers = _own_outputs(example)
    if not ((scores >= 0) & (scores <= 1)).all():
        raise ConversionError(
            f"the model's scores are not between 0 and 1: apply its sigmoid or softmax.\n{_CONVENTION}"
        )
    height, width, _ = image.shape
    notices = []
    if len(boxes) and boxes.abs().max() < 2 < min(height, width):
        height = width = 1
        notices.append("The model's boxes are all within 2 pixels, so they are taken as shares of the picture.")
    if (boxes[:, 2:] <= boxes[:, :2]).any(1).sum() > len(boxes) / 2:
        notices.append("Most boxes are inside out, and so are dropped. The file expects left, top, right and bottom.")

    def read(model: Any, *args: Any, **kwargs: Any) -> Scored | Candidates:
        boxes, scores, numbers = _own_outputs(model(*args, **kwargs))
        boxes = boxes / torch.tensor([width, height] * 2)
        return Scored(boxes, scores) if numbers is None else Candidates(boxes, scores, numbers.float())

    if numbers is None:
        return Detector(image, read, scores.shape[1], OVERLAP, notices=notices)
    if (labels := given_labels(image.given.options)) is None:
        raise ConversionError("the model does not show how many classes it has. Name them with --labels FILE.")
    if len(numbers) and not 0 <= numbers.min() <= numbers.max() < len(labels):
        span = f"{int(numbers.min())} to {int(numbers.max())}"
        raise ConversionError(f"the model gives classes from {span}, but the labels are for 0 to {len(labels) - 1}")
    return Detector(image, read, len(labels), notices=notices)


def _own_outputs(result: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Boxes, scores and any class numbers, without the batch."""
    found = result[0] if isinstance(result, list | tuple) and len(result) == 1 else result
    if isinstance(found, Mapping):
        found = [found[name] for name in ("boxes", "scores", "labels") if name in found]
    parts = list(found) if isinstance(found, list | tuple) else [found]
    if len(parts) in (2, 3) and all(isinstance(x, Tensor) for x in parts):
        boxes, scores, *numbers = [x[0] for x in parts] if parts[0].ndim == 3 else parts
        scores = scores[:, None] if scores.ndim == 1 and not numbers else scores
        fits = boxes.shape[1:] == (4,) and scores.ndim == 2 - len(numbers) and scores.is_floating_point()
        if fits and all(x.shape[:1] == boxes.shape[:1] for x in (scores, *numbers)):
            return boxes.float(), scores.float(), numbers[0].flatten() if numbers else None
    shown = ", ".join(str(list(x.shape)) if isinstance(x, Tensor) else type(x).__name__ for x in parts)
    raise ConversionError(f"cannot find boxes and scores in what the model returns ({shown}).\n{_CONVENTION}")


def _corners(boxes: Tensor) -> Tensor:
    """From centres and sizes."""
    centre, half = boxes[:, :2], boxes[:, 2:] / 2
    return torch.cat([centre - half, centre + half], 1)
