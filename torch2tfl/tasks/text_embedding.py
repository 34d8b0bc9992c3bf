"""A text in, and one vector out, pooled as sentence-transformers would."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.standard_metadata import ModelMetadata, TensorMetadata
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.tasks.base import Given, Wrapped
from torch2tfl.tasks.embeddings import Embedder
from torch2tfl.tasks.pretrained import input_of, location_of
from torch2tfl.tasks.text import TOKENS, TextInput, TextTask
from torch2tfl.tasks.vision_libraries import transformers_head

if TYPE_CHECKING:
    from torch2tfl.tasks.sentence_pooling import Recipe

OUTPUTS = ("sentence_embedding", "text_embeds", "last_hidden_state")  # the first of these that a model gives is used


@dataclass(frozen=True, kw_only=True)
class TextEmbedding(Embedder, TextTask):
    name = "text-embedding"
    settings = ("processor",)

    @classmethod
    def recognises(cls, given: Given) -> bool:
        model = given.model
        if _is_sentence_transformer(model):
            return True
        if input_of(model) != "input_ids" or hasattr(model.config, "vision_config"):
            return False
        if model.base_model is model and not transformers_head(model) and not model.config.is_encoder_decoder:
            return True
        with contextlib.suppress(ConversionError):
            return _recipe(given) is not None
        return False

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        from torch2tfl.tasks.sentence_pooling import Recipe, pooled, recipe_of
        from torch2tfl.tasks.wrapping import main_output, wrapper

        own = recipe_of(given.model) if _is_sentence_transformer(given.model) else _recipe(given)
        if _is_sentence_transformer(given.model):
            options = replace(given.options, processor=given.options.processor or given.model.tokenizer)
            given = replace(given, model=given.model[0].auto_model, options=options)
        recipe = own or Recipe(tokens=TOKENS)
        text = TextInput(given, recipe.tokens, recipe.lower_case)
        example = main_output(text.tried(_encoder), *OUTPUTS)
        has_tokens = example.ndim == 3 and example.shape[:2] == text.example()[0].shape
        if not example.is_floating_point() or not (has_tokens or example.squeeze().ndim == 1):
            shapes = f"[1, width] or [1, tokens, width], but the model gives {list(example.shape)}"
            raise ConversionError(f"an embedder gives floats of {shapes}")
        unpooled = 0 if recipe.pools_prompt or not recipe.prompt else _prompt_tokens(text, recipe.prompt)

        def forward(outer: Any, ids: Tensor, mask: Tensor, segment_ids: Tensor) -> dict[str, Tensor]:
            found = main_output(text.call(_encoder(outer.model), ids, mask, segment_ids), *OUTPUTS).float()
            if has_tokens:
                counts = torch.where(torch.arange(mask.shape[1]) >= unpooled, mask, 0) if unpooled else mask
                weights = torch.where(counts != 0, 1.0, 0.0)  # unlike a cast, this has an integer kernel
                found = torch.cat([pooled(found, weights, mode) for mode in recipe.modes], 1)
            return {"embedding": outer.head(found.reshape(1, -1))}

        module = wrapper(given, forward)
        module.head = torch.nn.Sequential(*recipe.layers)
        notices = ["No pooling is configured, so the file gives the mean of the tokens."] * (has_tokens and not own)
        if _encoder(given.model) is not given.model:
            notices.append(
                f"Only the encoder of {type(given.model).__name__} is in the file, so no other weights matter."
            )
        return text.wrapped(cls(**text.fields({}), prompt=recipe.prompt), module, notices + _on_prompts(recipe))

    def metadata(self) -> ModelMetadata:
        return self.described(TensorMetadata("embedding", "One vector for the text."))


def _is_sentence_transformer(model: Any) -> bool:
    return any(kind.__name__ == "SentenceTransformer" for kind in type(model).__mro__)


def _recipe(given: Given) -> Recipe | None:
    from torch2tfl.tasks.sentence_pooling import read_recipe

    return read_recipe(location) if (location := location_of(given, "modules.json")) else None


def _encoder(model: Any) -> Any:
    """Without the head or the decoder that a checkpoint of transformers may have."""
    if not input_of(model):
        return model
    if model.config.is_encoder_decoder:
        return model.get_encoder()
    return model.base_model if transformers_head(model) or model.can_generate() else model


def _prompt_tokens(text: TextInput, prompt: str) -> int:
    """With the special tokens before it."""
    found = text.tokenizer.encode(prompt.lower() if text.lower_case else prompt)
    return max((at + 1 for at, special in enumerate(found.special_tokens_mask) if not special), default=0)


def _on_prompts(recipe: Recipe) -> list[str]:
    if recipe.prompt:
        return [f"torch2tfl run puts the model's prompt {recipe.prompt!r} before each text. An app must do so itself."]
    listing = ", ".join(f"{prompt!r} for {name}" for name, prompt in recipe.prompts.items())
    return [f"The model has prompts, which the file does not add. Put one before each text: {listing}."] * bool(listing)


TASK = TextEmbedding
