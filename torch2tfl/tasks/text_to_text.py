"""Translating, summarising and answering, with an encoder-decoder."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch2tfl.errors import ConversionError
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.tasks.base import Arrays, Given, Wrapped
from torch2tfl.tasks.generating import GeneratingTask
from torch2tfl.tasks.samples import Sample
from torch2tfl.tasks.text import EXAMPLE, TextInput, TextTask, Tokens

TEXTS = (f"Translate to German: {EXAMPLE}", "Why?", f"Summarize: {EXAMPLE * 6}")


@dataclass(frozen=True, kw_only=True)
class TextToText(GeneratingTask, TextTask):
    """Padding would cost time in every step, so the length is dynamic unless the user or the target fixes it."""

    name = "text-to-text"
    settings = ("processor", "context")
    takes = ("input_ids",)

    padded: bool

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        cls.refuse_others(given)
        from torch2tfl.generation.encoder_decoder import Front

        if isinstance(recorded := given.recorded, TextToText):
            shapes = None if recorded.padded else ({1: torch.export.Dim("tokens", max=recorded.tokens)},)
            example = {"input_ids": torch.zeros(1, recorded.tokens, dtype=torch.long)}
            given = replace(given, args=(), kwargs=example, sized=True, dynamic_shapes=shapes)
        elif given.target == "cpu" and not (given.dynamic_shapes or (given.sized and (given.args or given.kwargs))):
            given = replace(given, dynamic_shapes=({1: torch.export.Dim.AUTO},))
        text = TextInput(given)

        def sample(words: str) -> dict[str, Tensor]:
            found = text.tokenizer.encode(words)
            rows = {"ids": found.ids} | ({} if text.dim else {"mask": found.attention_mask})
            return {name: torch.tensor([row], dtype=torch.int32) for name, row in rows.items()}

        def arguments(ids: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
            return {"input_ids": ids} | ({} if mask is None else {"attention_mask": mask})

        front = Front(list(map(sample, TEXTS)), arguments, text.dim)
        return cls.wrapped(given, front, text.fields({}) | {"padded": not text.dim}, [])

    def decode(self, sample: Sample) -> Tokens:
        if not (sample.text or "").strip():
            raise ConversionError("the text is empty")
        return super().decode(sample)

    def prepare(self, decoded: Tokens) -> Arrays:
        return {name: decoded.inputs[name] for name in (("ids", "mask") if self.padded else ("ids",))}


TASK = TextToText
