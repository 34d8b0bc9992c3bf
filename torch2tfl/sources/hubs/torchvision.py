"""Models by name from torchvision."""

from typing import Any

import torch

from torch2tfl.errors import as_refusal, require
from torch2tfl.sources.hubs import unknown_model
from torch2tfl.sources.randomness import seed
from torch2tfl.sources.source import Source


def load(name: str, model_args: dict[str, Any], pretrained: bool) -> Source:
    models = require("torchvision").models
    if name.lower() not in models.list_models():
        raise unknown_model("torchvision", name, models.list_models())
    family = models.get_model_builder(name).__module__.split(".")[2]
    # These two families would download a backbone even when no weights are asked for.
    defaults = {"weights_backbone": None} if family in ("detection", "segmentation") else {}
    with as_refusal(f"cannot load torchvision:{name}"):
        seed()
        model = models.get_model(name, **{**defaults, **model_args})
        weights = models.get_model_weights(name)
        loaded = weights.verify(model_args.get("weights"))
        preset = (loaded or weights.DEFAULT).transforms()
    size = getattr(preset, "crop_size", None) or getattr(preset, "resize_size", None) or [224]
    image = (size[0], size[-1])
    if family == "detection":
        return Source(model, ([torch.rand(3, *(model.transform.fixed_size or (320, 320)))],), weights=loaded)
    if family == "optical_flow":
        return Source(model, (torch.randn(1, 3, *image), torch.randn(1, 3, *image)))
    return Source(model, (torch.randn(1, 3, *((16,) if family == "video" else ()), *image),), weights=loaded)
