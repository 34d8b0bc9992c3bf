"""Layers inside IF, in every mode and on every target."""

import pytest
import torch
from torch import nn

import torch2tfl
from support import micro_interpreter
from support.converting import RESOLVERS, operators, runner, snr
from support.made_files import read

pytestmark = pytest.mark.filterwarnings("ignore")


class Routed(nn.Module):
    """The mean of the input chooses among three layers."""

    def __init__(self):
        super().__init__()
        self.stem, self.low, self.middle, self.high, self.head = (nn.Linear(64, 64) for _ in range(5))

    def forward(self, x):
        level = x.mean()

        def upper(y):
            return torch.cond(level > 1, lambda y: self.high(y) * 4, lambda y: self.middle(y).relu(), (y,))

        return self.head(torch.cond(level > -1, upper, lambda y: self.low(y).tanh(), (self.stem(x),)))


def around(*levels):
    return [torch.randn(4, 64) + level for _ in range(6) for level in levels]


def layer_weights(model):
    layers = (one for graph in read(model).subgraphs for one in graph.operators)
    return sorted(str(one.inputs[1].dtype) for one in layers if one.name in ("FULLY_CONNECTED", "CONV_2D"))


def assert_follows(model, module, inputs, least):
    for label, resolver in RESOLVERS.items():
        for x in inputs:
            assert snr(runner(bytes(model), resolver)(x)[0], module(x)) > least, label


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize(("mode", "least"), [("fp16", 55), ("dynamic-int8", 30), ("int8", 18)])
def test_every_way_is_quantized(mode, least, target):
    module, data = Routed().eval(), around(-2, 0, 2)
    model = torch2tfl.convert(
        module, data[0], quantize=mode, calibration=data * (mode == "int8") or None, target=target
    )
    assert ("IF" in operators(bytes(model))) == (target == "cpu")
    assert len(bytes(model)) < 5 * 64 * 64 * (2.8 if mode == "fp16" else 1.9)
    assert "one way" not in model.summary
    assert_follows(model, module, data[:3], least)


def test_integers_throughout_on_micro():
    module, data = Routed().eval(), around(-2, 0, 2)
    model = torch2tfl.convert(module, data[0], quantize="int8", calibration=data, target="micro")
    assert layer_weights(model) == ["int8"] * 5
    for x, (y,) in zip(data[:3], micro_interpreter.run(bytes(model), *([x] for x in data[:3])), strict=True):
        assert snr(y, module(x)) > 18


def test_a_way_that_calibration_never_takes_keeps_float_activations_and_is_named():
    module, data = Routed().eval(), around(0, 2)
    model = torch2tfl.convert(module, data[0], quantize="int8", calibration=data)
    assert_follows(model, module, [*data[:2], torch.randn(4, 64) * 0.3 - 1.2], 15)
    assert "never reaches there:\n  1 FULLY_CONNECTED\n  in low" in model.summary
    assert model.summary.partition("takes only one way")[2].count("test_layers_in_branches.py:") == 1
