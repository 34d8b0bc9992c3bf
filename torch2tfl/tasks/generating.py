"""What the tasks of encoder-decoders share: `encode` takes the sample, and `decode` writes its text token by token."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from torch2tfl.errors import ConversionError
from torch2tfl.generation.search import ENCODE, Search, Steps
from torch2tfl.options import Task
from torch2tfl.tasks import tokenizing
from torch2tfl.tasks.answers import Answer
from torch2tfl.tasks.base import Arrays, BaseTask, Call, Given, Measure, Wrapped
from torch2tfl.tasks.pretrained import input_of, processor_part
from torch2tfl.tasks.text import EXAMPLE, check_vocabulary
from torch2tfl.tasks.tokenizing import TOKENIZER_FILE
from torch2tfl.tasks.transcripts import characters_right

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from torch2tfl.generation.encoder_decoder import Front

SEARCH_FILE = "generation.json"
CALIBRATED_STEPS = 32  # of one input
# Where a tokenizer asks for it, transformers takes out the space before each of these.
CLINGING = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")


@dataclass(frozen=True, kw_only=True)
class GeneratingTask(BaseTask):
    """It comes first among the bases of a task, before the class that reads its samples."""

    measure = Measure("characters right", 0.5)
    takes: ClassVar[tuple[str, ...]]  # transformers' names for the main input of its models

    tidies: bool = False  # whether spaces before punctuation are taken out
    last_word: int | None = None  # the tokens after this one are timestamps
    eager: Callable[[Arrays, str], Arrays] | None = field(
        default=None, repr=False, compare=False, metadata={"stored": False}
    )

    @classmethod
    def recognises(cls, given: Given) -> bool:
        model = given.model
        return input_of(model) in cls.takes and model.config.is_encoder_decoder and model.can_generate()

    @classmethod
    def refuse_others(cls, given: Given) -> None:
        if not cls.recognises(given):
            raise ConversionError(
                f"{cls.name} is for encoder-decoders of transformers that generate text from a {cls.medium.noun}, "
                f"and {type(given.model).__name__} is not one"
            )

    @classmethod
    def wrapped(cls, given: Given, front: Front, fields: dict[str, Any], notices: Sequence[str]) -> Wrapped:
        """`fields` are those of the class that reads the samples."""
        from torch2tfl.generation.encoder_decoder import EncoderDecoder

        recorded = given.recorded if isinstance(given.recorded, GeneratingTask) else None
        own = recorded.vocabulary if recorded else _own_tokenizer(given)
        files = {TOKENIZER_FILE: tokenizing.copy_of(own).to_str().encode()} | fields["files"]
        tokenizer = tokenizing.tokenizer_in(files)
        tokenizer.no_padding()
        prose = tokenizer.encode(EXAMPLE, add_special_tokens=False).ids
        model = EncoderDecoder(given.model, front, given.options.context, prose)
        is_bytewise = type(tokenizer.model).__name__ == "BPE"
        task = cls(
            **fields | {"files": files | {SEARCH_FILE: model.search.to_json()}},
            tidies=bool(getattr(own, "clean_up_tokenization_spaces", False)) and not is_bytewise,
            last_word=getattr(given.model.generation_config, "no_timestamps_token_id", None),
            eager=model.eager,
        )
        precise = ("features",) if front.features else ()
        return Wrapped(task, model, notices=[] if recorded else [*notices, *model.notices], precise=precise)

    def parts(self, decoded: Any) -> Iterator[Arrays]:
        """The inputs of `encode`: several for a sample that is longer than the file takes."""
        yield self.prepare(decoded)

    def run(self, call: Call, decoded: Any, stream: Callable[[str], None] = lambda piece: None) -> Answer:
        search, shown, finished = self.search, "", True
        texts: list[str] = []
        for inputs in self.parts(decoded):
            tokens: list[int] = []
            for token in search.tokens(Steps(call, inputs), _source(inputs)):
                tokens.append(token)
                # A character may take several tokens, and a later one may take back a space.
                text = self._joined([*texts, self._text(tokens)]).rstrip("\ufffd")
                text = text[: -max(map(len, CLINGING))] if self.tidies else text
                if text.startswith(shown) and text != shown:
                    stream(text[len(shown) :])
                    shown = text
            texts.append(self._text(tokens))
            finished &= tokens[-1] in search.stop and (len(tokens) + 1 < search.max_length or not search.forced_last)
            if len(tokens) > len(search.prompt) + 1:  # the first part that has text settles the language
                search = replace(search, prompt=[[token] for token in tokens[: len(search.prompt)]])
        stream(self._joined(texts)[len(shown) :])
        return Answer(text=self._joined(texts), finished=finished)

    def calibration_inputs(self, decoded: Any, signature: str) -> Iterator[Arrays]:
        """For `decode`, the first steps of the eager model's own text."""
        for inputs in self.calibrated_parts(decoded):
            yield from [inputs] if signature == ENCODE else self._eager_steps(inputs)

    def calibrated_parts(self, decoded: Any) -> Iterator[Arrays]:
        return self.parts(decoded)

    def compare(self, want: Answer, got: Answer) -> float:
        return characters_right(want, got)

    def metadata(self) -> None:
        """The standard metadata describes a file with one signature."""

    def options(self) -> Task:
        return replace(super().options(), context=self.search.max_length)

    @functools.cached_property
    def search(self) -> Search:
        try:
            search = Search(**json.loads(self.files[SEARCH_FILE]))
            if not (search.max_length > len(search.prompt) + 1 and search.encoder_repetition_penalty > 0):
                raise ValueError("no text can be written in this way")
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise ConversionError(f"the file's {SEARCH_FILE} is damaged: {error}") from error
        return search

    @functools.cached_property
    def vocabulary(self) -> Tokenizer:
        return tokenizing.tokenizer_in(self.files)

    def _text(self, tokens: list[int]) -> str:
        text = self.vocabulary.decode([token for token in tokens if token <= (self.last_word or token)])
        if self.tidies:
            text = text.replace(" ' ", "'")
            for mark in CLINGING:
                text = text.replace(f" {mark}", mark)
        return text.strip()

    def _joined(self, texts: list[str]) -> str:
        return " ".join(filter(None, texts))

    def _eager_steps(self, inputs: Arrays) -> list[Arrays]:
        steps: list[Arrays] = []

        def call(feed: Arrays, signature: str) -> Arrays:
            assert self.eager
            if signature != ENCODE:
                steps.append({**(steps[0] if steps else {}), **feed})
            return self.eager(feed, signature)

        for _ in itertools.islice(self.search.tokens(Steps(call, inputs), _source(inputs)), CALIBRATED_STEPS):
            pass
        return steps


def _source(inputs: Arrays) -> list[int]:
    """The tokens that the encoder reads, if it takes text."""
    if "ids" not in inputs:
        return []
    return (inputs["ids"][inputs["mask"] != 0] if "mask" in inputs else inputs["ids"][0]).tolist()


def _own_tokenizer(given: Given) -> Any:
    """A feature extractor or an image processor alone leaves the tokenizer to be found beside the model."""
    processor = given.options.processor
    if hasattr(processor, "model_input_names") and not hasattr(getattr(processor, "tokenizer", processor), "decode"):
        given = replace(given, options=replace(given.options, processor=None))
    if (tokenizer := processor_part(given, "tokenizer")) is None:
        raise ConversionError("this task needs the model's tokenizer: give --processor NAME, or processor= of Task")
    check_vocabulary(tokenizing.copy_of(tokenizer), given.model)
    return tokenizer
