"""What timm, torchvision and transformers say of a vision model: how its pictures are prepared, and its labels."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch2tfl.errors import ConversionError, as_refusal, require
from torch2tfl.tasks.base import Given
from torch2tfl.tasks.labels import label_files, transformers_labels
from torch2tfl.tasks.pictures import RESAMPLING
from torch2tfl.tasks.pretrained import PROCESSOR_FILES, file_in, library_of, location_of

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """`mean` and `std` are of pixels from 0 to 1. `crop` is the share of the picture's middle that is kept, if any."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    crop: float | None = None
    resample: str = "bilinear"
    bgr: bool = False


def family_of(model: Any) -> str:
    """Of a torchvision model: "detection", "segmentation" and so on, or for a classifier a name such as "resnet"."""
    package, *rest = type(model).__module__.split(".")
    return rest[1] if package == "torchvision" and rest[0] == "models" else ""


def transformers_head(model: Any) -> str:
    """What follows "For" in its class, such as "ImageClassification". Empty for a bare or a foreign model."""
    names = (kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    head = re.fullmatch(r".*For([A-Z].*)", next(names, ""))
    return head[1] if head else ""


def is_timm_embedder(model: Any) -> bool:
    """One without a head; or CLIP's image tower, whose projection timm keeps in the classifier's place."""
    if library_of(model) != "timm":
        return False
    config, count = model.pretrained_cfg, getattr(model, "num_classes", 0)
    is_clip = "clip" in f"{config.get('architecture')}{config.get('tag')}" and count == config.get("num_classes")
    return not count or (is_clip and not _timm_labels(model))


def preprocessing_of(given: Given) -> Preprocessing | None:
    model, library = given.model, library_of(given.model)
    if isinstance(processor := given.options.processor, str | os.PathLike):
        with as_refusal(f"cannot load the image processor of {processor}"):
            processor = _image_processor(os.fspath(processor).removeprefix("hf:"))
    if processor is not None:
        return _from_processor(getattr(processor, "image_processor", processor))
    if library == "timm":
        return _from_timm(model.pretrained_cfg)
    if library == "ultralytics":
        return Preprocessing(crop=1.0)
    if library == "transformers":
        return _from_transformers(given)
    if family_of(model) == "detection":  # these normalise for themselves
        return Preprocessing()
    if given.weights is not None:
        preset = given.weights.transforms()
        crop = min(1.0, preset.crop_size[0] / preset.resize_size[0]) if hasattr(preset, "crop_size") else None
        return Preprocessing(preset.mean, preset.std, crop, preset.interpolation.value)
    crop = None if family_of(model) == "segmentation" else 224 / 256
    return Preprocessing(IMAGENET_MEAN, IMAGENET_STD, crop) if family_of(model) else None


def usual_shape(model: Any) -> tuple[int, int, int] | None:
    """Channels, height and width, for a model that came without an example."""
    if library_of(model) == "timm":
        channels, *size = model.pretrained_cfg.get("input_size", (3, 224, 224))
        height, width = getattr(getattr(model, "patch_embed", None), "img_size", None) or size
        return getattr(model, "in_chans", channels), height, width
    config = getattr(model, "config", None) if library_of(model) == "transformers" else model
    size = getattr(config, "image_size", None) or 224
    if not (library_of(model) and isinstance(size, int)):
        return None
    return getattr(config, "num_channels", 3), size, size


def labels_of(given: Given) -> Sequence[str] | None:
    model, library = given.model, library_of(given.model)
    if library == "timm":
        return _timm_labels(model)
    if library == "ultralytics":
        return model.labels
    return (
        transformers_labels(model) if library == "transformers" else given.weights and given.weights.meta["categories"]
    )


def labels_for(given: Given, count: int) -> tuple[dict[str, bytes], list[str]]:
    """As `label_files`, with the library's labels. A torchvision model does not know which weights it has."""
    family = family_of(given.model)
    if not family or given.weights is not None or given.options.labels is not None:
        return label_files(given.options, count, labels_of(given))
    models, is_segmenter = require("torchvision").models, family == "segmentation"
    usual = (models.segmentation.FCN_ResNet50_Weights if is_segmenter else models.ResNet18_Weights).DEFAULT
    files, notices = label_files(given.options, count, usual.meta["categories"])
    source = "Pascal VOC" if is_segmenter else "ImageNet"
    return files, notices or [f"The labels are those of {source}. If the model has other classes, give --labels."]


def _from_timm(config: dict[str, Any]) -> Preprocessing:
    crop = min(1.0, config.get("crop_pct") or 0.875) if config.get("crop_mode", "center") == "center" else None
    mean, std = config.get("mean", IMAGENET_MEAN), config.get("std", IMAGENET_STD)
    resample = config.get("interpolation")
    return Preprocessing(mean, std, crop, resample if resample in RESAMPLING else "bicubic")


def _timm_labels(model: Any) -> Sequence[str] | None:
    data, config = require("timm").data, model.pretrained_cfg
    if names := config.get("label_names"):
        descriptions = config.get("label_descriptions") or {}
        return [descriptions.get(name, name) for name in names]
    if not getattr(model, "num_classes", 0) or not (subset := data.infer_imagenet_subset(model)):
        return None
    info = data.ImageNetInfo(subset)
    return [info.index_to_description(index) for index in range(info.num_classes())]


def _from_transformers(given: Given) -> Preprocessing | None:
    """A processor that is there but does not load is an error, unless the user says how to normalise."""
    if not (location := location_of(given, *PROCESSOR_FILES)):
        return None
    try:
        return _from_processor(_image_processor(location))
    except (OSError, ValueError, ImportError) as error:
        with contextlib.suppress(OSError):  # a model in memory may name a folder that is gone
            if not (given.options.mean or given.options.std) and any(file_in(location, x) for x in PROCESSOR_FILES):
                way = "Give another as --processor NAME, or --mean and --std."
                raise ConversionError(f"cannot load the image processor of {location}: {error}\n{way}") from error
        return None


def _image_processor(location: str) -> Any:
    return require("transformers").AutoImageProcessor.from_pretrained(location, trust_remote_code=False)


def _from_processor(processor: Any) -> Preprocessing:
    if hasattr(processor, "data_config"):
        return _from_timm(processor.data_config)

    if not hasattr(processor, "do_resize"):
        raise ConversionError(f"the processor must be transformers' image processor, not {type(processor).__name__}")

    def setting(name: str, default: Any = None) -> Any:
        return default if (value := getattr(processor, name, None)) is None else value

    def numbers(name: str, default: float) -> list[float]:
        value = setting(name, default) if setting("do_normalize") else default
        return list(value) if isinstance(value, list | tuple) else [value]

    scale = 255 * (setting("rescale_factor", 1 / 255) if setting("do_rescale", True) else 1)
    mean, std = ([x / scale for x in numbers(*pair)] for pair in (("image_mean", 0.0), ("image_std", 1.0)))
    size, crop = (dict(setting(name, {})) for name in ("size", "crop_size"))
    share = None
    if setting("do_center_crop") and crop.get("height") and (side := size.get("shortest_edge") or size.get("height")):
        share = min(1.0, crop["height"] / side)
    elif setting("crop_pct") and (size.get("shortest_edge") or 0) < 384:
        share = setting("crop_pct")
    resample = setting("resample", 2)
    resample = RESAMPLING[resample] if isinstance(resample, int) else resample.value
    return Preprocessing(mean, std, share, resample, bool(setting("do_flip_channel_order")))
