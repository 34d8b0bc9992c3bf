"""Files in the aarch64 runtime under qemu, against eager PyTorch and against this machine: `make test-arm`."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import torch2tfl
from support.arm import CORES, arm_interpreter
from support.converting import Apply, Function, assert_same, lively, operators, runner, snr
from support.float16 import HALF, in_float16
from support.random_layers import random_layer
from torch2tfl import Quantization

pytestmark = [pytest.mark.skipif("not config.getoption('arm')", reason="run `make test-arm`")]

# Each with the least ratio to PyTorch, in dB.
MODES = {
    "float": (None, 100),
    "fp16": ("fp16", 55),
    "dynamic-int8": ("dynamic-int8", 30),
    "dynamic-int4": ("dynamic-int4", 14),
    "int8": ("int8", 20),
    "int16x8": ("int16x8", 30),
}
PERMITTED = {"fp16": 45, "dynamic-int8": 30, "dynamic-int4": 14}


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    return functools.cache(lambda core: arm_interpreter(core, tmp_path_factory.mktemp(core)))


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(32, 32, 5, 1, 2, groups=32), nn.Hardswish(), nn.Conv2d(32, 32, 1))
        self.up = nn.Sequential(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.SiLU(), nn.Conv2d(16, 16, 3, 1, 2, 2, 2))
        self.head = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(64, 32))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.up(x + self.block(x)))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 64)
        self.layer = nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)

    def forward(self, ids):
        return self.layer(self.embedding(ids), src_key_padding_mask=ids < 10)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("memory", torch.zeros(2, 64))

    def forward(self, x):
        self.memory.copy_((self.layer(x) + self.memory / 2).tanh())
        return self.memory + x / 4


def tokens(length):
    return torch.randint(50, (2, length)).index_fill(1, torch.tensor(0), 20)


# Each with its calls, and its dynamic sizes.
MODELS = {
    "cnn": lambda: (Cnn(), [torch.randn(1, 3, 16, 16)] * 2, None),
    "transformer": lambda: (Transformer(), [tokens(12), tokens(12)], None),
    "lstm": lambda: (Lstm(), [torch.randn(1, 20, 32) for _ in range(2)], None),
    "dynamic": lambda: (Transformer(), [tokens(n) for n in (12, 1, 31)], ({1: Dim("length", max=64)},)),
    "state": lambda: (Streaming(), [torch.randn(2, 64) for _ in range(3)], None),
}


def converted(name, quantize):
    """The file, its calls and PyTorch's results."""
    module, inputs, shapes = MODELS[name]()
    calls, eager = [(x,) for x in inputs], copy.deepcopy(lively(module))
    options = {"quantize": quantize, "dynamic_shapes": shapes, "verify": False}
    model = torch2tfl.convert(module, calls[0], calibration=calls * 4 if quantize else None, **options)
    return model, calls, [[eager(*call)] for call in calls]


def worst(got, want):
    ratios = [snr(x, y) for x, y in zip(tree_leaves(got), tree_leaves(want), strict=True)]
    return -math.inf if any(map(math.isnan, ratios)) else min(ratios)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MODELS)
def test_each_core_is_as_near_to_pytorch_as_this_machine(on, name, mode):
    quantize, least = MODES[mode]
    model, calls, want = converted(name, quantize)
    here = runner(bytes(model))
    least = max(least, min(worst([here(*call) for call in calls], want) - 3, 100))
    ratios = {core: worst(on(core)(model, calls), want) for core in CORES}
    if mode in ("float", "int8", "int16x8"):
        ratios["without XNNPACK"] = worst(on("a76")(model, calls, xnnpack=False), want)
    assert min(ratios.values()) > least, ratios


@pytest.mark.parametrize(
    ("name", "mode"), [(name, mode) for name in MODELS for mode in PERMITTED if name != "state" or mode == "fp16"]
)
def test_float16_arithmetic_is_as_verification_computes_it(on, name, mode):
    model, calls, want = converted(name, Quantization(mode, fp16_arithmetic=True))
    ratios = {core: worst(on(core)(model, calls), want) for core in CORES}
    verified = worst(in_float16(model, *calls), want)
    assert min(ratios.values()) > max(PERMITTED[mode], verified - 4), ratios
    if mode == "fp16":
        assert max(ratios["a76"], ratios["a710"]) < min(verified + 8, ratios["a53"] - 3)  # which has no float16


@pytest.mark.parametrize("seed", range(40))
def test_random_layers_in_float16(on, seed):
    module, inputs = random_layer(seed)
    model = torch2tfl.convert(module, inputs, quantize=HALF, verify=False)
    assert worst(in_float16(model, inputs), on("a76")(model, [inputs])) > 50


HAZARDS = {
    "overflow": lambda: (lambda x: (x * 100).square(), torch.randn(64) * 10),
    "a long sum": lambda: (functools.partial(F.linear, weight=torch.rand(8, 8192)), torch.rand(2, 8192)),
    "a long product": lambda: (lambda x: x @ x.mT, torch.rand(2, 4, 8192)),
    "a long softmax": lambda: (lambda x: x.softmax(-1), torch.randn(2, 30000) / 10),
    "small numbers": lambda: (lambda x: x.tanh(), torch.randn(64) * 1e-4),
    "small terms": lambda: (functools.partial(F.linear, weight=torch.randn(8, 64) / 100), torch.randn(8, 64) / 100),
    "a large angle": lambda: (torch.sin, torch.arange(1700.0, 2000)),
}


@pytest.mark.filterwarnings("ignore:On XNNPACK")
@pytest.mark.parametrize("name", HAZARDS)
def test_what_arm_gets_wrong_in_float16_fails_verification(on, name):
    function, x = HAZARDS[name]()
    module = Apply(function).eval()
    model = torch2tfl.convert(module, x, quantize=HALF, verify=False)
    assert worst(on("a76")(model, [[x]]), function(x)) < 21
    assert not torch2tfl.verify(module, model, x, trials=0)


@pytest.mark.parametrize("scale", [0, 3e-3, 5000])
def test_norms_survive_float16(on, scale):
    x = torch.randn(4, 64).sign() + torch.rand(4, 64) / 2
    x[1:] *= scale
    norm = nn.LayerNorm(64, 1e-12).eval()
    assert worst(on("a76")(torch2tfl.convert(norm, x, quantize=HALF), [[x]]), norm(x)) > 50


@pytest.mark.parametrize("norm", [nn.LayerNorm(384), nn.GroupNorm(2, 4), Apply(lambda x: x * (x * x).mean(-1, True))])
def test_layers_after_a_norm_stay_in_float16(on, norm):
    """Summed in float32, this layer would have 69 dB."""
    module, x = nn.Sequential(norm, nn.Linear(384, 64)).eval(), torch.randn(1, 4, 2, 384)
    assert 45 < worst(on("a76")(torch2tfl.convert(module, x, quantize=HALF), [[x]]), module(x)) < 55


def test_a_scaled_sum_in_float16(on):
    module, x = Apply(lambda x: [x.sum(1) * 0.3, x.sum(0) / 7, 7 / x.abs().sum()]).eval(), torch.randn(6, 40)
    assert worst(on("a76")(torch2tfl.convert(module, x, quantize=HALF), [[x]]), module(x)) > 55


def test_dynamic_layers_still_corrupt_state_in_float16(on, monkeypatch):
    """The reason for a refusal, which can go when this fails."""
    monkeypatch.setattr("torch2tfl.targets.float16.limits._is_dynamic", lambda operator: False)
    model, calls, want = converted("state", Quantization("dynamic-int8", fp16_arithmetic=True))
    assert worst(on("a76")(model, calls), want) < 10


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_convolutions_that_are_rewritten_for_speed(on):
    layer, x = nn.Conv2d(128, 128, 3, padding=1).eval(), torch.randn(1, 128, 16, 16)
    model = torch2tfl.convert(layer, x, optimize="speed", verify=False)
    assert "DEPTHWISE_CONV_2D" in operators(bytes(model))
    assert all(worst(on(core)(model, [[x]]), layer(x)) > 90 for core in CORES)


OPERATORS = {
    "functions": lambda x: [x.exp(), x.tanh(), x.sigmoid(), x.sin(), x.cos(), x.erf(), F.gelu(x), F.elu(x)],
    "roots": lambda x: [x.abs().log(), x.abs().sqrt(), x.abs().rsqrt(), 1 / x, x.abs() ** 1.5],
    "rounding": lambda x: [((x * 2).round() / 2).round(), x.floor(), x.ceil(), (x * 9).int(), x % 0.7, x // 0.7],
    "integers": lambda x: [(i := (x * 99).int()) // 7, i % -7, i & 21, i >> 2, i.to(torch.int8), i.to(torch.uint8)],
    "reductions": lambda x: [x.sum(1), x.mean((2, 3)), x.amax(3), x.var(2), x.cumsum(3), x.log_softmax(1)],
    "order": lambda x: [x.argmax(3), x.argmin(1), *x.topk(3), *x.sort(2), x.round().argmax(3)],
    "resizing": lambda x: [F.interpolate(x, (13, 29), mode=mode) for mode in ("nearest", "bilinear", "bicubic")],
    "spectrum": lambda x: [torch.fft.rfft(x).abs(), torch.fft.rfft(x, 16).real],
}


@pytest.mark.parametrize("xnnpack", [True, False])
@pytest.mark.parametrize("name", OPERATORS)
def test_operators(on, name, xnnpack):
    x = torch.randn(2, 5, 7, 19) * 3
    model = torch2tfl.convert(Function(OPERATORS[name]).eval(), x, verify=False)
    assert_same(on("a76")(model, [[x]], xnnpack)[0], OPERATORS[name](x))
