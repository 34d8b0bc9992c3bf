"""T5 as two signatures, which share the embedding and hand the encoded text on as state.

torch2tfl convert models/encoder_decoder.py t5.tflite

Call `encode` once for a text. Then call `decode` with token 0, and after that with each token that it chooses.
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
        self.encoded.copy_(encoded)
        self.mask.copy_(attention_mask)
        for layer in self.layers():
            layer.cumulative_length.zero_()
        return {"encoded": encoded}


class Decode(Part):
    def forward(self, token):
        self.layers()
        cache = transformers.EncoderDecoderCache(self.cache, transformers.DynamicCache())
        result = self.t5(
            encoder_outputs=(self.encoded,),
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
    state = {"encoded": torch.zeros(1, INPUT_TOKENS, config.d_model), "mask": torch.ones(1, INPUT_TOKENS).long()}
    for i, layer in enumerate(cache.layers):
        state |= {f"keys_{i}": layer.keys, f"values_{i}": layer.values, f"length_{i}": layer.cumulative_length}
    text = torch.randint(config.vocab_size, (1, INPUT_TOKENS))
    return {
        "encode": torch.export.export(Encode(t5, cache, state), (text, torch.ones_like(text))),
        "decode": torch.export.export(Decode(t5, cache, state), (torch.zeros(1, 1).long(),)),
    }
