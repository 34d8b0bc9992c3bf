"""Exporting a causal language model as the programs that prefill and decode."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from torch2tfl.capture import capture
from torch2tfl.errors import ConversionError, as_refusal
from torch2tfl.generation.attention import Attention
from torch2tfl.generation.caches import Layout
from torch2tfl.generation.decoding import DECODE, PREFILL_PREFIX
from torch2tfl.options import CONTEXT, PREFILL
from torch2tfl.pytorch import in_eval_mode


def programs(model: Any, context: int | None, prefill: int | None, static: bool) -> dict[str, ExportedProgram]:
    """Unless `static`, attention's sizes follow how much of the cache is filled."""
    name = type(model).__name__
    limit, why = min(_limits(model), default=(2**31, ""))
    if context and context > limit:
        raise ConversionError(f"a context of {context} is too long: {name} {why} {limit} tokens")
    context = context or min(max(CONTEXT, 2 * (prefill or 0)), limit)
    prefill = prefill or min(PREFILL, max(context // 2, 1))
    if prefill >= context:
        raise ConversionError(f"a prefill of {prefill} must be shorter than the context, which is {context}")
    with in_eval_mode(model):
        for module in model.modules():
            _keep_frequencies(module)
        with as_refusal(f"{name} fails with a static cache"):
            layout = Layout(model)
        counts = {f"{PREFILL_PREFIX}{prefill}": prefill, DECODE: 1}
        return {key: _program(model, layout, n, context, key == DECODE, static) for key, n in counts.items()}


def _program(model: Any, layout: Layout, count: int, context: int, with_logits: bool, static: bool) -> ExportedProgram:
    takes = inspect.signature(model.forward).parameters
    # A model takes a mask with four axes as it is. Given the keys in sight, it adds its own windows, or positions.
    whole_mask = not layout.windowed and "position_ids" in takes

    def forward(self: Any, tokens: Tensor, input_pos: Tensor, mask: Tensor, **caches: Tensor) -> dict[str, Tensor]:
        cache, attention = layout.cache(caches, input_pos[:1]), Attention()
        if not static:
            attention.keep_to(input_pos[:1] + count, context)
        with attention.installed():
            result = model.forward(
                tokens,
                attention_mask=mask if whole_mask else mask.amax((1, 2)) > -1,
                use_cache=True,
                **{layout.keyword: cache},
                **({"position_ids": input_pos[None]} if "position_ids" in takes else {}),
            )
        return layout.contents(cache.layers) | ({"logits": result.logits} if with_logits else {})

    # It holds the model's own tensors and submodules, so that their paths stay the ones that the user knows.
    step = type(type(model).__name__, (torch.nn.Module,), {"forward": forward})()
    for store in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(step)[store] = vars(model)[store]
    positions = torch.arange(count, dtype=torch.int32)
    mask = torch.where(torch.arange(context) <= positions[:, None], 0.0, -1e4)[None, None]
    example = {"tokens": positions[None] % 2, "input_pos": positions, "mask": mask, **layout.empty(context)}
    program = capture(step, (), example).program
    program.example_inputs = (), example
    return program


def _limits(model: Any) -> Iterator[tuple[int, str]]:
    config = model.config.get_text_config(decoder=True)
    if (positions := getattr(config, "max_position_embeddings", None) or 0) > 0:
        yield positions, "has positions for"
    rope = getattr(config, "rope_parameters", None) or {}
    for one in (rope, *rope.values()):
        if isinstance(one, dict) and one.get("rope_type") == "longrope":
            yield one["original_max_position_embeddings"], "would need its cached keys rotated anew beyond"


def _keep_frequencies(module: Any) -> None:
    """Some rotary embeddings change their frequencies beyond a length, which the context is within."""

    def fixed(kind: Any) -> Any:
        return "default" if kind in ("dynamic", "longrope") else kind

    if kind := vars(module).get("rope_type"):
        module.rope_type = {key: fixed(one) for key, one in kind.items()} if isinstance(kind, dict) else fixed(kind)
