"""An Ultralytics model in the form that its own `YOLO("best.tflite")` runs, with the record that it looks for."""

import fnmatch
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from torch2tfl.errors import ConversionError, WrongUsage
from torch2tfl.fileformat.metadata import Tree
from torch2tfl.options import Calibration, ChannelsLast, Quantization
from torch2tfl.sources.source import Source
from torch2tfl.sources.task import calibration_of
from torch2tfl.tasks.base import Arrays
from torch2tfl.tasks.pictures import letterboxed, pixels_of
from torch2tfl.tasks.ultralytics import Yolo, is_ultralytics, is_yolo_object
from torch2tfl.tasks.vision import VisionTask

RECORD_FILE = "metadata.json"
_BARE = (
    "The bare network keeps its own outputs. For a file that Ultralytics runs, convert the YOLO object that holds it."
)
_WITH_BOXES = ("detect", "segment", "pose", "obb")


def already_built() -> WrongUsage:
    return WrongUsage("a saved model is already built, so --model-arg does not apply to it")


def note_training(model: nn.Module, checkpoint: Any) -> None:
    """A checkpoint keeps the settings of its training, with the size of its pictures, beside the network."""
    if is_ultralytics(model) and isinstance(checkpoint, Mapping) and checkpoint.get("train_args"):
        vars(model)["args"] = checkpoint["train_args"]


def adopted(source: Source, always: bool = False, model_args: Mapping[str, Any] = {}) -> Source:
    """With a `Yolo` in place of a `YOLO` object. A bare network that has an example stays, unless `always`."""
    model, examples = source.model, [*source.args, *source.kwargs.values()]
    is_bare = not (isinstance(model, Yolo) or is_yolo_object(model))
    if model_args and not is_ultralytics(model):
        raise already_built()
    if not is_ultralytics(model) or (is_bare and examples and not always):
        return source
    if model_args.get("nms", False) is not False:
        raise WrongUsage("the only --model-arg of an Ultralytics checkpoint is nms=False, for its NMS-free head")
    yolo = model if isinstance(model, Yolo) else Yolo(model, model_args.get("nms"))
    return replace(
        source, model=yolo, args=(yolo.example_among(examples),), kwargs={}, sized=source.sized and bool(examples)
    )


def with_float_decoding(source: Source, options: Quantization | None) -> Quantization | None:
    """A head adds its distances to a grid over the whole picture. In 8 bits, that would move a box by many pixels.

    The layers that give class logits stay float too: a range would clip the few high ones, which are the objects.
    """
    yolo = source.model
    is_integer = options and (options.is_auto or options.modes[0].integer) and not options.integer_only
    if not (options and is_integer and isinstance(yolo, Yolo) and yolo.task in _WITH_BOXES) or yolo.is_transformer:
        return options
    head = f"*.network.model.{len(yolo.network.model) - 1}"
    branches = [f"{head}.*cv[0-9]*", *[f"{head}.proto"] * (yolo.task == "segment")]
    logits = [
        f"{head}.{path}"
        for path, _ in yolo.head.named_modules()
        if fnmatch.fnmatch(path, "*cv3.?.2") and not path.startswith("proto")
    ]
    layers = {head: "float", **dict.fromkeys(branches, options.mode), **dict.fromkeys(logits, "float")}
    return replace(options, layers=layers | dict(options.layers))


def for_its_client(source: Source, calibration: Calibration, channels_last: ChannelsLast) -> tuple[Source, Any]:
    """Any model but a `Yolo` stays as it is. The calibration data may be pictures."""
    if not isinstance(yolo := source.model, Yolo):
        return replace(source, notices=source.notices + [_BARE] * is_ultralytics(yolo)), calibration
    batch, channels, height, width = source.args[0].shape
    if not isinstance(channels_last, bool):
        raise ConversionError("Ultralytics reads all images of a file in one layout: give --channels-last no names")
    record = {
        "task": yolo.task,
        "head": type(yolo.head).__name__,
        "names": dict(enumerate(yolo.labels)),
        "stride": yolo.stride,
        "batch": batch,
        "channels": channels,
        "imgsz": [height, width],
        "end2end": yolo.is_nms_free,
    }
    record |= {"kpt_shape": list(yolo.head.kpt_shape)} if yolo.task == "pose" else {}
    record |= {"kpt_names": yolo.network.kpt_names} if hasattr(yolo.network, "kpt_names") else {}
    # As text, the names keep their integer keys, which JSON would not.
    files = {RECORD_FILE: json.dumps(record | {"names": repr(record["names"])}).encode()}
    crop, letterbox = 1.0 if yolo.task == "classify" else None, yolo.task != "classify" and not yolo.is_transformer
    pictures = _Pictures(
        shape=(height, width, channels), mean=(0,), std=(1,), crop=crop, letterbox=letterbox, batch=batch
    )
    calibration, notices = calibration_of(pictures, calibration)
    model = type(type(yolo.network).__name__, (_ClientForm,), {})(yolo, channels_last)
    return replace(source, model=model, files=files, notices=source.notices + notices), calibration


def as_in_file(source: Source, inputs: Sequence[Tree], calibration: Calibration) -> tuple[Source, Any]:
    """As `for_its_client`, to verify a file with these inputs."""
    if isinstance(source.model, Yolo) and not source.sized and all(isinstance(n, int) for n in inputs[0].shape):
        noise = torch.rand(cast(Any, inputs[0].shape), generator=torch.Generator().manual_seed(0))
        source = adopted(replace(source, args=(noise,)))
    return for_its_client(source, calibration, any(x.channels_last for x in inputs))


class _ClientForm(nn.Module):
    """Boxes and keypoints are shares of the picture, but for those of an NMS-free head in a channels-first file."""

    def __init__(self, yolo: Yolo, channels_last: bool) -> None:
        super().__init__()
        self.yolo = yolo
        self.in_shares = yolo.task in _WITH_BOXES and not yolo.is_transformer
        self.in_shares &= channels_last or not yolo.is_nms_free

    def forward(self, images: Tensor) -> Any:
        yolo, result = self.yolo, self.yolo(images)
        if not self.in_shares:
            return result
        rows = result[0] if yolo.task == "segment" else result
        axis = 2 if yolo.is_nms_free else 1
        units = [images.shape[3], images.shape[2]] * 2
        points, values = yolo.head.kpt_shape if yolo.task == "pose" else (0, 0)
        units += [1] * (rows.shape[axis] - 4 - points * values) + [*units[:2], 1][:values] * points
        rows = rows / (torch.tensor(units) if yolo.is_nms_free else torch.tensor(units)[:, None])
        return (rows, result[1]) if yolo.task == "segment" else rows


@dataclass(frozen=True, kw_only=True)
class _Pictures(VisionTask):
    """Prepares calibration data as Ultralytics prepares what it predicts on."""

    letterbox: bool
    batch: int

    def prepare(self, decoded: Any) -> Arrays:
        if self.shape[2] not in (1, 3):
            raise ConversionError(f"the model takes {self.shape[2]} channels, so calibrate it with .npz files")
        shape = self.shape
        pixels = letterboxed(decoded, shape) if self.letterbox else pixels_of(decoded, shape, self.crop, self.resample)
        return {"images": (pixels / 255).transpose(0, 3, 1, 2).repeat(self.batch, 0)}
