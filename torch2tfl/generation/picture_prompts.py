"""What transformers' processor makes of a chat with a picture: the text that it tokenizes, and the model's inputs."""

import copy
from collections.abc import Sequence
from typing import Any
from unittest import mock

from torch2tfl.errors import ConversionError, as_refusal

# LiteRT-LM hands over each picture whole, and at one size. These are transformers' options that would make tiles of it.
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
TEXT_ALONE = "With --task text-generation, the model converts for text alone."


class Prompts:
    """Their template is the processor's, which takes a message as a list of parts. The tokenizer's may be another."""

    def __init__(self, processor: Any) -> None:
        self._processor, self.tokenizer = processor, processor.tokenizer
        self.chat_template = processor.chat_template or self.tokenizer.chat_template
        if not self.chat_template:
            raise ConversionError(f"the processor has no chat template to say where a picture goes. {TEXT_ALONE}")
        self._untiled = {name: False for name in _TILING if getattr(processor.image_processor, name, None) is not None}
        self.tiles = any(getattr(processor.image_processor, name) for name in self._untiled)

    def rendered(self, messages: Sequence[dict[str, Any]]) -> str:
        """With the start token, which the processor may leave to its tokenizer. A picture is still a placeholder."""
        parted = [one | {"content": _parts(one["content"])} for one in messages]
        template = None if self._processor.chat_template else self.chat_template
        text = self._processor.apply_chat_template(parted, template, tokenize=False, add_generation_prompt=True)
        start = self.tokenizer.bos_token
        adds_start = start and self.tokenizer("a").input_ids[:1] == [self.tokenizer.bos_token_id]
        return start + text.removeprefix(start) if adds_start else text

    def with_picture(self, picture: Any, question: str) -> tuple[str, dict[str, Any]]:
        """The prompt's text, with a placeholder for each of the picture's tokens; and the model's arguments."""
        content = [{"type": "image"}, {"type": "text", "text": question}]
        processor, kind = copy.copy(self._processor), type(self.tokenizer)
        with as_refusal("the processor fails on a picture and a question"):
            text = self.rendered([{"role": "user", "content": content}])
            # No processor returns the text that it has expanded, and decoding the tokens may change its spaces.
            watched = mock.create_autospec(kind.__call__, side_effect=kind.__call__)
            processor.tokenizer = copy.copy(self.tokenizer)
            processor.tokenizer.__class__ = type(kind.__name__, (kind,), {"__call__": watched})
            options = {"add_special_tokens": False, "return_tensors": "pt", **self._untiled}
            inputs = processor(text=[text], images=[[picture]], **options)
            call = watched.call_args
            (expanded,) = call.kwargs["text"] if "text" in call.kwargs else call.args[1]
        return expanded, dict(inputs)


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
