"""Sentence embedders, from the files that sentence-transformers saves."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import torch2tfl
from support import text_models
from support.mediapipe_tasks import answers
from support.text_models import TEXTS, answer, tokenizer
from torch2tfl import ConversionError, Task


def save(folder, module, own, files, *kinds):
    module.save_pretrained(folder)
    own.save_pretrained(folder)
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    modules += [{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in kinds]
    for name, content in (files | {"modules.json": modules}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return f"hf:{folder}"


def assert_embeds(found, want):
    np.testing.assert_allclose(found, want.detach(), atol=2e-4)


def test_mediapipe_gives_the_normalized_mean_for_other_special_tokens(tmp_path):
    module, own = text_models.model("MPNetModel"), tokenizer(("<unk>", "<pad>", "<s>", "</s>"), pad=1)
    files = {
        "Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
        "sentence_bert_config.json": {"max_seq_length": 24},
    }
    model = torch2tfl.convert(save(tmp_path, module, own, files, "Pooling", "Normalize"), task="auto")
    texts = [*TEXTS, "the film " * 20]
    for text, found in zip(texts, answers(model, "TextEmbedder", *texts), strict=True):
        want = nn.functional.normalize(answer(module, own, text, truncation=True, max_length=24).mean(0), dim=0)
        assert_embeds(found["embeddings"][0]["embedding"], want)
        assert_embeds(model.run(text=text)["embedding"], want)


def test_every_pooling_with_a_dense_layer(tmp_path):
    module, dense = text_models.model("BertModel"), nn.Linear(6 * 32, 5)
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    config = {"in_features": 6 * 32, "out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
    files = {"Pooling/config.json": {"pooling_mode": modes}, "Dense/config.json": config}
    source = save(tmp_path, module, tokenizer(), files, "Pooling", "Dense")
    weights = {f"linear.{key}": x for key, x in dense.state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "Dense/model.safetensors")
    x = answer(module, tokenizer(), TEXTS[0])
    ranks = torch.arange(1.0, len(x) + 1)
    pooled = [x[-1], x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, ranks @ x / ranks.sum()]
    assert_embeds(
        torch2tfl.convert(source, task="auto").run(text=TEXTS[0])["embedding"], dense(torch.cat(pooled)).tanh()
    )


def test_a_prompt_that_is_not_pooled_on_a_model_with_a_head(tmp_path):
    module = text_models.model("BertForMaskedLM")
    files = {
        "Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False},
        "config_sentence_transformers.json": {"prompts": {"query": "query: "}, "default_prompt_name": "query"},
    }
    with pytest.warns(match="prompt 'query: '"):
        model = torch2tfl.convert(save(tmp_path, module, tokenizer(), files, "Pooling"), task="auto")
    want = answer(module.bert, tokenizer(), f"query: {TEXTS[0]}")[3:].mean(0)
    assert_embeds(model.run(text=TEXTS[0])["embedding"], want)


def test_a_file_is_verified_with_its_tokenizers_length_and_inputs(tmp_path):
    own = tokenizer()
    own.init_kwargs["model_input_names"] = own.model_input_names = ["input_ids", "attention_mask"]
    own.model_max_length = 20
    files = {"Pooling/config.json": {"pooling_mode": "mean"}}
    source = save(tmp_path, text_models.model("BertModel"), own, files, "Pooling")
    assert torch2tfl.verify(source, torch2tfl.convert(source, task="auto"))


def test_an_unknown_module_is_refused(tmp_path):
    source = save(tmp_path, text_models.model("BertModel"), tokenizer(), {}, "WeightedLayerPooling")
    with pytest.raises(ConversionError, match="has a WeightedLayerPooling module"):
        torch2tfl.convert(source, task="auto")


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    text_models.model("BertModel").save_pretrained(tmp_path)
    with pytest.raises(ConversionError, match="--processor"):
        torch2tfl.convert(f"hf:{tmp_path}", task="auto")


def test_a_bare_model_of_dynamic_length():
    module, shapes = text_models.model("BertModel"), ({1: torch.export.Dim("tokens", max=32)},)
    with pytest.warns(match="mean of the tokens"):
        task = Task("auto", processor=tokenizer())
        model = torch2tfl.convert(module, torch.ones(1, 8, dtype=torch.long), task=task, dynamic_shapes=shapes)
    for text, found in zip(TEXTS, answers(model, "TextEmbedder", *TEXTS), strict=True):
        want = answer(module, tokenizer(), text).mean(0)
        assert_embeds(found["embeddings"][0]["embedding"], want)
        assert_embeds(model.run(text=text)["embedding"], want)


def stand_in(kind, base=nn.Module, *parts, **attributes):
    """For a class of sentence-transformers, with what is read of it."""
    return type(kind, (base,), attributes)(*parts)


def test_a_sentence_transformer_in_memory():
    bert, linear = text_models.model("BertModel"), nn.Linear(32, 4)
    parts = (
        stand_in("Transformer", auto_model=bert),
        stand_in("Pooling", get_config_dict=lambda self: {"pooling_mode": "cls"}),
        stand_in("Dense", linear=linear, activation_function=nn.Tanh()),
    )
    settings = {"max_seq_length": 20, "prompts": {"query": ""}, "default_prompt_name": None, "tokenizer": tokenizer()}
    model = torch2tfl.convert(stand_in("SentenceTransformer", nn.Sequential, *parts, **settings), task="auto")
    assert_embeds(model.run(text=TEXTS[0])["embedding"], linear(answer(bert, tokenizer(), TEXTS[0])[0]).tanh())
