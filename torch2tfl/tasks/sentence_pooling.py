"""What sentence-transformers does after its transformer, read from a model's files without that package."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from torch2tfl.errors import ConversionError, as_refusal
from torch2tfl.tasks.pretrained import file_in

# Older releases have a flag for each mode, and join the results in this order.
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass
class Recipe:
    """The defaults are those of sentence-transformers for a model that has none of its files."""

    modes: Sequence[str] = ("mean",)
    layers: list[nn.Module] = field(default_factory=list)  # after the pooling
    pools_prompt: bool = True
    tokens: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    prompt: str = ""  # the one that is used unless another is asked for

    def set_prompts(self, prompts: dict[str, str] | None, default: Any) -> None:
        self.prompts = {key: text for key, text in (prompts or {}).items() if text}
        self.prompt = self.prompts.get(default, "")

    def set_pooling(self, config: dict[str, Any]) -> None:
        flagged = [mode for mode, flag in _FLAGS.items() if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged
        self.modes = [modes] if isinstance(modes, str) else modes
        self.pools_prompt = config.get("include_prompt", True)
        if not self.modes or not set(self.modes) <= set(_FLAGS):
            raise ConversionError(f"the model's Pooling module must pool by one of {', '.join(_FLAGS)}")


def pooled(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    """[batch, width], from states [batch, tokens, width] and a float mask [batch, tokens]."""
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return torch.where(mask[..., None] > 0, states, states.amin(1, keepdim=True)).amax(1)
    if mode == "lasttoken":
        return (states * (mask - functional.pad(mask[:, 1:], (0, 1))).relu()[..., None]).sum(1)
    weights = mask * torch.arange(1, mask.shape[1] + 1) if mode == "weightedmean" else mask
    root = weights.sum(1, keepdim=True).clamp(min=1).rsqrt()  # unlike a division, this has an integer kernel
    return (states * weights[..., None]).sum(1) * (root if mode == "mean_sqrt_len_tokens" else root * root)


class Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return functional.normalize(embedding, dim=-1)


def read_recipe(name: str) -> Recipe | None:
    """Of a model on the hub or in a folder, if sentence-transformers saved it."""
    with as_refusal(f"cannot read the sentence-transformers files of {name}"):
        if not (modules := _json(name, "modules.json")):
            return None
        own, general = _json(name, "sentence_bert_config.json"), _json(name, "config_sentence_transformers.json")
        if general.get("model_type", "SentenceTransformer") != "SentenceTransformer":
            return None
        recipe = Recipe(tokens=own.get("max_seq_length"), lower_case=own.get("do_lower_case", False))
        recipe.set_prompts(general.get("prompts"), general.get("default_prompt_name"))
        for module in modules:
            kind, folder = module["type"].rpartition(".")[2], module["path"]
            if kind == "Pooling":
                recipe.set_pooling(_json(name, f"{folder}/config.json"))
            else:
                recipe.layers += _loaded(name, kind, folder)
        return recipe


def recipe_of(model: Any) -> Recipe:
    """Of a `SentenceTransformer` in memory."""
    recipe = Recipe(tokens=model.max_seq_length, lower_case=getattr(model[0], "do_lower_case", False))
    recipe.set_prompts(model.prompts, model.default_prompt_name)
    for module in model:
        kind = type(module).__name__
        if kind == "Pooling":
            recipe.set_pooling(module.get_config_dict())
        elif kind == "Dense":
            recipe.layers += [module.linear, module.activation_function]
        else:
            recipe.layers += [module.norm] if kind == "LayerNorm" else _weightless(kind)
    return recipe


def _loaded(name: str, kind: str, folder: str) -> list[nn.Module]:
    if kind == "Dense":
        config, weights = _json(name, f"{folder}/config.json"), _weights(name, folder)
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True), device="meta")
        linear.load_state_dict({key.removeprefix("linear."): x for key, x in weights.items()}, assign=True)
        return [linear, getattr(nn, config.get("activation_function", "Tanh").rpartition(".")[2])()]
    if kind == "LayerNorm":
        weights = _weights(name, folder)
        norm = nn.LayerNorm(len(weights["norm.weight"]))
        norm.load_state_dict({key.removeprefix("norm."): x for key, x in weights.items()})
        return [norm]
    return _weightless(kind)


def _weightless(kind: str) -> list[nn.Module]:
    if kind not in ("Transformer", "Dropout", "Normalize"):
        raise ConversionError(
            f"the model has a {kind} module, and only Pooling, Dense, LayerNorm and Normalize are read.\n"
            "Wrap the model in a module that returns the embedding, and convert that."
        )
    return [Normalize()] if kind == "Normalize" else []


def _json(name: str, file: str) -> Any:
    if not (path := file_in(name, file)):
        return {}
    with open(path, "rb") as stream:
        return json.load(stream)


def _weights(name: str, folder: str) -> dict[str, Tensor]:
    if path := file_in(name, f"{folder}/model.safetensors"):
        weights = safetensors.torch.load_file(path)
    elif path := file_in(name, f"{folder}/pytorch_model.bin"):
        weights = torch.load(path, map_location="cpu", weights_only=True)
    else:
        raise ConversionError(f"{name} has no weights in {folder}")
    return {key: x.float() for key, x in weights.items()}
