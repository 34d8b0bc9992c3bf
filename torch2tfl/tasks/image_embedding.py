"""A picture in, and one vector out: a backbone's features, pooled as its own library pools them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.standard_metadata import ModelMetadata, TensorMetadata
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.tasks.base import Given, Wrapped
from torch2tfl.tasks.embeddings import Embedder
from torch2tfl.tasks.pretrained import library_of
from torch2tfl.tasks.vision import ImageInput, VisionTask
from torch2tfl.tasks.vision_libraries import family_of, is_timm_embedder, transformers_head


@dataclass(frozen=True, kw_only=True)
class ImageEmbedding(Embedder, VisionTask):
    name = "image-embedding"
    settings = ("mean", "std", "processor")

    @classmethod
    def recognises(cls, given: Given) -> bool:
        model = given.model
        if library_of(model) != "transformers":
            return is_timm_embedder(model)
        # A detector's, a video model's or a captioner's body is no backbone, nor is a model with several towers.
        is_more = any(getattr(model.config, key, None) for key in ("is_encoder_decoder", "vision_config", "num_frames"))
        is_bare = type(model).__name__.endswith(("Model", "WithProjection"))
        return getattr(model, "main_input_name", "") == "pixel_values" and is_bare and not is_more

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        if library_of(given.model) == "ultralytics":
            raise ConversionError("an Ultralytics model gives classes or boxes, and no embedding. Use --task auto.")
        headless = replace(given, model=_without_head(given.model)) if family_of(given.model) else given
        image = ImageInput(headless, entry=_features_of)
        # Some checkpoints, such as DINO's, were trained without the pooling layer that their class has.
        has_pooler = not any(name.startswith("pooler.") for name in given.untrained)
        shape = _features(image.tried(), has_pooler).shape
        is_last = str(getattr(given.model, "output_fmt", "")).endswith("NHWC")
        axes = {3: (1,), 4: (1, 2) if is_last else (2, 3)}.get(len(shape))
        if len(shape) > 4 or (len(shape) > 1 and shape[0] != 1):
            raise ConversionError(f"an embedder gives [1, features], but the model gives {list(shape)}")
        # transformers' models without a pooler are read at their first token, which is the class token.
        at_first = len(shape) == 3 and _has_class_token(given.model)
        pooled = axes and not at_first and any(shape[axis] > 1 for axis in axes)
        notices = [f"The model gives features of {list(shape)}. The embedding is their mean."] if pooled else []

        def finish(result: Any) -> dict[str, Tensor]:
            x = _features(result, has_pooler).float()
            return {"embedding": (x[:, 0] if at_first else x.mean(axes) if axes else x).reshape(1, -1)}

        return image.wrapped(cls(**image.fields()), finish, notices)

    def metadata(self) -> ModelMetadata:
        return ModelMetadata([self.input_metadata], [TensorMetadata("embedding", "Pooled features.")])


def _features_of(model: Any) -> Callable[..., Any]:
    """What to call for the features that a classifier's last layer would get."""
    if library_of(model) == "timm" and not is_timm_embedder(model):
        return lambda x: model.forward_head(model.forward_features(x), pre_logits=True)
    if library_of(model) != "transformers":
        return model
    if hasattr(model, "get_image_features"):
        return lambda *args, **kwargs: model.get_image_features(*args[:1] or [kwargs["pixel_values"]])
    return model.base_model if transformers_head(model) else model


def _features(result: Any, has_pooler: bool) -> Tensor:
    from torch2tfl.tasks.wrapping import main_output

    # A list holds a backbone's stages, of which the last is the deepest.
    result = result[-1] if isinstance(result, list) and result else result
    return main_output(result, "image_embeds", *["pooler_output"] * has_pooler, "last_hidden_state")


def _has_class_token(model: Any) -> bool:
    names = (name.rpartition(".")[2] for name, _ in model.named_parameters())
    return library_of(model) == "transformers" and not {"cls_token", "class_embedding"}.isdisjoint(names)


def _without_head(model: Any) -> Any:
    """A torchvision classifier without its last dense layer. It shares all other layers with the model."""
    paths = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    if not paths or not isinstance(list(model.modules())[-1], torch.nn.Linear):
        return model

    def without(module: Any, path: str) -> Any:
        name, _, rest = path.partition(".")
        changed = copy.copy(module)
        changed._modules = {
            **module._modules,
            name: without(getattr(module, name), rest) if rest else torch.nn.Identity(),
        }
        return changed

    return without(model, paths[-1])


TASK = ImageEmbedding
