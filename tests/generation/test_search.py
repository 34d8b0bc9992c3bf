"""Greedy search against transformers' `generate`, with the eager model in the file's place."""

import pytest
import torch

from support.encoder_decoders import text_model
from torch2tfl.generation.encoder_decoder import EncoderDecoder, Front
from torch2tfl.generation.search import Steps

IDS = torch.tensor([[10, 12, 14, 16, 10, 18, 25, 31, 40, 1]])


def both(**settings):
    model = text_model("Bart")
    model.generation_config.update(**{"forced_eos_token_id": None, "max_length": 14} | settings)
    front = Front([{"ids": IDS.int()}], lambda ids: {"input_ids": ids})
    source = EncoderDecoder(model, front, None, ())
    got = source.search.tokens(Steps(source.eager, {"ids": IDS.int().numpy()}), IDS[0].tolist())
    return list(got), model.generate(IDS)[0, 1:].tolist()


@pytest.fixture(scope="module")
def plain():
    got, want = both()
    assert got == want
    return want


@pytest.mark.parametrize(
    "settings",
    [
        lambda plain: {"no_repeat_ngram_size": 1},
        lambda plain: {"no_repeat_ngram_size": 2},
        lambda plain: {"repetition_penalty": 1.7},
        lambda plain: {"encoder_repetition_penalty": 4.0},
        lambda plain: {"encoder_repetition_penalty": 4.0, "encoder_no_repeat_ngram_size": 1, "suppress_tokens": plain},
        lambda plain: {"eos_token_id": [1, plain[3]]},
        lambda plain: {"eos_token_id": plain[0], "min_length": 5},
        lambda plain: {"eos_token_id": plain[0], "min_new_tokens": 5},
        lambda plain: {"max_length": None, "max_new_tokens": 4, "forced_eos_token_id": 1},
        lambda plain: {"forced_bos_token_id": 20, "begin_suppress_tokens": list(range(60))},
        lambda plain: {"begin_suppress_tokens": plain[:1]},
        lambda plain: {"suppress_tokens": [plain[2], 9999]},
        lambda plain: {"bad_words_ids": [plain[2:4], [1], [plain[-1]]]},
        lambda plain: {"sequence_bias": [[[plain[1], 33], 50.0], [[34], 1.5]]},
    ],
)
def test_each_setting_changes_the_tokens_as_in_generate(plain, settings):
    got, want = both(**settings(plain))
    assert got == want != plain
