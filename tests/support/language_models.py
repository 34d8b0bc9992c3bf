"""Tiny random language models, and tokenizers for them."""

import string

import tokenizers
import torch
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
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_d_ssm": 128, "mamba_chunk_size": 8}
STATEFUL = [
    ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    ("mamba", {"state_size": 8}),
    ("mamba2", {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8}),
    ("falcon_h1", MAMBA),  # each layer both attends and has states
]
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


def talker(kind="llama", **changes):
    """It writes plain text, and never stops. The GPU's sampler needs a multiple of 4 tokens."""
    model = tiny(kind, **changes, tie_word_embeddings=False, vocab_size=96, max_position_embeddings=1024)
    with torch.no_grad():
        model.lm_head.weight[: len(SPECIAL)] = model.lm_head.weight[len(PIECES) :] = 0
    return model


def answer_of(model, *texts, most=10):
    """transformers' answer to a chat, whose texts are the user's and the model's in turn."""
    words = tokenizer()
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    prompt = words.apply_chat_template(messages, add_generation_prompt=True).input_ids
    tokens = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=most)[0, len(prompt) :]
    return "".join(words.convert_ids_to_tokens(tokens)).replace("▁", " ")
