"""Parts of unlike range, at an output or an input, survive quantization or are refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2tfl
from support.converting import operators, snr, tensor_types
from torch2tfl import ConversionError, Quantization

pytestmark = pytest.mark.filterwarnings("error:On .* signal-to-noise")


class Head(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.body, self.join = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 1)), join

    def forward(self, x):
        y = self.body(x).flatten(2)
        return self.join(y[:, :4].sigmoid() * 640, (4 * y[:, 4:] - 2).sigmoid())


def written(boxes, scores):
    result = boxes.new_zeros(1, 8, boxes.shape[2])
    result[:, :4], result[:, 4:] = boxes, scores
    return result


def interleaved(boxes, scores):
    result = boxes.new_zeros(1, 8, boxes.shape[2])
    result[:, ::2], result[:, 1::2] = boxes, scores
    return result


# How the parts are joined, and how the scores are found again.
JOINS = {
    "cat": (lambda a, b: torch.cat([a, b], 1), lambda y: y[:, 4:]),
    "cat and transpose": (lambda a, b: torch.cat([a, b], 1).mT, lambda y: y[..., 4:]),
    "one score": (lambda a, b: torch.cat([a, b[:, :1]], 1), lambda y: y[:, 4:]),
    "scaled scores": (lambda a, b: torch.cat([a, 0.9 * b], 1), lambda y: y[:, 4:]),
    "small probabilities": (lambda a, b: torch.cat([a / 640, b / 300], 1), lambda y: 300 * y[:, 4:]),
    "stack": (lambda a, b: torch.stack([a, b]), lambda y: y[1]),
    "flat": (lambda a, b: torch.cat([a.flatten(), b.flatten()]), lambda y: y[400:]),
    "flat, from 0 up": (
        lambda a, b: torch.cat([(a.flatten() * torch.linspace(0, 1, 400)), b.flatten()])[None],
        lambda y: y[:, 400:],
    ),
    "slices": (written, lambda y: y[:, 4:]),
    "strided slices": (interleaved, lambda y: y[:, 1::2]),
    "padded sum": (lambda a, b: F.pad(a, (0, 0, 0, 4)) + F.pad(b, (0, 0, 4, 0)), lambda y: y[:, 4:]),
    "joined and parted": (lambda a, b: torch.cat([a, b], 1).flip(2).split(4, 1), lambda y: y[1]),
}


def images(count=17):
    return [torch.randn(1, 3, 12, 12) for _ in range(count)]


@pytest.mark.parametrize("name", JOINS)
@pytest.mark.parametrize("target", ["cpu", "micro"])
def test_scores_beside_boxes(name, target):
    (join, scores), (x, *data) = JOINS[name], images()
    module = Head(join).eval()
    model = torch2tfl.convert(module, x, quantize="int8", calibration=data, target=target)
    assert (scores(model(x)) - scores(module(x))).abs().max() < 0.03
    layers = zip(operators(bytes(model)), tensor_types(bytes(model)), strict=True)
    assert {types[0] for name, types in layers if name == "CONV_2D"} == {"INT8"}


@pytest.mark.parametrize("settings", [{"boundary": "int8"}, {"integer_only": True}])
def test_one_integer_output_cannot_hold_both(settings):
    module, data = Head(JOINS["cat"][0]).eval(), images()
    with pytest.raises(ConversionError, match=r"at 4 to 7 of axis 1, .*separate outputs"):
        torch2tfl.convert(module, data[0], quantize=Quantization("int8", **settings), calibration=data)


def test_the_budget_holds_for_each_part():
    module, (x, *data) = Head(JOINS["cat"][0]).eval(), images(33)
    model = torch2tfl.convert(module, x, quantize=Quantization("int8", min_snr=40), calibration=data)
    got, want = model(x)[:, 4:], module(x)[:, 4:].detach()
    assert snr(got - want.mean(), want - want.mean()) > 38


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
@pytest.mark.parametrize(
    ("scale", "shift"),
    [
        ([500, 500, 500, 500, 1, 1], 0),
        ([1e-2, 1e-1, 1, 1e1, 1e2, 1e3], 0),
        ([1] * 6, [1000, 1000, 0, 0, 0, 0]),
        ([500, 500, 500, 1, 1, 1], [0, 0, 0, 290, 290, 290]),
    ],
)
def test_rows_of_one_layer(scale, shift, mode):
    module, data = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 6)), torch.randn(17, 8, 16)
    module[2].weight.data *= torch.tensor(scale)[:, None]
    module[2].bias.data = module[2].bias * torch.tensor(scale) + torch.tensor(shift)
    model = torch2tfl.convert(module, data[0], quantize=mode, calibration=data)
    got, want = model(data[0]), module(data[0]).detach()
    assert ((got - want).std(0) < 0.1 * want.std(0)).all()
    assert "FLOAT32" not in [
        tensor_types(bytes(model))[i][0] for i, name in enumerate(operators(bytes(model))) if name == "FULLY_CONNECTED"
    ]


SPREAD = torch.logspace(-2, 3, 64)


class Standardize(nn.Module):
    def forward(self, x):
        return (x - 10 * SPREAD) / SPREAD


def batch_norm():
    norm = nn.BatchNorm1d(64)
    norm.running_mean, norm.running_var = 10 * SPREAD, SPREAD**2
    return norm


@pytest.mark.parametrize("mode", ["fp16", "dynamic-int8", "int8"])
@pytest.mark.parametrize("first", [Standardize, batch_norm, None])
def test_raw_features_in_their_own_units(first, mode):
    module = nn.Sequential(*[first()] if first else [], nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16)).eval()
    data = (torch.randn(17, 8, 64) + 10 * bool(first)) * SPREAD
    if not first:  # training has made up for the units
        module[0].weight.data /= SPREAD
    model = torch2tfl.convert(module, data[0], quantize=mode, calibration=data[1:] if mode == "int8" else None)
    assert snr(model(data[0]), module(data[0])) > 24


def test_a_classifier_stays_integer():
    module, data = nn.Sequential(nn.Linear(16, 40), nn.Softmax(-1)), 6 * torch.randn(9, 4, 16)
    module[0].bias.data[20:] -= 30
    model = torch2tfl.convert(module, data[0], quantize="int8", calibration=data)
    assert operators(bytes(model)) == ["QUANTIZE", "FULLY_CONNECTED", "SOFTMAX", "DEQUANTIZE"]


def test_quiet_stretches_of_a_recording_survive():
    module = nn.Sequential(nn.Conv1d(1, 16, 10, 5, bias=False), nn.ReLU(), nn.Conv1d(16, 16, 3, 2, bias=False))
    x = torch.randn(1, 1, 4000) * torch.tensor([1, 1e-3]).repeat_interleave(2000)
    model = torch2tfl.convert(module, x, quantize="dynamic-int8")
    assert snr(model(x)[..., 210:], module(x)[..., 210:]) > 30


def test_one_score_beside_many_landmarks():
    module, data = nn.Linear(16, 64), torch.randn(16, 8, 16)
    module.weight.data[:63] *= 300
    model = torch2tfl.convert(module, data[0], quantize="int8", calibration=data)
    assert snr(model(data[0])[:, 63], module(data[0])[:, 63]) > 25


@pytest.mark.parametrize(("scale", "shift"), [(SPREAD, 0), (torch.ones(64), 500)])
@pytest.mark.parametrize("along_time", [False, True])
def test_a_norm_at_the_input(scale, shift, along_time):
    norm, data = nn.BatchNorm1d(64), torch.randn(16, 8, 64) * scale + shift
    norm.running_mean, norm.running_var = torch.zeros(64) + shift, scale**2
    module = nn.Sequential(norm, nn.Conv1d(64, 8, 3) if along_time else nn.Linear(64, 8)).eval()
    data = data.mT[:, None] if along_time else data
    model = torch2tfl.convert(module, data[0], quantize="int8", calibration=data)
    assert snr(model(data[0]), module(data[0])) > 25
