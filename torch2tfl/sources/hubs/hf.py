"""Models from transformers, by hub name or folder, and PEFT adapters on them."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch

from torch2tfl.errors import as_refusal, require, some
from torch2tfl.pytorch import KeepingHalfWeights
from torch2tfl.sources.adapters import Adapter
from torch2tfl.sources.randomness import seed
from torch2tfl.sources.source import Source

TOKENS = 128
IMAGE_SIZE = 224
SAMPLING_RATE = 16_000

_AXES = {
    "input_ids": ("batch", "tokens"),
    "attention_mask": ("batch", "tokens"),
    "decoder_input_ids": ("batch",),
    "pixel_values": ("batch",),
    "input_values": ("batch",),
    "input_features": ("batch",),
}


def load(name: str, model_args: dict[str, Any], pretrained: bool) -> Source:
    transformers = require("transformers")
    transformers.logging.set_verbosity_error()
    with as_refusal(f"cannot load hf:{name}"), _only_download_bars(transformers):
        options = {"dtype": torch.float32, "trust_remote_code": False, **model_args}
        if transformers.utils.find_adapter_config_file(name):
            model, missing = _adapted(transformers, name, options)
        else:
            # A float32 load in all but the copies. The loader's own threads would not be in the mode.
            with KeepingHalfWeights(), mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
                model, missing = _pretrained(transformers, name, options)
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                module.config.use_cache = False
        source = Source(
            model,
            kwargs=_examples(transformers, model.name_or_path, model),
            axes=_AXES,
            location=name,
            untrained=missing if pretrained else (),
        )
    if pretrained and missing:
        source.notices.append(f"the checkpoint lacks weights, which are random: {some(sorted(missing))}")
    return source


@contextlib.contextmanager
def _only_download_bars(transformers: ModuleType) -> Iterator[None]:
    """Those show on a terminal only."""
    with contextlib.ExitStack() as stack:
        if transformers.logging.is_progress_bar_enabled():
            stack.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
            require("huggingface_hub").utils.enable_progress_bars()
        yield


def _pretrained(transformers: ModuleType, name: str, options: dict[str, Any], kind: str = "") -> tuple[Any, set[str]]:
    """The model, and the weights that its checkpoint lacks. `kind` names its class."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    # The class that saved the checkpoint has its head, where AutoModel would drop it.
    builder = getattr(transformers, kind or (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    seed()
    model, loaded = builder.from_pretrained(name, output_loading_info=True, **options)
    return model, {*loaded["missing_keys"], *(key for key, *_ in loaded["mismatched_keys"])}


def _adapted(transformers: ModuleType, name: str, options: dict[str, Any]) -> tuple[Any, set[str]]:
    """An adapter merged into its base, and the weights that neither has."""
    adapter = Adapter(name)
    base = adapter.base(options.pop("base", None))
    with as_refusal(f"cannot load {base}, the base of hf:{name}, which --model-arg base=NAME would replace"):
        model, missing = _pretrained(transformers, base, adapter.head_options() | options, adapter.model_class)
    return adapter.merged_into(model), {key for key in missing if not adapter.holds(key)}


def _examples(transformers: ModuleType, name: str, model: Any) -> dict[str, torch.Tensor]:
    config, main = model.config, model.main_input_name
    takes = inspect.signature(model.forward).parameters
    # A model that compares texts with images needs both. One that generates text takes images as an extra.
    paired = hasattr(config, "text_config") and hasattr(config, "vision_config") and not model.can_generate()
    examples = {}
    if main == "input_ids" or paired:
        examples["input_ids"] = _tokens(_part(config, "text_config", "encoder"))
        examples["attention_mask"] = torch.ones_like(examples["input_ids"])
    if main == "pixel_values" or paired:
        examples["pixel_values"] = _image(transformers, name, _part(config, "vision_config", "encoder"))
    if main in ("input_values", "input_features"):
        examples[main] = _audio(transformers, name, _part(config, "encoder"), main)
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        examples["decoder_input_ids"] = _tokens(_part(config, "decoder"))
    return {key: examples[key] for key in takes if key in examples}


def _part(config: Any, *names: str) -> Any:
    return next((getattr(config, name) for name in names if name in config.sub_configs), config)


def _tokens(config: Any) -> torch.Tensor:
    limits = (getattr(config, name, None) or 0 for name in ("max_position_embeddings", "max_target_positions"))
    return torch.randint(config.vocab_size, (1, min([TOKENS, *(limit for limit in limits if limit > 0)])))


def _image(transformers: ModuleType, name: str, config: Any) -> torch.Tensor:
    # The processor knows the size in use. The configuration may hold a larger one from pretraining.
    try:
        processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    except OSError:
        processor = {}
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = crop or processor.get("size") or getattr(config, "image_size", None) or IMAGE_SIZE
    if isinstance(size, dict):
        size = [size.get(side) or size.get("shortest_edge") or IMAGE_SIZE for side in ("height", "width")]
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return torch.randn(1, *frames, getattr(config, "num_channels", 3), *np.broadcast_to(size, 2).tolist())


def _audio(transformers: ModuleType, name: str, config: Any, main: str) -> torch.Tensor:
    """A second of noise, which the extractor pads if the model has a fixed window."""
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    except OSError:
        if main == "input_features":
            return torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
        return torch.randn(1, SAMPLING_RATE)
    rate = extractor.sampling_rate
    return torch.randn(extractor(np.random.randn(rate), sampling_rate=rate, return_tensors="pt")[main].shape)
