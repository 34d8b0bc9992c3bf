"""Language models that are quantized with text."""

import json
import math
import random
from pathlib import Path

import peft
import pytest
import torch
from click.testing import CliRunner

import torch2tfl
from support.language_models import SLIDING, STATEFUL, tiny, tokenizer
from support.model_files import folder  # noqa: F401
from torch2tfl import ConversionError, Quantization, Task
from torch2tfl.cli import main
from torch2tfl.fileformat.reader import read_file
from torch2tfl.generation.decoding import Decoder
from torch2tfl.model import file_of

WORDS = tokenizer()
TASK = Task("text-generation", processor=WORDS, context=48, prefill=20)
WIDE = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512, "initializer_range": 0.05}


def lines(count, seed=0):
    chosen = random.Random(seed)
    return [" ".join(chosen.choices(["the", "cat", "sat", "on", "a", "hat", "once."], k=20)) for _ in range(count)]


def divergence(model, converted):
    """On unseen text, through prefill and then decode."""
    tokens = WORDS.apply_chat_template([{"role": "user", "content": lines(1, seed=1)[0]}]).input_ids[:48]
    want, decoder = model(torch.tensor([tokens]), use_cache=False).logits[0, 36:].detach(), Decoder(file_of(converted))
    decoder.read(tokens[:36])
    got = torch.stack([torch.from_numpy(decoder.logits_after(token)) for token in tokens[36:]])
    return float((want.softmax(1) * (want.log_softmax(1) - got.log_softmax(1))).sum(1).mean())


def quantized_weights(converted):
    """How many the file stores."""
    tensors = [x for op in read_file(file_of(converted).path).operators() for x in op.inputs if x]
    return sum({x.buffer: math.prod(x.shape) for x in tensors if x.dtype in ("int4", "int8")}.values())


@pytest.mark.parametrize(("kind", "tied"), [("llama", True), ("llama", False), ("gpt2", True), ("opt", True)])
def test_text_halves_the_loss_and_the_weights_stay_shared(kind, tied):
    torch.manual_seed(0)
    model = tiny(kind, **WIDE, tie_word_embeddings=tied, ffn_dim=256, word_embed_proj_dim=128)
    with torch.no_grad():  # loud channels, as trained models have
        for name, gain in model.named_parameters():
            if gain.ndim == 1 and name.endswith("weight"):
                gain[::32] *= 5
    plain = torch2tfl.convert(model, task=TASK, quantize="dynamic-int4", verify=False)
    tuned = torch2tfl.convert(model, task=TASK, quantize="dynamic-int4", calibration=lines(40), verify=False)
    assert list(tuned.signatures) == list(plain.signatures)
    assert divergence(model, tuned) < 0.5 * divergence(model, plain)
    assert quantized_weights(tuned) == quantized_weights(plain) and len(bytes(tuned)) < 1.1 * len(bytes(plain))


@pytest.mark.parametrize(("kind", "changes"), [("gemma3_text", SLIDING), ("bloom", {}), *STATEFUL])
def test_other_architectures(kind, changes):
    torch.manual_seed(0)
    model = tiny(kind, **changes, vocab_size=512, initializer_range=0.05, tie_word_embeddings=False)
    plain = torch2tfl.convert(model, task=TASK, quantize="dynamic-int4", verify=False)
    tuned = torch2tfl.convert(model, task=TASK, quantize="dynamic-int4", calibration=lines(40), verify=False)
    assert divergence(model, tuned) < 0.7 * divergence(model, plain)
    assert quantized_weights(tuned) == quantized_weights(plain)


def test_a_budget_raises_layers_in_all_signatures():
    torch.manual_seed(0)
    model, sizes = tiny(**WIDE, tie_word_embeddings=True), []
    for mode in ("dynamic-int4", Quantization("dynamic-int4", min_snr=28), "dynamic-int8"):
        converted = torch2tfl.convert(model, task=TASK, quantize=mode, calibration=lines(40))
        sizes.append((len(bytes(converted)), divergence(model, converted), "budget needs it" in converted.summary))
    (small, coarse, _), (size, loss, raised), (large, _, _) = sizes
    assert small < size < large and loss < coarse and raised


def test_the_command_line_verifies_on_held_out_text():
    def run(*words):
        result = CliRunner().invoke(main, [*words, "--calibration", "text.txt", "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)["verification"]["generation"]

    for part in (tiny(), WORDS):
        part.save_pretrained("model")
    Path("text.txt").write_text("\n".join(lines(40)))
    converted = run("convert", "hf:./model", "out.litertlm", "--context", "48", "--quantize", "dynamic-int8")
    assert 0 < converted["held_out_kl_divergence"] < 0.02
    assert run("verify", "hf:./model", "out.litertlm") == converted


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"calibration": [torch.ones(1, 8)]}, "list of strings"),
        ({"calibration": []}, "list of strings"),
        ({"calibration": ["hi"]}, "few dozen paragraphs"),
        ({"calibration": "missing.txt"}, "does not exist"),
        ({"quantize": "int8"}, "only its weights"),
        ({"task": Task("text-generation", context=48)}, "tokenizer"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ConversionError, match=message):
        torch2tfl.convert(tiny(), **{"task": TASK, "quantize": "dynamic-int4", "calibration": lines(8), **changes})


def test_an_adapter_is_calibrated_with_its_model():
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny(**WIDE), config).eval()
    plain = torch2tfl.convert(model, task=TASK, quantize="dynamic-int4", verify=False)
    tuned = torch2tfl.convert(model, task=TASK, quantize="dynamic-int4", calibration=lines(40))
    assert divergence(model, tuned) < 0.5 * divergence(model, plain)
    assert quantized_weights(tuned) == quantized_weights(plain)


def test_for_the_gpu():
    torch.manual_seed(0)
    model = tiny(**WIDE, tie_word_embeddings=True)
    tuned = torch2tfl.convert(model, task=TASK, quantize="dynamic-int8", calibration=lines(40), target="gpu")
    assert divergence(model, tuned) < 1e-3 and quantized_weights(tuned) <= model.num_parameters()
