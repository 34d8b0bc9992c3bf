"""T5 as two signatures, which share the embedding and hand the keys and values of the text on as state.

torch2tfl convert models/encoder_decoder.py t5.tflite

Call `encode` once for a text. Then call `decode` with token 0, and after that with each token that it chooses.
This shows how signatures share state. For T5 itself, `--task auto` makes a faster file that has its tokenizer.
"""

import torch
import transformers
from torch import nn

INPUT_TOKENS = 64
OUTPUT_TOKENS = 64


class Part(nn.Module):
    """Both parts register the same tensors as buffers, which makes each one variable in the file."""

    def __init__(self, t5, cache, state):
        super().__init__()
        self.t5, self.cache = t5, cache
        for name, tensor in state.items():
            self.register_buffer(name, tensor)

    def layers(self):
        """The cache's layers, holding this module's buffers."""
        for i, layer in enumerate(self.cache.layers):
            layer.keys, layer.values = self.get_buffer(f"keys_{i}"), self.get_buffer(f"values_{i}")
            layer.cumulative_length = self.get_buffer(f"length_{i}")
        return self.cache.layers


class Encode(Part):
    def forward(self, input_ids, attention_mask):
        encoded = self.t5.encoder(input_ids, attention_mask).last_hidden_state
        for i, block in enumerate(self.t5.decoder.block):
            attention = block.layer[1].EncDecAttention
            for name, projection in (("keys", attention.k), ("values", attention.v)):
                heads = projection(encoded).unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)
                self.get_buffer(f"text_{name}_{i}").copy_(heads)
        self.mask.copy_(attention_mask)
        for layer in self.layers():
            layer.cumulative_length.zero_()
        return {"encoded": encoded}


class Decode(Part):
    def forward(self, token):
        text = transformers.DynamicCache()
        for i in range(len(self.layers())):
            text.update(self.get_buffer(f"text_keys_{i}"), self.get_buffer(f"text_values_{i}"), i)
        cache = transformers.EncoderDecoderCache(self.cache, text)
        result = self.t5(
            encoder_outputs=(torch.zeros(1, INPUT_TOKENS, self.t5.config.d_model),),  # only its size is read
            attention_mask=self.mask,
            decoder_input_ids=token,
            past_key_values=cache,
            use_cache=True,
        )
        return {"logits": result.logits}


def get_model(name="google-t5/t5-small"):
    t5 = transformers.T5ForConditionalGeneration.from_pretrained(name).eval()
    config = t5.config
    cache = transformers.StaticCache(config, max_cache_len=OUTPUT_TOKENS)
    cache.early_initialization(1, config.num_heads, config.d_kv, torch.float32, "cpu")
    state = {"mask": torch.ones(1, INPUT_TOKENS).long()}
    for i, layer in enumerate(cache.layers):
        state |= {f"keys_{i}": layer.keys, f"values_{i}": layer.values, f"length_{i}": layer.cumulative_length}
        for name in ("keys", "values"):
            state[f"text_{name}_{i}"] = torch.zeros(1, config.num_heads, INPUT_TOKENS, config.d_kv)
    text = torch.randint(config.vocab_size, (1, INPUT_TOKENS))
    return {
        "encode": torch.export.export(Encode(t5, cache, state), (text, torch.ones_like(text))),
        "decode": torch.export.export(Decode(t5, cache, state), (torch.zeros(1, 1).long(),)),
    }
