"""Speech by CTC: a window of a recording in, and for each frame a probability for each token out.

An encoder-decoder has the form in `transcription.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.standard_metadata import ModelMetadata, TensorMetadata
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.tasks import ctc, tokenizing
from torch2tfl.tasks.answers import Answer
from torch2tfl.tasks.audio import AudioInput, AudioTask
from torch2tfl.tasks.base import Arrays, BaseTask, Call, Given, Measure, Wrapped
from torch2tfl.tasks.labels import LABELS_FILE, given_labels, label_files
from torch2tfl.tasks.pretrained import input_of, processor_part
from torch2tfl.tasks.tokenizing import TOKENIZER_FILE
from torch2tfl.tasks.transcription import Transcription
from torch2tfl.tasks.transcripts import characters_right
from torch2tfl.tasks.vision_libraries import transformers_head

SECONDS = 8
BLANKS = ("<blank>", "<blk>", "<pad>", "[pad]")  # among a user's labels. Without one, the blank is the first.
SPACES = ("|", "<space>")
SILENT = ("<s>", "</s>")


@dataclass(frozen=True, kw_only=True)
class SpeechToText(AudioTask):
    name = "speech-to-text"
    measure = Measure("characters right", 0.8)
    settings = (*AudioTask.settings, "context")
    overlap = 0.25

    blank: int
    pieces: tuple[str, ...] = ()  # what each token adds to the text, where the file has no tokenizer

    @classmethod
    def recognises(cls, given: Given) -> bool:
        return transformers_head(given.model) == "CTC" or Transcription.recognises(given)

    @classmethod
    def form_with(cls, fields: Mapping[str, Any]) -> type[BaseTask]:
        return cls if "blank" in fields else Transcription

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        from torch2tfl.tasks.wrapping import main_output

        generates, name = Transcription.recognises(given), type(given.model).__name__
        if getattr(given.options, idle := "labels" if generates else "context") is not None:
            raise ConversionError(f"{idle} has no effect on {name}: leave it out")
        if generates:
            return Transcription.wrap(given)
        if input_of(given.model) and not cls.recognises(given):
            raise ConversionError(f"speech-to-text is for CTC models and encoder-decoders, and {name} is neither")
        audio = AudioInput(given, SECONDS)
        example, labels = main_output(audio.tried(), "logits"), given_labels(given.options)
        if example.squeeze().ndim != 2 or not example.is_floating_point():
            raise ConversionError(f"CTC needs [1, frames, tokens] scores, but the model gives {list(example.shape)}")
        batch = [axis for axis, size in enumerate(example.shape) if size == 1]
        rows, columns = example.squeeze().shape
        frames_last = labels is not None and len(labels) == rows != columns
        count = rows if frames_last else columns
        vocabulary = _from_tokenizer(given, count) if labels is None else _from_labels(given, labels, count)
        task = cls(**vocabulary | audio.fields(vocabulary["files"]))

        def finish(result: Any, mask: Tensor | None) -> dict[str, Tensor]:
            scores = main_output(result, "logits").float().squeeze(batch)
            found = (scores.T if frames_last else scores)[None].softmax(-1)
            if mask is not None and input_of(given.model):
                real = _real_frames(given.model.config, mask, found.shape[1])[..., None]
                found = found * real + (1 - real) * (torch.arange(count) == task.blank)
            return {"probabilities": found}

        way = f"Use torch2tfl run, or take each frame's best token, and drop repeats and then token {task.blank}"
        return audio.wrapped(task, finish, [f"MediaPipe has no task for CTC. {way}."])

    def interpret(self, outputs: Arrays, decoded: np.ndarray) -> Answer:
        return self._transcript(ctc.decode([(0, outputs["probabilities"][0])], self.window, self.blank))

    def run(self, call: Call, decoded: np.ndarray, stream: Callable[[str], None] = lambda piece: None) -> Answer:
        windows = ((start, call(self.prepare(decoded, start))["probabilities"][0]) for start in self.starts(decoded))
        return self._transcript(ctc.decode(windows, self.window, self.blank))

    def _transcript(self, tokens: list[int]) -> Answer:
        text = "".join(self.pieces[token] for token in tokens) if self.pieces else self._tokenizer.decode(tokens)
        return {"text": " ".join(text.split())}

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return tokenizing.tokenizer_in(self.files)

    def compare(self, want: Answer, got: Answer) -> float:
        return characters_right(want, got)

    def metadata(self) -> ModelMetadata:
        description = f"For each frame, one for each token. Token {self.blank} is the blank."
        return ModelMetadata([self.input_metadata], [TensorMetadata("probabilities", description, labels=LABELS_FILE)])


def _from_labels(given: Given, labels: list[str], count: int) -> dict[str, Any]:
    files, _ = label_files(given.options, count)
    blank = given.model.config.pad_token_id if input_of(given.model) else None
    if blank is None:
        blank = next((at for name in BLANKS for at, label in enumerate(labels) if label.lower() == name), 0)
    return {"files": files, "blank": blank, "pieces": tuple(_piece(label, SPACES) for label in labels)}


def _from_tokenizer(given: Given, count: int) -> dict[str, Any]:
    processor = given.options.processor
    if hasattr(processor, "sampling_rate") and not hasattr(processor, "tokenizer"):  # a feature extractor alone
        given = replace(given, options=replace(given.options, processor=None))
    if (tokenizer := processor_part(given, "tokenizer")) is None:
        raise ConversionError("CTC needs the model's tokens: give --labels FILE, or a processor with a tokenizer")
    names = {at: token for token, at in tokenizer.get_vocab().items()}
    tokens = [names.get(at, "") for at in range(count)]
    files, _ = label_files(given.options, count, tokens)
    blank = given.model.config.pad_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if tokenizing.has_backend(tokenizer):
        return {"files": files | {TOKENIZER_FILE: tokenizing.copy_of(tokenizer).to_str().encode()}, "blank": blank}
    pieces = [_piece(token, (getattr(tokenizer, "word_delimiter_token", None),)) for token in tokens]
    pieces = [piece.lower() if getattr(tokenizer, "do_lower_case", False) else piece for piece in pieces]
    gap = " " * hasattr(tokenizer, "phone_delimiter_token")
    return {"files": files, "blank": blank, "pieces": tuple(piece + gap for piece in pieces)}


def _piece(token: str, spaces: tuple[Any, ...]) -> str:
    return " " if token in spaces else "" if token in SILENT else token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ")


def _real_frames(config: Any, mask: Tensor, count: int) -> Tensor:
    """The mask of the model's `count` output frames, from that of its input."""
    from torch2tfl.tasks.audio_padding import encoded_mask

    mask = encoded_mask(config, mask)
    return mask[:, :: round(mask.shape[1] / count)][:, :count]


TASK = SpeechToText
