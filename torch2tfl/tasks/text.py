"""What the tasks that take text share: the file takes int32 `ids`, `mask` and `segment_ids`, as in MediaPipe."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from torch2tfl.errors import ConversionError, one_line
from torch2tfl.fileformat.standard_metadata import ModelMetadata, TensorMetadata
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.options import Task
from torch2tfl.tasks import tokenizing
from torch2tfl.tasks.base import Arrays, BaseTask, Given, Wrapped
from torch2tfl.tasks.lengths import dynamic_length
from torch2tfl.tasks.pretrained import input_of, processor_part
from torch2tfl.tasks.samples import TEXT, Sample
from torch2tfl.tasks.tokenizing import TOKENIZER_FILE, VOCABULARY_FILE

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENS, MOST_TOKENS = 128, 512  # unless the model says otherwise; and unless the user does
LONGEST_TOKEN = 200  # in characters. Text that cannot fit is not even tokenized.
INPUTS = {
    "ids": "Token ids, and then any padding.",
    "mask": "1 for a token, and 0 for padding.",
    "segment_ids": "1 for the second text of a pair, and else 0.",
}
EXAMPLE = (
    "The small ferry left the harbour at 7, and by noon we had seen 2 islands, a lighthouse and far too much rain."
)


class Tokens(NamedTuple):
    inputs: Arrays
    is_cut: bool


@dataclass(frozen=True, kw_only=True)
class TextTask(BaseTask):
    medium = TEXT
    takes_pairs: ClassVar[bool] = False  # as two texts with a tab between them

    tokens: int  # the most that the file takes
    lower_case: bool = False
    prompt: str = ""
    reads_segments: bool = True

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """It cuts and pads to the file's size."""
        return tokenizing.tokenizer_in(self.files)

    def decode(self, sample: Sample) -> Tokens:
        text = (sample.text or "").encode(errors="replace").decode()
        is_pair = self.takes_pairs and text.strip().count("\t") == 1
        parts = text.strip().split("\t") if is_pair else [self.prompt + text]
        most = LONGEST_TOKEN * self.tokens
        first, *second = ((part.lower() if self.lower_case else part)[:most] for part in parts)
        found = self.tokenizer.encode(first, second[0] if second else None)
        rows = found.ids, found.attention_mask, found.type_ids
        inputs = {name: np.array([row], np.int32) for name, row in zip(INPUTS, rows, strict=True)}
        if not inputs["mask"].any():
            raise ConversionError(f"{one_line(sample.name)} has no tokens")
        return Tokens(inputs, bool(found.overflowing) or max(map(len, parts)) > most)

    def prepare(self, decoded: Tokens) -> Arrays:
        return decoded.inputs

    def notice(self, decoded: Tokens) -> str:
        return f"is cut to the {self.tokens} tokens that the file takes" * decoded.is_cut

    def options(self) -> Task:
        names = ["token_type_ids"] * self.reads_segments + ["input_ids"]
        own = SimpleNamespace(backend_tokenizer=self.tokenizer, model_max_length=self.tokens, model_input_names=names)
        return replace(super().options(), processor=own)

    def described(self, output: TensorMetadata) -> ModelMetadata:
        inputs = [TensorMetadata(*pair) for pair in INPUTS.items()]
        return ModelMetadata(inputs, [output], bert_vocabulary=VOCABULARY_FILE * (VOCABULARY_FILE in self.files))


class TextInput:
    """The way from the file's three inputs to the model's own arguments."""

    def __init__(self, given: Given, tokens: int | None = TOKENS, lower_case: bool = False) -> None:
        """`tokens` is the length that suits the model, or None for its tokenizer's. The user's example outranks it."""
        from torch2tfl.tasks.own_arguments import OwnArguments

        self.given, self.lower_case, model = given, lower_case, given.model
        if (own := processor_part(given, "tokenizer")) is None:
            raise ConversionError("this task needs the model's tokenizer: give --processor NAME, or processor= of Task")
        self.tokenizer = tokenizing.copy_of(own)
        self.arguments = OwnArguments(given, "input_ids", getattr(own, "model_input_names", None))
        like = self.arguments.like
        if like is not None and (like.is_floating_point() or like.ndim not in (1, 2)):
            raise ConversionError("this task is for a model that takes token ids: integers of [batch, tokens]")
        check_vocabulary(self.tokenizer, model)
        limits = [MOST_TOKENS, getattr(own, "model_max_length", 0), _positions(model)]
        limit = min(one for one in limits if one > 0)
        self.dim = dynamic_length(given, "tokens", 2, limit)
        is_sized = like is not None and given.sized
        self.tokens = self.dim.max if self.dim else like.shape[-1] if is_sized else min(tokens or limit, limit)
        if self.tokens <= self.tokenizer.num_special_tokens_to_add(True):
            raise ConversionError(f"{self.tokens} tokens leave no room for text: give a longer example input")
        self.padding = _padding_id(model, own, self.tokenizer)
        self.tokenizer.enable_truncation(self.tokens)
        name = self.tokenizer.id_to_token(self.padding) or ""
        self.tokenizer.enable_padding(pad_id=self.padding, pad_token=name, length=None if self.dim else self.tokens)

    def example(self) -> tuple[Tensor, ...]:
        found = self.tokenizer.encode(EXAMPLE)
        return tuple(
            torch.tensor([row], dtype=torch.int32) for row in (found.ids, found.attention_mask, found.type_ids)
        )

    def call(self, model: Callable[..., Any], ids: Tensor, mask: Tensor, segment_ids: Tensor) -> Any:
        # MediaPipe pads with 0, and some models find the end of a text by their own padding.
        ids = torch.where(mask != 0, ids, self.padding) if self.padding else ids
        return self.arguments.call(model, ids, mask, segment_ids)

    def tried(self, part: Callable[[Any], Any] = lambda model: model) -> Any:
        """What the model, or a part of it, returns for the example."""
        from torch2tfl.tasks.wrapping import module_of, tried

        return self.call(functools.partial(tried, part(module_of(self.given))), *self.example())

    def fields(self, files: dict[str, bytes]) -> dict[str, Any]:
        """Those of `TextTask`, with the tokenizer among the files."""
        files = files | {TOKENIZER_FILE: self.tokenizer.to_str().encode()}
        if not self._unlike_mediapipe:
            files[VOCABULARY_FILE] = tokenizing.bert_vocabulary(self.tokenizer)
        segments = self.arguments.takes_segments
        return {"files": files, "tokens": self.tokens, "lower_case": self.lower_case, "reads_segments": segments}

    @functools.cached_property
    def _unlike_mediapipe(self) -> str:
        return tokenizing.unlike_mediapipe(self.tokenizer, self.lower_case)

    def wrapped(self, task: TextTask, module: Any, notices: Sequence[str]) -> Wrapped:
        if reason := self._unlike_mediapipe:
            way = f"Use torch2tfl run, or in an app the {TOKENIZER_FILE} that unzip finds in the file."
            notices = [*notices, f"MediaPipe cannot open this file: {reason}. {way}"]
        shapes = self.dim and ({1: self.dim},) * len(INPUTS)
        return Wrapped(task, module, self.example(), dynamic_shapes=shapes, notices=notices, from_own=self.from_own)

    def from_own(self, sample: Any) -> Any:
        """The file's inputs, from the bare model's. Without a mask or a length, its padding says where a text ends."""
        parts = self.arguments.parts_of(sample)
        if (ids := parts.get("sequence")) is None or ids.ndim not in (1, 2):
            return sample
        alike = {role: x for role, x in parts.items() if x.shape == ids.shape}
        mask = alike["padding"] == 0 if "padding" in alike else alike.get("mask", ids != self.padding)
        if "length" in parts:
            mask = torch.arange(ids.shape[-1]) < parts["length"].reshape(-1, 1)
        missing = min(self.tokens - ids.shape[-1], 0) if self.dim else self.tokens - ids.shape[-1]
        rows = ids, mask, alike.get("segments", torch.zeros_like(ids))
        return tuple(torch.nn.functional.pad(torch.atleast_2d(x).int(), (0, missing)) for x in rows)


def check_vocabulary(tokenizer: Tokenizer, model: Any) -> None:
    """transformers makes up a tokenizer of a few special tokens for a folder that has none."""
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    rows = max((one.num_embeddings for one in modules if isinstance(one, torch.nn.Embedding)), default=size)
    if size > rows or size <= len(tokenizer.get_added_tokens_decoder()) < rows / 2:
        raise ConversionError(
            f"the tokenizer has {size:,} tokens, but the model has {rows:,}. "
            "Give the one that it was trained with, as --processor NAME."
        )


def _positions(model: Any) -> int:
    """How many tokens a transformers model can tell apart, or 0. RoBERTa's kind counts from after its padding."""
    if not input_of(model):
        return 0
    if model.config.is_encoder_decoder and model.can_generate():
        return _positions(model.get_encoder())
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return (getattr(model.config, "max_position_embeddings", None) or 0) - (0 if padding is None else padding + 1)


def _padding_id(model: Any, own: Any, tokenizer: Tokenizer) -> int:
    configured = getattr(model.config, "pad_token_id", None) if input_of(model) else None
    usual = map(tokenizer.token_to_id, ("[PAD]", "<pad>"))
    found = configured, getattr(own, "pad_token_id", None), (tokenizer.padding or {}).get("pad_id"), *usual
    return next((one for one in found if one is not None), 0)
