"""Models by name from timm and torchvision."""

import difflib
from collections.abc import Iterable
from typing import Any

import torch

from torch2tfl.sources.arguments import WrongUsage
from torch2tfl.sources.randomness import seed
from torch2tfl.sources.source import Source, blame, require


def load_timm(name: str, model_args: dict[str, Any], pretrained: bool) -> Source:
    timm = require("timm")
    name = name.removeprefix("timm/")
    if ":" not in name:
        if not timm.is_model(name):
            raise _unknown("timm", name, timm.list_models())
        pretrained &= "." in name or timm.is_model_pretrained(name)
    with blame(f"cannot load timm:{name}"):
        seed()
        model = timm.create_model(name, **{"pretrained": pretrained, **model_args})
        channels, *size = timm.data.resolve_model_data_config(model)["input_size"]
        size = timm.layers.to_2tuple(model_args.get("img_size", size))
        return Source(model, (torch.randn(1, model_args.get("in_chans", channels), *size),))


def load_torchvision(name: str, model_args: dict[str, Any]) -> Source:
    models = require("torchvision").models
    if name.lower() not in models.list_models():
        raise _unknown("torchvision", name, models.list_models())
    family = models.get_model_builder(name).__module__.split(".")[2]
    # These two families would download a backbone even when no weights are asked for.
    defaults = {"weights_backbone": None} if family in ("detection", "segmentation") else {}
    with blame(f"cannot load torchvision:{name}"):
        seed()
        model = models.get_model(name, **{**defaults, **model_args})
        weights = models.get_model_weights(name)
        preset = (weights.verify(model_args.get("weights")) or weights.DEFAULT).transforms()
    size = getattr(preset, "crop_size", None) or getattr(preset, "resize_size", None) or [224]
    image = (size[0], size[-1])
    if family == "detection":
        return Source(model, ([torch.rand(3, *(model.transform.fixed_size or (320, 320)))],))
    if family == "optical_flow":
        return Source(model, (torch.randn(1, 3, *image), torch.randn(1, 3, *image)))
    return Source(model, (torch.randn(1, 3, *((16,) if family == "video" else ()), *image),))


def _unknown(hub: str, name: str, known: Iterable[str]) -> WrongUsage:
    close = difflib.get_close_matches(name, known)
    return WrongUsage(f"{hub} has no model '{name}'" + (f". Close names: {', '.join(close)}" if close else ""))
