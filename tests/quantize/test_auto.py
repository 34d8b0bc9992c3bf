"""The mode "auto" takes the fastest file that does its job."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

import torch2tfl
from support.converting import operators, snr, tensor_types
from support.language_models import tiny, tokenizer
from support.model_files import NET, folder, write  # noqa: F401
from support.pictures import converted, picture
from torch2tfl import ConversionError, Quantization
from torch2tfl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Kotlin")

PICTURES = [Image.fromarray(picture(seed)) for seed in range(24)]


@pytest.fixture(autouse=True)
def capabilities(monkeypatch):
    """Those of a phone, whatever runs the tests."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
    return (found := {"dot": True})


def convolutions(*channels, size=3):
    layers = [nn.Conv2d(a, b, size, bias=False) for a, b in itertools.pairwise(channels)]
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1].eval().requires_grad_(False)


def dense(*widths):
    layers = [nn.Linear(a, b, bias=False) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1].eval().requires_grad_(False)


def auto(module, data, target="cpu", min_runtime=None, **options):
    quantize = Quantization("auto", **options)
    return torch2tfl.convert(
        module, data[0], quantize=quantize, calibration=data, target=target, min_runtime=min_runtime
    )


def layers_of(model):
    """The types of each layer's input and weights."""
    pairs = zip(operators(bytes(model)), tensor_types(bytes(model)), strict=True)
    return [tuple(types[:2]) for name, types in pairs if name in ("CONV_2D", "FULLY_CONNECTED")]


def images(channels, count=8):
    return list(torch.randn(count, 1, channels, 16, 16))


INTEGER, DYNAMIC, FLOAT = ("INT8", "INT8"), ("FLOAT32", "INT8"), ("FLOAT32", "FLOAT32")


def test_a_first_layer_that_is_faster_in_float_stays_so():
    module, data, (unseen,) = convolutions(1, 32, 32, 32), images(1), images(1, 1)
    model = auto(module, data)
    assert layers_of(model) == [FLOAT, INTEGER, INTEGER] and snr(model(unseen), module(unseen)) > 20
    assert "auto chose int8: the fastest that keeps 20 dB" in model.summary and "that is faster" in model.summary
    assert bytes(auto(module, data)) == bytes(model)
    assert layers_of(auto(module, data, layers={"0": "int8", "4": "float"})) == [INTEGER, INTEGER, FLOAT]


def test_only_the_harmful_layer_is_raised():
    """One scale cannot hold the glare, and the norm makes every place count alike."""
    norm = nn.LocalResponseNorm(63, alpha=1, beta=0.5, k=1e-6)
    module = nn.Sequential(convolutions(32, 32, size=1), norm, convolutions(32, 32, 32, 32)).eval()
    *data, unseen = images(32, 9)
    for x in (*data, unseen):
        x[..., 0, 0] *= 300
    model = auto(module, data, min_snr=25)
    assert layers_of(model) == [FLOAT, INTEGER, INTEGER, INTEGER] and snr(model(unseen), module(unseen)) > 25


@pytest.mark.parametrize(("least", "weights"), [(10, "INT4"), (35, "INT8"), (60, "FLOAT16"), (100, "FLOAT32")])
def test_a_higher_budget_takes_wider_weights(least, weights):
    module, (*data, unseen) = dense(128, 9000), torch.randn(9, 1, 128)
    model = auto(module, data, min_snr=least)
    stored = {kind for types in tensor_types(bytes(model)) for kind in types} - {"INT32"}
    assert stored == {weights, "FLOAT32"} and snr(model(unseen), module(unseen)) > least


@pytest.mark.filterwarnings("ignore:In float16")
@pytest.mark.parametrize(("options", "mode"), [({}, "float"), ({"fp16_arithmetic": True}, "fp16")])
def test_a_file_with_every_layer_raised_is_not_named_after_a_narrow_mode(options, mode):
    model = auto(dense(32, 64, 16), list(torch.randn(8, 1, 32)), min_snr=100, **options)
    assert layers_of(model) == [FLOAT, FLOAT] and f"auto chose {mode}:" in model.summary


def test_a_machine_without_dot_products_chooses_for_itself_and_says_so(capabilities):
    module, data = convolutions(32, 32, 32, 32), images(32)
    capabilities.clear()
    model = auto(module, data)
    assert INTEGER not in layers_of(model) and "--quantize int8 --min-snr 20 should be faster" in model.summary


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({"target": "gpu"}, "fp16"),
        ({"target": "micro"}, "int8"),
        ({"target": "micro", "min_snr": 42, "integer_only": True}, "int16x8"),
        ({"target": "micro", "min_snr": 80}, "float"),
        ({"boundary": "int16"}, "int16x8"),
        ({"min_runtime": "2.14", "min_snr": 5}, "int8"),
    ],
    ids=str,
)
def test_the_candidates_suit_the_target(options, mode):
    module, (*data, unseen) = convolutions(16, 32, 16), images(16, 9)
    model = auto(module, data, **options)
    assert f"auto chose {mode}:" in model.summary and "int4" not in model.summary
    assert snr(model(unseen), module(unseen)) > options.get("min_snr", 20)


def test_float16_arithmetic_rules_out_integer_activations(capabilities):
    module, data, quantize = convolutions(64, 64), images(64), Quantization("auto", fp16_arithmetic=True)
    capabilities.clear()
    model = torch2tfl.convert(module, data[0], quantize=quantize, calibration=data, verify=False)
    assert layers_of(model) == [DYNAMIC] and "on a CPU with 8-bit" in model.summary and " int8" not in model.summary


def test_a_budget_that_nothing_meets_is_refused():
    with pytest.raises(ConversionError, match=r"90 dB cannot be met: the best is .* in int16x8"):
        auto(dense(16, 16), list(torch.randn(8, 4, 16)), min_snr=90, integer_only=True)


@pytest.mark.parametrize(
    ("module", "target", "mode"),
    [
        (dense(16, 64), "cpu", "dynamic-int8"),
        (convolutions(16, 16), "cpu", "fp16"),
        (dense(16, 64), "gpu", "fp16"),
        (dense(16, 64), "micro", "float"),
    ],
)
def test_without_data_it_takes_the_safe_choice(module, target, mode):
    (x,) = images(16, 1)
    model = torch2tfl.convert(module, x, quantize="auto", target=target)
    assert f"auto took {mode}, the safe choice, as there is no calibration data" in model.summary
    assert bytes(model) == bytes(
        torch2tfl.convert(module, x, quantize=None if mode == "float" else mode, target=target)
    )


@pytest.mark.parametrize("options", [{"min_snr": 20}, {"integer_only": True}, {"boundary": "uint8"}], ids=str)
def test_some_options_need_data(options):
    with pytest.raises(ConversionError, match="needs calibration data") as refusal:
        torch2tfl.convert(dense(16, 16), torch.randn(1, 16), quantize=Quantization("auto", **options))
    assert "dynamic-int8" not in str(refusal.value)


@pytest.mark.parametrize(("target", "is_offered"), [("cpu", True), ("micro", False)])
def test_a_mode_without_data_is_offered_only_where_it_runs(target, is_offered):
    with pytest.raises(ConversionError, match="needs calibration data") as refusal:
        torch2tfl.convert(dense(16, 16), torch.randn(1, 16), quantize="int8", target=target)
    assert ("dynamic-int8 needs none" in str(refusal.value)) == is_offered


@pytest.mark.parametrize(
    ("options", "cause"), [({"integer_only": True}, "integer-only"), ({"boundary": "int8"}, "a boundary of int8")]
)
def test_what_rules_out_float16_arithmetic_is_named(options, cause):
    with pytest.raises(ConversionError, match=f"which {cause} rules out"):
        Quantization("auto", fp16_arithmetic=True, **options)


class Colours(nn.Module):
    """Its class is a picture's strongest channel. A large offset on the way leaves 8 bits no steps for that."""

    def __init__(self, offset):
        super().__init__()
        self.body, self.offset = convolutions(3, 32, 32, 3, size=1), offset
        for layer in self.body[::2]:
            nn.init.dirac_(layer.weight)

    def forward(self, x):
        colours = self.body(x + 3).mean((2, 3))
        return 8 * ((colours + self.offset).abs() - self.offset)


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_task_judges_by_its_answers(offset):
    model = converted(Colours(offset).eval(), quantize="auto", calibration=PICTURES, target="micro")
    assert "chose int8: the fastest that does its job by the task's measure, on 6 samples" in model.summary
    assert "Same top class: 1.000" in model.summary and ("much harm" in model.summary) == bool(offset)


def test_too_few_answers_do_not_judge():
    summary = converted(
        Colours(0).eval(), quantize="auto", calibration=PICTURES[:8], target="gpu", verify=False
    ).summary
    assert "keeps 20 dB" in summary and "too few or too alike" in summary


def test_a_language_model_takes_the_safe_choice_with_its_budget():
    task, text = torch2tfl.Task("text-generation", processor=tokenizer(), context=32), ["the cat sat on a hat."] * 200
    quantize = Quantization("auto", min_snr=15)
    summary = torch2tfl.convert(tiny(num_hidden_layers=1), task=task, quantize=quantize, calibration=text).summary
    assert "auto took dynamic-int8, the safe choice" in summary and "error budget met" in summary
    with pytest.raises(ConversionError, match="only its weights"):
        torch2tfl.convert(tiny(), task=task, quantize=Quantization("auto", integer_only=True))


def test_the_command_line():
    def run(*words):
        result = CliRunner().invoke(main, [*words, "--quantize", "auto"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    net = write(NET, "def get_model(): return Net(), (torch.randn(2, 3),)")
    np.savez("x.npz", x=torch.randn(32, 3).numpy())
    assert "the safe choice" in run("check", net)
    document = json.loads(run("convert", net, "out.tflite", "--calibration", "x.npz", "--json", "--report", "p.html"))
    found = document["quantization"]["auto"]
    (chosen,) = (one for one in found["candidates"] if one["verdict"] == "chosen")
    assert chosen["mode"] == document["quantization"]["mode"] and chosen["bytes"] == document["bytes"]
    assert chosen["ms"] > 0 and chosen["snr_db"] >= 20 and len(found["candidates"]) == 5
    assert found["reason"] in Path("p.html").read_text("utf-8")


def test_the_float_candidate_is_optimised_for_speed_if_that_is_asked():
    module, samples = convolutions(128, 128), list(torch.randn(4, 1, 128, 26, 26))
    options = {"quantize": Quantization("auto", min_snr=90), "calibration": samples, "optimize": "speed"}
    with pytest.warns(UserWarning, match="speed added"):
        model = torch2tfl.convert(module, (samples[0],), **options)
    assert operators(bytes(model)).count("CONV_2D") > 1
    assert snr(model(samples[1]), module(samples[1])) > 90
