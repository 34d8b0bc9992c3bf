"""Tiny text models of transformers, with tokenizers of each kind."""

import string

import tokenizers
import torch
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors

WORDS = ["the", "film", "was", "dull", "query", "cafe", *string.ascii_lowercase, *"!,.:"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXTS = ["The film was dull!", "Was the film fun, or not?"]


def tokenizer(special=("[PAD]", "[UNK]", "[CLS]", "[SEP]"), *, pad=0, lower_case=True, bpe=False):
    """`special` ends with the tokens that open and close a text. Of the first two, the other is the unknown one."""
    unknown, (first, last) = special[1 - pad], special[2:]
    tokens = [*special, *WORDS, *(f"##{letter}" for letter in string.ascii_lowercase)]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    model = models.BPE(vocabulary, [], unk_token=unknown) if bpe else models.WordPiece(vocabulary, unk_token=unknown)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lower_case)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing((last, 3), (first, 2))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=special[pad], unk_token=unknown, model_input_names=names
    )


def model(kind, **settings):
    """With weights large enough that each token matters."""
    kind = getattr(transformers, kind)
    sizes = SIZES | {"vocab_size": 70, "max_position_embeddings": 40, "initializer_range": 0.3}
    return kind(kind.config_class(**sizes | settings)).eval()


@torch.no_grad()
def answer(module, own, *texts, **options):
    inputs = own(*texts, return_tensors="pt", **options)
    if module.config.model_type != "bert":
        del inputs["token_type_ids"]
    return module(**inputs)[0][0]


def scores(result):
    return {one["label"]: one["score"] for one in result["classes"]}
