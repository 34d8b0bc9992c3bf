"""Calibration text, as windows of tokens."""

import itertools

import pytest

from support.language_models import PIECES, SPECIAL, tokenizer
from torch2tfl import ConversionError
from torch2tfl.generation.calibration_text import HELD_OUT, MOST_TOKENS, WINDOW, calibration_text

CAPITALS = [a + b + c for a, b, c in itertools.product("ABCDEFGH", repeat=3)]  # a token for each letter


def spelled(windows):
    return ["".join(PIECES[token] for token in window) for window in windows]


def test_lines_are_the_turns_of_a_chat():
    text = calibration_text(CAPITALS[:8], tokenizer(), len(PIECES), 12)
    assert spelled(text.windows)[0] == "<s><|user|>AAA<|end|><|assistant|>AAB<|end|><|user|>"
    assert all(window.startswith("<s><|user|>") for window in spelled(text.windows + text.held_out))
    assert "only 24 tokens" in text.notices[0]


def test_without_a_template_they_follow_each_other():
    text = calibration_text(CAPITALS[:8], tokenizer(None), len(PIECES), 9)
    assert spelled(text.windows)[0] == "<s>AAA\nAAB\n"


def test_held_out_lines_do_not_calibrate():
    text = calibration_text(CAPITALS, tokenizer(None), len(PIECES), 41)
    fitting, judging = ({*"".join(spelled(x)).replace("<s>", "").split()} for x in (text.windows, text.held_out))
    assert len(text.held_out) == HELD_OUT and not fitting & judging and len(fitting) > 0.85 * len(CAPITALS)


@pytest.mark.parametrize("context", [7, 40, 4096])
def test_one_long_line_is_split_and_none_of_it_is_cut_off(context):
    line = "A" * 2000 + "Z"
    text = calibration_text([line], tokenizer(), len(PIECES), context)
    assert {len(window) for window in text.windows + text.held_out} == {min(context, WINDOW)}
    letters = [token for window in text.windows for token in window if token >= len(SPECIAL)]
    assert PIECES.index("Z") in letters and len(letters) >= 1500


def test_of_much_text_some_from_all_over_is_used():
    text = calibration_text([letter * 100 for letter in "AZ" for _ in range(300)], tokenizer(), len(PIECES), 256)
    whole = "".join(spelled(text.windows))
    assert 0.4 * MOST_TOKENS < whole.count("Z") < 0.6 * MOST_TOKENS and "60,000 tokens" in text.notices[0]


def test_text_that_cannot_serve():
    with pytest.raises(ConversionError, match="only 3 tokens"):
        calibration_text(["ABC", ""], tokenizer(), len(PIECES), 40)
    with pytest.raises(ConversionError, match="another's"):
        calibration_text(CAPITALS, tokenizer(), 20, 40)
