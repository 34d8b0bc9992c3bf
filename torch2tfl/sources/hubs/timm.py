"""Models by name from timm."""

from typing import Any

import torch

from torch2tfl.errors import as_refusal, require
from torch2tfl.sources.hubs import unknown_model
from torch2tfl.sources.randomness import seed
from torch2tfl.sources.source import Source


def load(name: str, model_args: dict[str, Any], pretrained: bool) -> Source:
    timm = require("timm")
    name = name.removeprefix("timm/")
    if ":" not in name:
        if not timm.is_model(name):
            raise unknown_model("timm", name, timm.list_models())
        pretrained &= "." in name or timm.is_model_pretrained(name)
    with as_refusal(f"cannot load timm:{name}"):
        seed()
        model = timm.create_model(name, **{"pretrained": pretrained, **model_args})
        channels, *size = timm.data.resolve_model_data_config(model)["input_size"]
        size = timm.layers.to_2tuple(model_args.get("img_size", size))
        return Source(model, (torch.randn(1, model_args.get("in_chans", channels), *size),))
