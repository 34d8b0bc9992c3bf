"""Reading or describing a picture, with an encoder-decoder."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.tasks.base import Given, Wrapped
from torch2tfl.tasks.generating import GeneratingTask
from torch2tfl.tasks.vision import ImageInput, VisionTask


@dataclass(frozen=True, kw_only=True)
class ImageToText(GeneratingTask, VisionTask):
    name = "image-to-text"
    settings = ("mean", "std", "processor", "context")
    takes = ("pixel_values",)

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        cls.refuse_others(given)
        from torch2tfl.generation.encoder_decoder import Front

        image = ImageInput(replace(given, args=(_example(given),), kwargs={}, sized=True))

        def arguments(**inputs: Tensor) -> dict[str, Tensor]:
            return image.call(lambda pixels: {"pixel_values": pixels}, inputs["image"])

        noise = image.example()
        bars = noise[:, :1, :, :1].div(255).round().mul(255).expand_as(noise).contiguous()
        front = Front([{"image": x} for x in (noise, bars, 255 - noise / 8)], arguments)
        return cls.wrapped(given, front, image.fields() | {"files": {}}, image.notices)


def _example(given: Given) -> Any:
    config = given.model.get_encoder().config
    size = np.broadcast_to(getattr(config, "image_size", 224), 2).tolist()
    if isinstance(given.recorded, VisionTask):
        size = given.recorded.shape[:2]
    elif (like := given.kwargs.get("pixel_values", next(iter(given.args), None))) is not None:
        size = like.shape[-2:]
    return torch.zeros(1, getattr(config, "num_channels", 3), *size)


TASK = ImageToText
