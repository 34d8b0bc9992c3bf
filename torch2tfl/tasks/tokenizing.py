"""Tokenizers: from a model's into the file as tokenizer.json, and out of it again with `tokenizers` alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch2tfl.errors import ConversionError, as_refusal, require
from torch2tfl.tasks import sentence_pieces

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER_FILE, VOCABULARY_FILE = "tokenizer.json", "vocab.txt"


def _parsed(text: str) -> Tokenizer:
    return require("tokenizers", "text needs tokenizers", "'torch2tfl[text]'").Tokenizer.from_str(text)


def tokenizer_in(files: Mapping[str, bytes]) -> Tokenizer:
    with as_refusal(f"the file's {TOKENIZER_FILE} is damaged"):  # the library raises a plain Exception
        return _parsed(files[TOKENIZER_FILE].decode())


def has_backend(tokenizer: Any) -> bool:
    return hasattr(getattr(tokenizer, "backend_tokenizer", tokenizer), "to_str")


def copy_of(tokenizer: Any) -> Tokenizer:
    """Of a tokenizer from transformers or from tokenizers."""
    if not has_backend(tokenizer) and sentence_pieces.pieces_of(tokenizer):
        return sentence_pieces.rebuilt(tokenizer)
    if not has_backend(tokenizer):
        raise ConversionError(
            f"{type(tokenizer).__name__} cannot be stored in the file. "
            "Give as the processor a tokenizer of the tokenizers library, or one of transformers that is built on it."
        )
    return _parsed(getattr(tokenizer, "backend_tokenizer", tokenizer).to_str())


def unlike_mediapipe(tokenizer: Tokenizer, lower_case: bool) -> str:
    """Why MediaPipe's tokenizer, which is BERT's, would give other ids. Empty if it would not."""
    model, normalizer = tokenizer.model, tokenizer.normalizer
    kind = type(model).__name__
    if kind != "WordPiece":
        return f"it has no {'SentencePiece' if kind == 'Unigram' else kind} tokenizer for this task"
    if not (lower_case or (normalizer and normalizer.normalize_str("A") == "a")):
        return "it would lower-case the text, and this vocabulary is cased"
    splits_alike = type(tokenizer.pre_tokenizer).__name__ == "BertPreTokenizer"
    probe = tokenizer.encode("a")
    marks = [mark for mark, real in zip(probe.special_tokens_mask, probe.attention_mask, strict=True) if real]
    if not splits_alike or model.continuing_subword_prefix != "##" or marks != [1, 0, 1] or len({*probe.ids[:3:2]}) < 2:
        return "it would split or frame the text as BERT does, and this tokenizer does not"
    return ""


def bert_vocabulary(tokenizer: Tokenizer) -> bytes:
    """A token on each line. MediaPipe looks three up by BERT's names, so they get those."""
    first, _, last = tokenizer.encode("a").ids[:3]
    fixed: dict[Any, str] = {first: "[CLS]", last: "[SEP]", tokenizer.token_to_id(tokenizer.model.unk_token): "[UNK]"}
    vocabulary = tokenizer.get_vocab()
    tokens = {at: token for token, at in vocabulary.items() if token not in fixed.values() and "\n" not in token}
    tokens |= fixed
    return "".join(f"{tokens.get(at) or f'[absent{at}]'}\n" for at in range(max(vocabulary.values()) + 1)).encode()
