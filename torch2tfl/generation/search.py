"""Greedy search through an encoder-decoder's `encode` and `decode` signatures. It loads without torch."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from torch2tfl.errors import ConversionError

ENCODE, DECODE = "encode", "decode"

Arrays = Mapping[str, np.ndarray]
Call = Callable[[Arrays, str], Arrays]  # runs a signature. Inputs that are left out keep their last values.


class Steps:
    """Decoding for one input. The encoder's results are handed over with the first token, and stay there."""

    def __init__(self, call: Call, inputs: Arrays) -> None:
        self._call, self._unsent = call, call(inputs, ENCODE)

    def logits_after(self, token: int, position: int) -> np.ndarray:
        feed = {"token": np.array([[token]], np.int32), "position": np.array([position], np.int32), **self._unsent}
        self._unsent = {}
        return self._call(feed, DECODE)["logits"].ravel()


@dataclass(frozen=True, kw_only=True)
class Search:
    """How the next token is chosen. Lengths count the start token."""

    start: int
    prompt: Sequence[Sequence[int]] = ()  # for each place after the start, the tokens that may stand there
    stop: Sequence[int] = ()
    max_length: int
    min_length: int = 0
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()  # right after the prompt
    forced_last: Sequence[int] = ()
    biases: Sequence[tuple[Sequence[int], float]] = ()  # each added to the last token of a sequence, after the others
    banned: Sequence[Sequence[int]] = ()
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0

    def to_json(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":")).encode()

    def tokens(self, steps: Steps, source: Sequence[int] = ()) -> Iterator[int]:
        """Those after the start, up to and with the one that stops. `source` has the encoder's, if it takes text."""
        tokens = [self.start]
        while len(tokens) < self.max_length:
            logits = steps.logits_after(tokens[-1], len(tokens) - 1)
            try:
                tokens.append(int(self.scores(logits, tokens, source).argmax()))
            except (IndexError, TypeError, ValueError) as error:
                raise ConversionError(f"the file's generation settings do not fit its model: {error}") from error
            yield tokens[-1]
            if tokens[-1] in self.stop and len(tokens) > len(self.prompt) + 1:
                return

    def scores(self, logits: np.ndarray, tokens: list[int], source: Sequence[int] = ()) -> np.ndarray:
        """The best is the next token. The rules apply in transformers' order."""
        if len(tokens) <= len(self.prompt):
            return _only(logits, self.prompt[len(tokens) - 1])
        if len(tokens) == self.max_length - 1 and self.forced_last:
            return _only(np.zeros_like(logits), self.forced_last)
        scores = logits.copy()
        for sequence, bias in self.biases:
            scores[_completing(tokens, [sequence])] += bias
        for seen, penalty in ((source, 1 / self.encoder_repetition_penalty), (tokens, self.repetition_penalty)):
            if penalty != 1:
                scores[[*seen]] *= np.where(scores[[*seen]] < 0, penalty, 1 / penalty)
        repeats = _ngrams(tokens, self.no_repeat_ngram_size) + _ngrams(source, self.encoder_no_repeat_ngram_size)
        never = [*self.suppressed, *_completing(tokens, [*self.banned, *repeats])]
        never += self.stop if len(tokens) < self.min_length else ()
        never += self.suppressed_first if len(tokens) == len(self.prompt) + 1 else ()
        scores[never] = -np.inf
        return scores


def _only(logits: np.ndarray, allowed: Sequence[int]) -> np.ndarray:
    scores = np.full_like(logits, -np.inf)
    scores[[*allowed]] = logits[[*allowed]]
    return scores


def _ngrams(tokens: Sequence[int], size: int) -> list[Sequence[int]]:
    return [tokens[at : at + size] for at in range(len(tokens) - size + 1)] if size else []


def _completing(tokens: list[int], sequences: Sequence[Sequence[int]]) -> list[int]:
    """The last token of each sequence whose others have just been written."""
    return [last for *first, last in sequences if not first or tokens[-len(first) :] == first]
