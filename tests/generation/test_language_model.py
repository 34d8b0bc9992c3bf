"""Causal language models, from a folder to a file that generates."""

import json
import os
import sys

import pytest
import torch
import transformers
from click.testing import CliRunner

import torch2tfl
from support.language_models import SLIDING, STATEFUL, tiny, tokenizer
from support.model_files import NET, folder, write  # noqa: F401
from torch2tfl import Task
from torch2tfl.cli import main
from torch2tfl.fileformat.reader import read_file
from torch2tfl.generation.decoding import Decoder
from torch2tfl.model import file_of

WINDOW = ("--context", 40, "--prefill", 12)
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.2] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
LONG = {"original_max_position_embeddings": 64, "rope_parameters": LONG_ROPE}


def run(*words, status=0):
    result = CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def saved(model, *others):
    for part in (model, *others):
        part.save_pretrained("model")
    return "hf:./model"


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("qwen3", {}),
        ("gemma2", SLIDING),
        ("gemma3_text", SLIDING),
        ("phi3", LONG),
        ("gpt2", {}),
        ("bloom", {}),
        *STATEFUL,
    ],
)
def test_the_file_generates_what_transformers_does(kind, changes):
    model = tiny(kind, **changes)
    generation = run("convert", saved(model), "out.tflite", *WINDOW)["verification"]["generation"]
    assert generation["prompt_lengths"] == [13 if kind in ("mamba", "mamba2", "falcon_h1") else 17, 25]
    assert generation["steps"] >= 40 and generation["agreement"] == 1
    # Against one plain call, with no cache. The last prefill is padded, and would reach past the end of the context.
    tokens = torch.randint(3, 80, (40,)).tolist()
    decoder = Decoder(file_of("out.tflite"))
    decoder.read(tokens[:39])
    want = model(torch.tensor([tokens]), use_cache=False).logits[0, -1]
    torch.testing.assert_close(torch.from_numpy(decoder.logits_after(tokens[39])), want, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("kind", "changes"), [("qwen3", {}), ("gemma3_text", SLIDING), ("gpt2", {})])
@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_cpu_reads_only_the_filled_part_of_a_long_cache(kind, changes, target, folder):  # noqa: F811
    name = saved(tiny(kind, **changes, max_position_embeddings=1024))
    # The first prompt's answer crosses a step of 128 tokens, and the context is no multiple of that.
    result = run("convert", name, "out.tflite", "--context", 600, "--prefill", 70, "--target", target)
    assert result["verification"]["generation"]["agreement"] == 1
    softmaxes = [op for op in read_file(folder / "out.tflite").operators() if op.name == "SOFTMAX"]
    assert {bool(op.inputs[0].dynamic) for op in softmaxes} == {target == "cpu"}


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("gemma2", SLIDING), STATEFUL[0]])
def test_signatures_from_one_trace_read_a_prompt_of_any_length(kind, changes, monkeypatch):
    model, traces, export = tiny(kind, **changes), [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: traces.append(1) or export(*args, **kwargs))
    converted = torch2tfl.convert(model, task=Task("text-generation", context=150, prefill=40), verify=False)
    assert list(converted.signatures) == ["prefill_40", "prefill_16", "decode"] and len(traces) == 1 + (kind == "lfm2")
    assert "logits" not in repr(converted.signatures["prefill_40"])
    assert converted.signatures["prefill_16"].inputs[0].shape == (1, 16)
    tokens, decoder = torch.randint(3, 80, (150,)).tolist(), Decoder(file_of(converted))
    want = model(torch.tensor([tokens]), use_cache=False).logits[0]
    for length in (0, 1, 16, 39, 40, 57, 149):
        decoder.restart()
        decoder.read(tokens[:length])
        got = torch.from_numpy(decoder.logits_after(tokens[length]))
        torch.testing.assert_close(got, want[length], atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("error:The file holds only")
def test_a_model_that_goes_by_the_number_of_tokens_is_traced_for_each():
    model = tiny()
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, args, y: torch.cat(y.split(16, 1), 1) if y.shape[1] > 20 else y
    )
    converted = torch2tfl.convert(model, task=Task("text-generation", context=100, prefill=40))
    assert list(converted.signatures) == ["prefill_40", "prefill_16", "decode"]


def test_the_layout_of_the_file(folder):  # noqa: F811
    model = tiny(tie_word_embeddings=True, hidden_size=256, intermediate_size=512, initializer_range=0.05)
    result = run("convert", saved(model.bfloat16()), "out.tflite", *WINDOW, "--quantize", "dynamic-int8")
    assert result["bytes"] < 1.15 * model.num_parameters()
    assert 0 < result["verification"]["generation"]["kl_divergence"] < 0.01 and not result["notices"]
    caches = {f"kv_cache_{kind}_{layer}" for kind in "kv" for layer in (0, 1)}
    file = read_file(folder / "out.tflite")
    for key, count, extra in (("prefill_12", 12, set()), ("decode", 1, {"logits"})):
        signature = file.signatures[key]
        plain = {name: (x.dtype, x.shape) for name, x in signature.inputs.items() if name not in caches}
        assert plain == {
            "tokens": ("int32", (1, count)),
            "input_pos": ("int32", (count,)),
            "mask": ("float32", (1, 1, count, 40)),
        }
        assert signature.outputs.keys() == caches | extra
        # Only the updates make a tensor of a cache's shape, or larger by the size of a group.
        operators = file.subgraphs[signature.subgraph].operators
        made = [op for op in operators if {40, 16} <= set(op.outputs[0].shape)]
        assert {op.name for op in made} == {"DYNAMIC_UPDATE_SLICE"}
        assert {(op.inputs[0], op.outputs[0]) for op in made} == {
            (signature.inputs[name], signature.outputs[name]) for name in caches
        }


@pytest.mark.parametrize("options", [(), ("--quantize", "dynamic-int8")])
def test_verify_tells_another_model(options):
    run("convert", saved(tiny()), "out.tflite", *WINDOW, "--no-verify", *options)
    assert run("verify", "hf:./model", "out.tflite")["ok"]
    assert run("verify", saved(tiny()), "out.tflite", status=1)["verification"]["generation"]["agreement"] < 0.5


def test_the_summary_and_the_page(folder):  # noqa: F811
    words = ["convert", saved(tiny(num_hidden_layers=9)), "out.tflite", *map(str, WINDOW), "--report", "page.html"]
    text = CliRunner().invoke(main, words, catch_exceptions=False).stdout
    assert text.count("kv_cache_k_0 to kv_cache_k_8 (9)") == 4 and "kv_cache_k_1" not in text
    assert all("100.0% agree with transformers" in one for one in (text, (folder / "page.html").read_text()))


def test_verify_tells_a_wrong_window():
    model = tiny("gemma3_text", **SLIDING)
    run("convert", saved(model), "out.tflite", *WINDOW, "--no-verify")
    model.config.sliding_window = 7
    assert "logits differ" in run("verify", saved(model), "out.tflite", status=1)["verification"]["failures"][0]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: tiny("rwkv"), WINDOW, "static"),
        (lambda: tiny("gpt_neo", attention_types=[[["global", "local"], 1]]), WINDOW, "static key-value cache"),
        (lambda: tiny().model, WINDOW, "no causal language model"),
        (
            lambda: transformers.T5Model(transformers.T5Config(vocab_size=9, d_model=8, d_ff=8)),
            WINDOW,
            "has an encoder",
        ),
        (tiny, ("--context", 300), "has positions for 256 tokens"),
        (lambda: tiny("phi3", **LONG), ("--context", 65), "rotated anew beyond 64"),
        (tiny, ("--context", 40, "--prefill", 40), "shorter than the context"),
    ],
)
def test_refusals(make, options, message):
    name = saved(make())
    assert message in run("convert", name, "out.tflite", *options, status=1)["error"]["message"]
    assert os.listdir() == ["model"]


def test_an_old_transformers_is_named_as_the_cause(monkeypatch):
    name = saved(tiny())
    monkeypatch.setattr("torch2tfl.generation.language_model.transformers.__version__", "4.57.6")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.6")  # it replaces its own module
    message = run("convert", name, "out.tflite", *WINDOW, status=1)["error"]["message"]
    assert "with transformers 4" in message and "pip install -U transformers" in message


def test_what_a_bundle_cannot_be_made_from():
    assert "tokenizer" in run("convert", saved(tiny()), "out.litertlm", status=1)["error"]["message"]
    assert "no model of transformers" in run("convert", write(NET), "out.litertlm", status=1)["error"]["message"]
    wrong = run("convert", "hf:./model", "out.litertlm", "--quantize", "int8", status=2)
    assert "only its weights" in wrong["error"]["message"]


def test_a_bundle_is_verified_as_it_is():
    run("convert", saved(tiny(), tokenizer()), "out.litertlm", *WINDOW, "--no-verify")
    assert run("verify", "hf:./model", "out.litertlm")["verification"]["generation"]["agreement"] == 1
    os.truncate("out.litertlm", 40_000)
    assert "out.litertlm" in run("verify", "hf:./model", "out.litertlm", status=1)["error"]["message"]


def test_a_trained_model_that_quantization_ruins_is_refused():
    """Its own text is easy to go on with, so only prose shows it."""
    window = "--context", "64", "--prefill", "32"
    result = run("convert", "hf:distilbert/distilgpt2", "out.tflite", *window, "--quantize", "dynamic-int4", status=1)
    assert "On English prose" in result["error"]["message"]
