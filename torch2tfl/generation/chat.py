"""Chatting with a file, as LiteRT-LM does with a bundle, but always with the likeliest token."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch2tfl.errors import ConversionError, as_refusal, counted, require
from torch2tfl.generation.chat_template import PICTURE, PictureFrame, template_of
from torch2tfl.generation.decoding import Decoder
from torch2tfl.generation.embedding import picture_shape
from torch2tfl.runtime import ModelFile

DESCRIBE = "Describe this picture."  # the question, where there is none
Pixels = Callable[[tuple[int, int, int]], np.ndarray]  # a picture from 0 to 1, given a height, a width and channels


@dataclass(frozen=True)
class Chat:
    """All that a bundle holds beside the model. The token `start` goes before the template's text."""

    tokenizer: str  # a tokenizer.json
    template: str
    start: int | None
    stops: Sequence[int]
    sampling: Sequence[Any] = ()  # top-k, top-p and the temperature, if the model asks to be sampled


def chat_of(
    model: Any, tokenizer: Any, prompts: Any = None, frame: PictureFrame | None = None
) -> tuple[Chat, list[str]]:
    """Of transformers' model and tokenizer, with notices. The last two are as `template_of` takes them."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConversionError(
            "a bundle, and a chat, need the model's tokenizer, as a tokenizer.json, and there is none. "
            "Convert with --processor NAME, or in Python with Task(..., processor=tokenizer)."
        )
    description = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    _keep_leading_spaces(description.get("decoder") or {})
    template, config = template_of(tokenizer, prompts, frame), model.generation_config
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    stops = [token for token in dict.fromkeys([*ends, tokenizer.eos_token_id, template.end]) if token is not None]
    sampling = (config.top_k or 50, config.top_p or 1.0, config.temperature or 1.0) if config.do_sample else ()
    text = json.dumps(description, ensure_ascii=False, separators=(",", ":"))
    return Chat(text, template.text, template.start, stops, sampling), template.notices


def _keep_leading_spaces(decoder: dict[str, Any]) -> None:
    """The runtime decodes token by token, so a step that strips a text's first space would join all words."""
    if decoder.get("type") == "Metaspace":
        decoder["prepend_scheme"] = "never"
    if decoder.get("type") == "Strip":
        decoder["start"] = 0
    for step in decoder.get("decoders", ()):
        _keep_leading_spaces(step)


class Conversation:
    """The cache is kept from turn to turn, so that only what is new is read."""

    def __init__(self, file: ModelFile, chat: Chat) -> None:
        needs = "a chat needs tokenizers and jinja2", "'torch2tfl[text]'"
        tokenizers, sandbox = require("tokenizers", *needs), require("jinja2.sandbox", *needs)
        with as_refusal("the file's tokenizer or chat template is damaged"):  # tokenizers raises a plain Exception
            self._tokenizer = tokenizers.Tokenizer.from_str(chat.tokenizer)
            self._template = sandbox.ImmutableSandboxedEnvironment().from_string(chat.template)
        self._chat, self._decoder = chat, Decoder(file)
        self.restart()

    def restart(self) -> None:
        self._messages: list[dict[str, Any]] = []
        self._read: list[int] = []
        self._pictures: list[list[int]] = []  # the tokens of each
        if self._decoder.embeddings:
            self._decoder.embeddings.forget()

    def answer(
        self, text: str, stream: Callable[[str], None], most: int | None = None, pixels: Pixels | None = None
    ) -> tuple[str, bool]:
        """The answer, and whether the model ended it before the context, or `most` tokens, ran out."""
        content = [{"type": "image"}, {"type": "text", "text": text}] if pixels else text
        messages = [*self._messages, {"role": "user", "content": content}]
        pictures = [*self._pictures, self._seen(pixels)] if pixels else self._pictures
        prompt = self._tokens(messages, pictures)
        room = self._decoder.context - len(prompt) + 1
        self._feed(prompt[:-1])
        token, tokens, shown = prompt[-1], [], ""
        for _ in range(min(room, most or room)):
            before, self._read = self._read, []  # if the step is interrupted, nothing is known of the cache
            following = int(self._decoder.logits_after(token).argmax())
            self._read, token = [*before, token], following
            if token in self._chat.stops:
                break
            tokens.append(token)
            whole = self._tokenizer.decode(tokens).rstrip("\ufffd")  # a character may take several tokens
            if whole.startswith(shown):
                stream(whole[len(shown) :])
                shown = whole
        answer = self._tokenizer.decode(tokens)
        stream(answer[len(shown) :])
        self._messages, self._pictures = [*messages, {"role": "assistant", "content": answer}], pictures
        return answer, token in self._chat.stops

    def _seen(self, pixels: Pixels) -> list[int]:
        if not (embeddings := self._decoder.embeddings):
            raise ConversionError("the file holds no vision encoder, so it takes only text")
        return embeddings.see(pixels(picture_shape(embeddings.encoder)))

    def _tokens(self, messages: list[dict[str, Any]], pictures: list[list[int]]) -> list[int]:
        with as_refusal("the file's chat template or tokenizer fails on the text"):
            text = self._template.render(messages=messages, add_generation_prompt=True)
            tokens = []
            for piece, picture in zip(text.split(PICTURE, len(pictures)), [*pictures, []], strict=True):
                tokens += self._tokenizer.encode(piece, add_special_tokens=False).ids + picture
        tokens = tokens if self._chat.start is None else [self._chat.start, *tokens]
        if not tokens:
            raise ConversionError("the text is empty, so the model has nothing to go on from")
        if len(tokens) > self._decoder.context:
            raise ConversionError(
                f"the {'chat' if self._messages else 'prompt'} has {counted(len(tokens), 'token')}, and the file's "
                f"context holds {self._decoder.context}. Convert with a longer --context."
            )
        return tokens

    def _feed(self, tokens: list[int]) -> None:
        """An answer's text may split into other tokens than the model chose. Then all is read again."""
        known, self._read = self._read if tokens[: len(self._read)] == self._read else [], []
        if not known:
            self._decoder.restart()
        self._decoder.read(tokens[len(known) :])
        self._read = tokens
