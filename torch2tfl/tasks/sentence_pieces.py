"""Tokenizers that transformers runs on SentencePiece itself, such as Marian's, rebuilt for the tokenizers library."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from torch2tfl.errors import ConversionError, require

if TYPE_CHECKING:
    from tokenizers import Tokenizer

FOREIGN_SCORE = -1e4  # of a piece that only the model's output has
PROBES = ("The ferry left at 7, and by noon we'd seen two islands.", "  Is the  sea cold?\nIt is \ufb01ne. ")


def pieces_of(tokenizer: Any) -> Any:
    """The SentencePiece processor that splits its input, or None."""
    return getattr(tokenizer, "current_spm", None) or getattr(tokenizer, "sp_model", None)


def rebuilt(own: Any) -> Tokenizer:
    """With the ids of its own vocabulary, which are not SentencePiece's. It is held against the original."""
    library, name = require("tokenizers", "text needs tokenizers", "'torch2tfl[text]'"), type(own).__name__
    schema = require("sentencepiece.sentencepiece_model_pb2", f"{name} needs sentencepiece", "sentencepiece")
    if getattr(own, "separate_vocabs", False):
        raise ConversionError(f"{name} has a vocabulary for each language, and a file stores only one")
    proto = schema.ModelProto.FromString(pieces_of(own).serialized_model_proto())
    scores = {one.piece: one.score for one in proto.pieces if one.type in (one.NORMAL, one.USER_DEFINED)}
    framed = own.build_inputs_with_special_tokens([-1])
    names = {at: own.convert_ids_to_tokens(at) for at in (*framed, *own.all_special_ids) if at >= 0}
    names |= {at: token for token, at in own.get_vocab().items()}
    tokens = [names.get(at, f"<absent{at}>") for at in range(max(names) + 1)]
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        ids = {token: at for at, token in enumerate(tokens)}
        known = dict.fromkeys(sorted(scores.keys() & ids.keys(), key=lambda piece: (-scores[piece], piece)))
        halves = ((piece[:at], piece[at:]) for piece in known for at in range(1, len(piece)))
        merges = [pair for pair in halves if pair[0] in known and pair[1] in known]
        model = library.models.BPE(ids, merges, unk_token=own.unk_token, fuse_unk=True)
    else:
        model = library.models.Unigram([(x, scores.get(x, FOREIGN_SCORE)) for x in tokens], own.unk_token_id)
    tokenizer, steps = library.Tokenizer(model), library.normalizers
    table = proto.normalizer_spec.precompiled_charsmap
    spaces = [steps.Strip(), steps.Replace(library.Regex(" {2,}"), " ")]
    tokenizer.normalizer = steps.Sequence([steps.Precompiled(table), *spaces] if table else spaces)
    tokenizer.pre_tokenizer, tokenizer.decoder = library.pre_tokenizers.Metaspace(), library.decoders.Metaspace()
    tokenizer.add_special_tokens(list(own.all_special_tokens))
    tokenizer.add_tokens([token for token in tokens if re.fullmatch(">>.+<<", token)])  # a target language
    marks = {f"mark{at}": at for at in framed if at >= 0}
    tokenizer.post_processor = library.processors.TemplateProcessing(
        single=[f"mark{at}" if at >= 0 else "$A" for at in framed],
        special_tokens=[{"id": mark, "ids": [at], "tokens": [tokens[at]]} for mark, at in marks.items()],
    )
    if any(tokenizer.encode(text).ids != own.encode(text) for text in PROBES):
        raise ConversionError(
            f"{name} cannot be stored in the file, as it does more than SentencePiece does. "
            "Give as the processor a tokenizer of the tokenizers library."
        )
    return tokenizer
