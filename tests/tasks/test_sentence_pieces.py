"""Tokenizers that are rebuilt from SentencePiece, against the originals."""

import json
from pydoc_data.topics import topics

import pytest
import sentencepiece
import transformers

import torch2tfl
from support.encoder_decoders import text_model
from torch2tfl import Task
from torch2tfl.tasks.tokenizing import copy_of

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")
TEXTS = [*topics["types"].split("\n\n")[:40], "ｗｉｄｅ  \u00a0text…", "a 猫 b"]  # noqa: RUF001


def trained(folder, name, topic, kind="unigram"):
    lines = iter(topics[topic].splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=folder / name, vocab_size=300, model_type=kind, minloglevel=2
    )
    path = str(folder / f"{name}.model")
    return path, sentencepiece.SentencePieceProcessor(path).id_to_piece(list(range(3, 300)))


def vocabulary(folder, tokens):
    (folder / "vocab.json").write_text(json.dumps({token: at for at, token in enumerate(tokens)}))
    return str(folder / "vocab.json")


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marian")
    (source, ours), (target, theirs) = trained(folder, "source", "types"), trained(folder, "target", "compound")
    tokens = ["<pad>", "</s>", "<unk>", ">>fr<<", *sorted({*ours, *(piece for piece in theirs if len(piece) > 1)})]
    return transformers.MarianTokenizer(source, target, vocabulary(folder, tokens))


def assert_alike(own, texts):
    copy = copy_of(own)
    for text in texts:
        ids = own.encode(text)
        assert copy.encode(text).ids == ids
        assert copy.decode(ids).split() == own.decode(ids, skip_special_tokens=True).split()


def test_marians(marian):
    assert_alike(marian, TEXTS)
    assert copy_of(marian).encode(">>fr<< The type").ids == marian.encode(">>fr<< The type")


def test_one_with_merges_and_a_language_before_the_text(tmp_path):
    path, pieces = trained(tmp_path, "both", "types", "bpe")
    tokens = vocabulary(tmp_path, ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)])
    assert_alike(transformers.M2M100Tokenizer(tokens, path, src_lang="de"), TEXTS)


def test_a_saved_marian_model_translates_as_generate_does(marian, tmp_path):
    model = text_model("Marian", vocab_size=len(marian), decoder_start_token_id=0)
    model.generation_config.update(bad_words_ids=[[0]], no_repeat_ngram_size=1)
    model.save_pretrained(tmp_path)
    marian.save_pretrained(tmp_path)
    file, text = torch2tfl.convert(f"hf:{tmp_path}", task=Task("auto", context=10)), "The type of an object."
    tokens = model.generate(**marian(text, return_tensors="pt"), max_length=10)[0]
    assert file.run(text=text)["text"] == marian.decode(tokens, skip_special_tokens=True) != ""
