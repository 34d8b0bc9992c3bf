"""Tiny random vision-language models, with their processors."""

import numpy as np
import torch
import transformers
from PIL import Image

from support.language_models import PIECES, SIZES, tokenizer

SIDE = 32
ADDED = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<boi>", "<eoi>", "<video>"]
IMAGE_TOKEN = len(PIECES)
# As SmolVLM's does, it drops a space before a picture. It takes a message only as a list of parts.
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ '' if message.content[0].type == 'image' else '. ' }}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>. {% endif %}"
)
_TEXT = SIZES | {"vocab_size": len(PIECES) + len(ADDED), "model_type": "llama"}
_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION |= {"initializer_range": 0.15}
_NORMALISED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}


def seer(kind="idefics3", seed=0, side=SIDE):
    """A model and its processor. It never writes a special token, so its answers are long."""
    text, changes = tokenizer(None), {}
    text.add_special_tokens({"additional_special_tokens": ADDED})
    square = {"size": {"shortest_edge": SIDE}, "crop_size": {"height": SIDE, "width": SIDE}, **_NORMALISED}
    if kind in ("idefics3", "smolvlm"):
        sizes = {"size": {"longest_edge": side}, "max_image_size": {"longest_edge": side}}
        pictures, changes = transformers.Idefics3ImageProcessor(**sizes, **_NORMALISED), {"scale_factor": 2}
        processor = transformers.Idefics3Processor(pictures, text, image_seq_len=4, chat_template=TEMPLATE)
    elif kind == "gemma3":
        text.boi_token_id = text.convert_tokens_to_ids("<boi>")
        text.image_token, text.image_token_id, text.boi_token, text.eoi_token = "<image>", IMAGE_TOKEN, "<boi>", "<eoi>"
        pictures = transformers.Gemma3ImageProcessor(size={"height": SIDE, "width": SIDE})
        processor = transformers.Gemma3Processor(pictures, text, TEMPLATE.replace("<image>", "<boi>"), 4)
        changes = {"mm_tokens_per_image": 4, "text_config": _TEXT | {"model_type": "gemma3_text"}}
    else:
        grid = {"image_grid_pinpoints": [[SIDE, SIDE], [SIDE, 2 * SIDE]]} if kind == "llava_next" else {}
        pictures = (transformers.LlavaNextImageProcessor if grid else transformers.CLIPImageProcessor)(**square, **grid)
        options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        builder, changes = transformers.LlavaNextProcessor if grid else transformers.LlavaProcessor, grid
        processor = builder(pictures, text, chat_template=TEMPLATE.replace("<image>", "<image>\n"), **options)
    parts = {
        "text_config": dict(_TEXT),
        "vision_config": _VISION | {"image_size": side, "patch_size": side // 4},
        "pad_token_id": 0,
    }
    config = transformers.AutoConfig.for_model(kind, **parts | changes, image_token_id=IMAGE_TOKEN)
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "connector" in name or "projector" in name:
                weight.normal_(0, 0.15)
        model.get_output_embeddings().weight[[*range(7), *range(IMAGE_TOKEN, IMAGE_TOKEN + len(ADDED))]] = 0
    return model, processor


def picture(seed=0):
    """Of the model's own size, so that no resizing differs."""
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8))


def answer_of(model, processor, question, image=None, most=12):
    content = [{"type": "image"}] * bool(image) + [{"type": "text", "text": question}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    whole = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
    inputs = processor(text=prompt, images=image, add_special_tokens=True, return_tensors="pt", **whole)
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=most)[0, inputs.input_ids.shape[1] :]
    return "".join(processor.tokenizer.convert_ids_to_tokens(tokens)).replace("▁", " ")
