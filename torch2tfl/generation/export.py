"""Exporting a causal language model as the programs that prefill and decode."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from torch2tfl.capture import Specialised, capture
from torch2tfl.errors import ConversionError, as_refusal
from torch2tfl.generation.attention import Attention
from torch2tfl.generation.caches import Layout
from torch2tfl.generation.decoding import DECODE, PREFILL_PREFIX
from torch2tfl.options import CONTEXT, PREFILL
from torch2tfl.pytorch import in_eval_mode

SHORT_PREFILL = 16  # tokens, of a second signature for what is left of a prompt
LONGEST_SCAN = 32  # tokens in one trace of a recurrent model, whose steps are unrolled


def programs(
    model: Any, context: int | None, prefill: int | None, static: bool, embedded: bool = False
) -> dict[str, ExportedProgram]:
    """Unless `static`, attention's sizes follow how much of the cache is filled. `embedded` ones take no tokens."""
    context, prefill = window_for(model, context, prefill)
    with _steps_of(model, context, static, embedded) as steps:
        return steps.signatures(prefill if steps.takes_padding else 1)


def whole_program(model: Any, length: int) -> ExportedProgram:
    """From the `tokens` and `input_pos` of a text's start to all its logits, by the same steps as the signatures."""
    with _steps_of(model, length, static=True) as steps:
        return steps.from_the_start()


def longest_trace(model: Any, context: int) -> int:
    """The most tokens that `whole_program` should be given."""
    with _steps_of(model, context, static=True) as steps:
        return context if steps.takes_padding else min(context, LONGEST_SCAN)


def window_for(model: Any, context: int | None, prefill: int | None) -> tuple[int, int]:
    """The context and the prefill, with their defaults."""
    name = type(model).__name__
    limit, why = min(_limits(model), default=(2**31, ""))
    if context and context > limit:
        raise ConversionError(f"a context of {context} is too long: {name} {why} {limit} tokens")
    context = context or min(max(CONTEXT, 2 * (prefill or 0)), limit)
    prefill = prefill or min(PREFILL, max(context // 2, 1))
    if prefill >= context:
        raise ConversionError(f"a prefill of {prefill} must be shorter than the context, which is {context}")
    return context, prefill


@contextlib.contextmanager
def _steps_of(model: Any, context: int, static: bool, embedded: bool = False) -> Iterator["_Steps"]:
    with in_eval_mode(model):
        for module in model.modules():
            _keep_frequencies(module)
        with as_refusal(f"{type(model).__name__} fails with a static cache"):
            layout = Layout(model)
        yield _Steps(model, layout, context, static, embedded)


class _Steps:
    def __init__(self, model: Any, layout: Layout, context: int, static: bool, embedded: bool) -> None:
        self._first = "embeddings" if embedded else "tokens"
        self._model, self._layout, self._context, self._static = model, layout, context, static
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        # A model takes a mask with four axes as it is. Given the keys in sight, it adds its own windows, or positions.
        self._whole_mask = not layout.windowed and self._takes_positions
        # Padding would move a recurrent state on. A layer with states would take the keys in sight for its own tokens.
        self.takes_padding = not layout.recurrent and (self._whole_mask or not layout.stateful)

    def signatures(self, longest: int) -> dict[str, ExportedProgram]:
        """One trace with a dynamic number of tokens serves each number that the model's code treats alike."""
        prefills = [longest, SHORT_PREFILL] if longest >= 2 * SHORT_PREFILL else [longest]
        counts = {f"{PREFILL_PREFIX}{count}": count for count in prefills} | {DECODE: 1}
        # A layer with states has a quicker way for one token, which a trace with a dynamic number never takes.
        alike = {key: count for key, count in counts.items() if count > 1 or longest == 1 or not self._layout.stateful}
        found = {}
        if len(alike) > 1:
            with contextlib.suppress(ConversionError):  # a true fault shows again below
                program = self.traced(longest, logits=True, count=Dim.AUTO if longest > 1 else None)
                for key, count in alike.items():
                    one = Specialised(program, ((), self._example(count)), without=() if key == DECODE else ["logits"])
                    found[key] = capture(one, (), {}).program
        return {key: found.get(key) or self.traced(count, key == DECODE) for key, count in counts.items()}

    def traced(self, length: int, logits: bool = False, count: Any = None) -> ExportedProgram:
        example = self._example(length)
        shapes = torch.export.ShapesCollection()
        for name, axis in ((self._first, 1), ("input_pos", 0), ("mask", 2)):
            shapes[example[name]] = {axis: count}
        program = capture(self._module(logits), (), example, shapes if count else None).program
        program.example_inputs = (), example
        return program

    def from_the_start(self) -> ExportedProgram:
        module, rest = self._module(with_logits=True), self._example(self._context)
        step, example = type(module).forward, {name: rest.pop(name) for name in ("tokens", "input_pos")}

        def forward(self: Any, tokens: Tensor, input_pos: Tensor) -> Tensor:
            return step(self, tokens, input_pos, **{name: x.clone() for name, x in rest.items()})["logits"]

        type(module).forward = forward  # the class is this module's alone
        program = capture(module, (), example).program
        program.example_inputs = (), example
        return program

    def _example(self, count: int) -> dict[str, Tensor]:
        positions = torch.arange(count, dtype=torch.int32)
        mask = torch.where(torch.arange(self._context) <= positions[:, None], 0.0, -1e4)[None, None]
        first = positions[None] % 2
        return {
            self._first: first if self._first == "tokens" else self._model.get_input_embeddings()(first).float(),
            "input_pos": positions,
            "mask": mask,
            **self._layout.empty(self._context),
        }

    def _module(self, with_logits: bool) -> torch.nn.Module:
        model, layout, context, static = self._model, self._layout, self._context, self._static
        whole_mask, takes_positions = self._whole_mask, self._takes_positions

        def forward(self: Any, tokens: Tensor, input_pos: Tensor, mask: Tensor, **caches: Tensor) -> dict[str, Tensor]:
            if (
                not layout.used
            ):  # LiteRT-LM's GPU backend fails on a mask that nothing reads. Real tokens see the first.
                input_pos = input_pos * (mask[0, 0, :, 0] > -1)
            given = {"inputs_embeds": tokens.to(model.dtype)} if tokens.is_floating_point() else {"input_ids": tokens}
            cache, attention = layout.cache(caches, input_pos), Attention()
            if layout.used and not static:
                attention.keep_to(input_pos[:1] + input_pos.shape[0], context)
            with attention.installed():
                result = model.forward(
                    **given,
                    attention_mask=None if not layout.used else mask if whole_mask else mask.amax((1, 2)) > -1,
                    use_cache=True,
                    **{layout.keyword: cache},
                    **({"position_ids": input_pos[None]} if takes_positions else {}),
                )
            return layout.contents(cache.layers) | ({"logits": result.logits} if with_logits else {})

        def embedded(self: Any, embeddings: Tensor, input_pos: Tensor, mask: Tensor, **caches: Tensor) -> Any:
            return forward(self, embeddings, input_pos, mask, **caches)

        return with_forward(model, forward if self._first == "tokens" else embedded)


def with_forward(model: Any, forward: Callable[..., Any]) -> torch.nn.Module:
    """It holds the model's own tensors and submodules, so that their paths stay the ones that the user knows."""
    step = type(type(model).__name__, (torch.nn.Module,), {"forward": forward})()
    for store in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(step)[store] = vars(model)[store]
    return step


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
