"""Tiny random language models, and tokenizers for them."""

import string

import tokenizers
import transformers
from tokenizers import decoders, normalizers, processors

SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]
PIECES = [*SPECIAL, "▁", "\n", *string.ascii_letters, *".,?", *(f"▁{letter}" for letter in string.ascii_lowercase)]
SIZES = {
    "vocab_size": len(PIECES),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# It adds strings, as many templates do, which fails on a list of parts.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|' + message.get('role') + '|>' + message['content'].strip() + '<|end|>' }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def tiny(kind="llama", **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokenizer(template=TEMPLATE):
    """In the manner of SentencePiece: its decoder strips a text's first space."""
    merges = [("▁", letter) for letter in string.ascii_lowercase]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(PIECES)}, merges, unk_token="<unk>")
    )
    backend.add_special_tokens(SPECIAL)
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=template
    )
