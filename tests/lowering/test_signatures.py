"""Several signatures in one file."""

import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from torch import nn
from torch.export import export

import torch2tfl
from support.model_files import folder, write  # noqa: F401
from support.runtimes import ROOT
from torch2tfl import ConversionError, Quantization
from torch2tfl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WIDTH = 256
WEIGHTS = 4 * WIDTH * WIDTH


class Remember(nn.Module):
    def __init__(self, layer, memory):
        super().__init__()
        self.layer = layer
        self.register_buffer("memory", memory)

    def forward(self, x):
        y = self.layer(x)
        self.memory.mul_(0.5).add_(y)
        return y


class Recall(nn.Module):
    def __init__(self, layer, memory):
        super().__init__()
        self.shared = layer
        self.register_buffer("past", memory)

    def forward(self, query):
        return {"answer": self.shared(query + self.past).relu()}


def pair(memory=None):
    layer, first = nn.Linear(WIDTH, WIDTH), torch.zeros(4, WIDTH)
    modules = {"remember": Remember(layer, first), "recall": Recall(layer, first if memory is None else memory)}
    return modules, {key: export(module, (sample(),)) for key, module in modules.items()}


def sample():
    return torch.randn(4, WIDTH)


def data():
    return {"remember": [20 * sample() for _ in range(8)], "recall": [sample() for _ in range(8)]}


def test_weights_are_stored_once_and_state_is_shared():
    modules, programs = pair()
    torch2tfl.convert(programs).save("both.tflite")
    assert WEIGHTS < Path("both.tflite").stat().st_size < 1.1 * WEIGHTS
    assert not modules["remember"].memory.any()
    model = torch2tfl.load("both.tflite")
    for key in ("recall", "remember", "remember", "recall", "remember", "recall"):
        x = sample()
        torch.testing.assert_close(model.signatures[key](x), modules[key](x), atol=1e-4, rtol=1e-4)


def test_a_signature_called_late_does_not_reset_the_state():
    modules, programs = pair()
    model, x = torch2tfl.convert(programs), sample()
    for key in ("remember", "recall"):
        torch.testing.assert_close(model.signatures[key](x), modules[key](x), atol=1e-4, rtol=1e-4)


def test_buffers_with_one_name_but_their_own_memory_stay_apart():
    modules = {key: Remember(nn.Linear(WIDTH, WIDTH), torch.zeros(4, WIDTH)) for key in "ab"}
    for module in modules.values():
        module.register_forward_hook(lambda module, args, y: y + module.memory)
    model = torch2tfl.convert({key: export(module, (sample(),)) for key, module in modules.items()})
    for key in "abab":
        x = sample()
        torch.testing.assert_close(model.signatures[key](x), modules[key](x), atol=1e-4, rtol=1e-4)


def test_verify_notices_state_that_the_file_does_not_hand_on():
    torch.manual_seed(1)
    apart = torch2tfl.convert(pair(torch.zeros(4, WIDTH))[1])
    torch.manual_seed(1)
    report = torch2tfl.verify(pair()[1], apart)
    assert {output.name: output.status for output in report.outputs} == {
        "remember.output": "match",
        "recall.answer": "mismatch",
    }


def test_verify_takes_some_of_the_signatures():
    _, programs = pair()
    report = torch2tfl.verify({"recall": programs["recall"]}, torch2tfl.convert(programs, verify=False))
    assert report and report.notices == ["Signature remember was not run."]


@pytest.mark.parametrize(
    ("mode", "calibrated", "share"),
    [("fp16", False, 0.6), ("dynamic-int8", False, 0.35), ("dynamic-int4", True, 0.25), ("int8", True, 0.37)],
)
def test_quantized_weights_are_stored_once(mode, calibrated, share):
    modules, programs = pair()
    model = torch2tfl.convert(programs, quantize=mode, calibration=data() if calibrated else None)
    assert len(bytes(model)) < share * WEIGHTS
    # The state is much larger than the query, so calibration must have seen it.
    x, query = 20 * sample(), sample()
    model.signatures["remember"](x), modules["remember"](x)
    got, want = model.signatures["recall"](query)["answer"], modules["recall"](query)["answer"]
    assert (got - want).norm() < 0.2 * want.norm()


@pytest.mark.parametrize("mode", [None, "dynamic-int8"])
@pytest.mark.parametrize(
    "around",
    [
        lambda layer: nn.Sequential(layer, nn.BatchNorm1d(WIDTH, eps=0.5)),
        lambda layer: nn.Sequential(nn.BatchNorm1d(WIDTH, eps=0.5), layer),
        lambda layer: nn.Sequential(nn.LayerNorm(WIDTH), layer),
    ],
)
def test_a_layer_with_other_neighbours_in_each_signature_is_stored_once(around, mode):
    layer, x = nn.Linear(WIDTH, WIDTH), sample()
    modules = {"bare": nn.Sequential(nn.Tanh(), layer), "flanked": around(layer).eval()}
    model = torch2tfl.convert({key: export(module, (x,)) for key, module in modules.items()}, quantize=mode)
    assert len(bytes(model)) < (0.35 if mode else 1.1) * WEIGHTS
    for key, module in modules.items():
        assert (model.signatures[key](x) - module(x)).norm() < (0.02 if mode else 1e-5) * module(x).norm()


def test_a_pattern_may_match_in_one_signature_only():
    layers = {"first": nn.Linear(WIDTH, WIDTH), "second": nn.Linear(WIDTH, WIDTH)}
    programs = {key: export(nn.Sequential(OrderedDict({key: x})), (sample(),)) for key, x in layers.items()}
    model = torch2tfl.convert(programs, quantize=Quantization("dynamic-int8", layers={"second": "float"}))
    assert 1.25 * WEIGHTS < len(bytes(model)) < 1.35 * WEIGHTS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda programs: {"source": {}}, "empty"),
        (lambda programs: {"source": {"a": nn.ReLU()}}, "not an ExportedProgram"),
        (lambda programs: {"source": {"": programs["recall"]}}, "cannot name a signature"),
        (lambda programs: {"args": (sample(),)}, "Give no others"),
        (lambda programs: {"quantize": "int8", "calibration": [sample()]}, "samples for each of remember, recall"),
        (lambda programs: {"quantize": Quantization("int8", min_snr=20), "calibration": data()}, "follow state"),
    ],
)
def test_refusals(change, message):
    _, programs = pair()
    with pytest.raises(ConversionError, match=message):
        torch2tfl.convert(**{"source": programs} | change(programs))


def test_state_that_overlaps_another_signatures_tensor_is_refused():
    layer, memory = nn.Linear(WIDTH, WIDTH), torch.zeros(4, WIDTH)
    modules = {"remember": Remember(layer, memory), "recall": Recall(layer, memory[1])}
    with pytest.raises(ConversionError, match="shares memory with past of recall"):
        torch2tfl.convert({key: export(module, (sample(),)) for key, module in modules.items()})


def command(*words):
    result = CliRunner().invoke(main, [*map(str, words), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_calibration_files_for_each_signature():
    net = write("""
        def get_model():
            layer = nn.Linear(8, 8)
            return {f"rows{n}": torch.export.export(layer, (torch.randn(n, 8),)) for n in (2, 3)}
    """)
    Path("data").mkdir()
    for rows in (2, 3):
        np.savez(f"data/rows{rows}.npz", input=np.random.default_rng(0).normal(size=(10, rows, 8)).astype("f"))
    result = command("convert", net, "out.tflite", "--quantize", "int8", "--calibration", "data")
    assert [output["name"] for output in result["verification"]["outputs"]] == ["rows2.output", "rows3.output"]
    assert command("verify", net, "out.tflite", "--calibration", "data")["ok"]


def test_the_encoder_decoder_example_generates_what_transformers_does():
    sizes = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None, initializer_factor=3.0)
    t5 = transformers.T5ForConditionalGeneration(config).eval()
    t5.save_pretrained("t5")
    example = ROOT / "models" / "encoder_decoder.py"
    assert command("convert", example, "t5.tflite", "--model-arg", "name=t5")["ok"]
    model = torch2tfl.load("t5.tflite")
    for length in (20, 64):
        text, mask = torch.randint(96, (1, 64)), (torch.arange(64) < length).long()[None]
        want = t5.generate(
            text, attention_mask=mask, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
        )
        model.signatures["encode"](text, mask)
        for token, logits in zip(want.sequences[0], want.logits, strict=False):
            got = model.signatures["decode"](token.view(1, 1))["logits"][0]
            torch.testing.assert_close(got, logits, atol=1e-3 * float(logits.std()), rtol=1e-3)


LAYERS = """
import collections.abc, torch

class Layers(torch.nn.ModuleDict, collections.abc.Mapping):
    __hash__, __eq__ = object.__hash__, object.__eq__

    def forward(self, x):
        return self["only"](x)

def get_model():
    return Layers({"only": torch.nn.Linear(3, 2)})
"""


def test_a_module_that_is_a_mapping_too_is_one_model():
    Path("layers.py").write_text(LAYERS)
    result = CliRunner().invoke(main, ["convert", "layers.py", "out.tflite", "--input", "1,3"])
    assert result.exit_code == 0, result.output
    assert list(torch2tfl.load("out.tflite").signatures) == ["serving_default"]
