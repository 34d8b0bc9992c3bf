"""Tiny random encoder-decoders, and the text that transformers has them write."""

import functools

import tokenizers
import torch
import transformers

WORDS = "the a cat dog sat ran on under mat tree and then , . small house is why translate rain of ferry we had"
SPECIAL = ["<pad>", "</s>", "<unk>", "<s>", "<en>", "<de>", "<fr>", "<transcribe>", "<translate>", "<plain>"]
VOCABULARY = {
    token: at for at, token in enumerate([*SPECIAL[:-1], *WORDS.split(), *(f"w{n}" for n in range(30)), SPECIAL[-1]])
}
TOKENS = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3}
BART = {
    "d_model": 32,
    "init_std": 0.3,
    "tie_word_embeddings": False,
    "decoder_start_token_id": 3,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    },
    **TOKENS,
}
BERT = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.3,
}


@functools.cache
def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    words.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def text_model(family, **settings):
    torch.manual_seed(0)
    if family == "T5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
        config = transformers.T5Config(**sizes, **TOKENS, decoder_start_token_id=0, initializer_factor=3.0)
    elif family == "Bert":
        halves = (transformers.BertConfig(**BERT, **TOKENS, max_position_embeddings=64) for _ in range(2))
        config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves)
        return _started(transformers.EncoderDecoderModel(config))
    else:
        config = getattr(transformers, f"{family}Config")(**BART | settings, max_position_embeddings=64)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


def whisper():
    """With its feature extractor. A window is one second."""
    torch.manual_seed(0)
    sizes = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 20}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**BART, **sizes)).eval()
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=3,
        eos_token_id=1,
        pad_token_id=0,
        max_length=20,
        lang_to_id={"<|en|>": 4, "<|de|>": 5, "<|fr|>": 6},
        task_to_id={"transcribe": 7, "translate": 8},
        is_multilingual=True,
        forced_decoder_ids=[[1, None], [2, 7]],
        no_timestamps_token_id=len(VOCABULARY) - 1,
        suppress_tokens=list(range(2, 16)),
        begin_suppress_tokens=list(range(1, 40)),
    )
    return model, transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)


def moonshine():
    torch.manual_seed(0)
    sizes = {
        f"{side}_num_{name}": 2 for side in ("encoder", "decoder") for name in ("hidden_layers", "attention_heads")
    }
    sizes |= {
        "hidden_size": 36,
        "intermediate_size": 32,
        "pad_head_dim_to_multiple_of": 8,
        "tie_word_embeddings": False,
    }
    config = transformers.MoonshineConfig(**sizes, **TOKENS, decoder_start_token_id=3, initializer_range=0.3)
    model = transformers.MoonshineForConditionalGeneration(config).eval()
    return model, transformers.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)


def reader(decoder):
    """A vision encoder before TrOCR's decoder or GPT-2, with its image processor."""
    torch.manual_seed(0)
    eyes = transformers.ViTConfig(**BERT | {"hidden_size": 16}, image_size=[16, 32], patch_size=8)
    if decoder == "TrOCR":
        mouth = transformers.TrOCRConfig(**{key: x for key, x in BART.items() if not key.startswith("encoder")})
    else:
        mouth = transformers.GPT2Config(**TOKENS, n_embd=32, n_layer=2, n_head=2, initializer_range=0.3)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(eyes, mouth)
    model = _started(transformers.VisionEncoderDecoderModel(config))
    return model, transformers.ViTImageProcessor(size={"height": 16, "width": 32})


def _started(model):
    model.generation_config = transformers.GenerationConfig(decoder_start_token_id=3, eos_token_id=1, pad_token_id=0)
    return model.eval()


def saved(folder, model, *processors):
    for part in (model, tokenizer(), *processors):
        part.save_pretrained(folder)
    return f"hf:{folder}"


def written(model, inputs, length=None):
    tokens = model.generate(**inputs, do_sample=False, num_beams=1, **({"max_length": length} if length else {}))
    return tokenizer().decode(tokens[0], skip_special_tokens=True).strip()


def rewritten(model, text, length=None):
    return written(model, {"input_ids": tokenizer()(text, return_tensors="pt").input_ids}, length)
