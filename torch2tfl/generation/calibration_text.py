"""Calibration text as windows of tokens, all full and of one length, set out as the model will meet it in a chat."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch2tfl.errors import ConversionError, counted
from torch2tfl.generation.chat_template import framing_of

WINDOW = 256  # tokens, if the context holds them
MOST_TOKENS = 2**13  # that calibrate: time grows with them, and so does the memory for one layer's inputs
FEW_TOKENS, FEWEST_TOKENS = 2000, 16
HELD_OUT = 4  # windows at most, and a quarter of the text at most

Tokens = list[int]


@dataclass(frozen=True)
class CalibrationText:
    """No token of the text is both in `windows` and in `held_out`."""

    windows: list[Tokens]
    held_out: list[Tokens]
    notices: list[str]


@dataclass(frozen=True)
class _Frame:
    """The tokens before a window's first piece of text, and those that stand between pieces, in turn."""

    opening: Tokens
    joints: list[Tokens]


def calibration_text(
    lines: Sequence[str], tokenizer: Any, vocabulary: int, context: int, prompts: Any = None
) -> CalibrationText:
    def encoded(texts: Sequence[str]) -> list[Tokens]:
        return tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids

    length, (start, texts) = min(WINDOW, context), framing_of(tokenizer, prompts)
    opening, *joints = encoded(texts)
    # A long system prompt would leave the text no room.
    frame = _Frame([*start, *opening[max(len(opening) - length // 2, 0) :]], joints)
    whole = encoded(lines)
    if (total := sum(map(len, whole))) < FEWEST_TOKENS:
        raise ConversionError(f"the calibration text has only {counted(total, 'token')}. Give a few dozen paragraphs.")
    if (highest := max(itertools.chain(frame.opening, *joints, *whole))) >= vocabulary:
        raise ConversionError(f"the tokenizer gives token {highest}, and the model has {vocabulary}. Is it another's?")
    longest = max(min(length - len(frame.opening), total // 4), 1)
    pieces = [line[at : at + longest] for line in whole for at in range(0, len(line), longest)]
    apart = _spread(pieces, min(total / 4, HELD_OUT * length))
    held_out, rest = [pieces[at] for at in sorted(apart)], [one for at, one in enumerate(pieces) if at not in apart]
    used = [rest[at] for at in sorted(_spread(rest, MOST_TOKENS))]
    notices = []
    if total < FEW_TOKENS:
        notices.append(f"The calibration text has only {total:,} tokens. A few dozen paragraphs give a better file.")
    if len(used) < len(rest):
        notices.append(f"Of the text's {total:,} tokens, {sum(map(len, used)):,} from all over calibrate.")
    judging = list(_packed(held_out, frame, length))  # the last ends in a repeat, which is too easy to predict
    return CalibrationText(list(_packed(used, frame, length)), judging[:-1][:HELD_OUT] or judging, notices)


def _spread(pieces: list[Tokens], tokens: float) -> set[int]:
    """The positions of pieces from all over, which have about so many tokens."""
    count = max(min(int(len(pieces) * tokens / sum(map(len, pieces))), len(pieces)), 1)
    return {(2 * at + 1) * len(pieces) // (2 * count) for at in range(count)}


def _packed(pieces: list[Tokens], frame: _Frame, length: int) -> Iterator[Tokens]:
    """Padding would count as data. So a piece goes on in the next window, and the last is filled from the start."""
    waiting, again = pieces[::-1], itertools.cycle(pieces)
    while waiting:
        window, joints = list(frame.opening), itertools.cycle(frame.joints)
        while (room := length - len(window)) > 0:
            is_new = bool(waiting)
            piece = waiting.pop() if is_new else next(again)
            if is_new and piece[room:]:
                waiting.append(piece[room:])
            window += piece + next(joints)
        yield window[:length]
