"""Models that torch.ao has quantized, against the quantized module itself."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx

import torch2tfl
from support.converting import RESOLVERS, inputs_of, lively, operators, runner, snr, tensor_types
from torch2tfl import ConversionError

pytestmark = pytest.mark.filterwarnings("ignore")
LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
IMAGE = (2, 4, 8, 8)


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture(autouse=True)
def same_engine():
    engine = torch.backends.quantized.engine
    yield
    torch.backends.quantized.engine = engine


def samples(*shape):
    return [torch.randn(shape) for _ in range(4)]


def calibrated(module, data):
    with torch.no_grad():
        for x in data:
            module(x)
    return module


def static(module, data, engine="x86", qconfig=None):
    torch.backends.quantized.engine = engine
    module = ao.QuantWrapper(lively(module)).eval()
    module.qconfig = qconfig or ao.get_default_qconfig(engine)
    return ao.convert(calibrated(ao.prepare(module), data))


def converted(module, data, least=28, **options):
    """The file's bytes, once they agree with the module, which is left as it was."""
    before = [dict(vars(one)) | dict(one._buffers) for one in module.modules()]
    content = bytes(torch2tfl.convert(module, (data[0],), **options))
    for one, was in zip(module.modules(), before, strict=True):
        now = dict(vars(one)) | dict(one._buffers)
        assert now.keys() == was.keys() and all(now[name] is was[name] for name in was)
    for label, resolver in RESOLVERS.items():
        for x in data:
            want = module(x)
            assert snr(runner(content, resolver)(x)[0], want.dequantize()) > least, label
    return content


def layer_types(content, subgraph=0):
    pairs = zip(operators(content, subgraph), tensor_types(content, subgraph), strict=True)
    return {tuple(types[2:0:-1] if name == "TRANSPOSE_CONV" else types[:2]) for name, types in pairs if name in LAYERS}


def assert_all_integer(content):
    assert layer_types(content) == {("INT8", "INT8")}
    assert operators(content).count("DEQUANTIZE") == 1, operators(content)


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


def after_conv(function, **parts):
    return Net(lambda net, x: function(net, net.conv(x)), conv=conv(), f=FloatFunctional(), **parts)


def fused(*layers):
    return ao.fuse_modules(lively(nn.Sequential(*layers)), [str(i) for i in range(len(layers))])


INTEGER = {
    "conv, norm and relu": lambda: fused(conv(), nn.BatchNorm2d(4), nn.ReLU()),
    "depthwise": lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=4),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), fused(nn.Conv1d(4, 6, 3, 2, 2, dilation=2), nn.ReLU())),
    "linear and relu": lambda: fused(nn.Linear(8, 16), nn.ReLU()),
    "pools": lambda: nn.Sequential(conv(), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)),
    "in place": lambda: nn.Sequential(conv(), nn.ReLU(True), conv(), nn.ReLU6(True), nn.Dropout(), conv()),
    "hard functions": lambda: nn.Sequential(conv(), nn.Hardswish(), conv(), nn.Hardsigmoid(True)),
    "curves": lambda: nn.Sequential(conv(), nn.LeakyReLU(0.2), nn.ELU(), nn.Tanh(), nn.Sigmoid()),
    "add": lambda: after_conv(lambda net, x: net.f.add_relu(x, net.other(x)), other=conv()),
    "mul": lambda: after_conv(lambda net, x: net.f.mul(x, x.mean((2, 3), keepdim=True).sigmoid())),
    "cat": lambda: after_conv(lambda net, x: net.f.cat([x.chunk(2, 1)[1], net.other(x)], 1), other=conv()),
    "numbers": lambda: after_conv(lambda net, x: net.f.mul_scalar(net.f.add_scalar(x, 3.0), -0.5)),
    "resize": lambda: after_conv(lambda net, x: F.interpolate(x, scale_factor=2).transpose(1, 2).contiguous()),
}


@pytest.mark.parametrize("name", INTEGER)
def test_static_operators_become_integer_kernels(name):
    data = samples(*IMAGE)
    assert_all_integer(converted(static(INTEGER[name](), data), data))


@pytest.mark.parametrize("engine", ["fbgemm", "qnnpack"])
def test_the_scales_are_the_models_own(engine):
    data = samples(*IMAGE)
    module = static(nn.Sequential(conv(), nn.Flatten(), nn.Linear(256, 8)), data, engine)
    content = converted(module, data, quantize=torch2tfl.Quantization("int8", integer_only=True))
    found = [tensors for name, tensors in zip(operators(content), inputs_of(content), strict=True) if name in LAYERS]
    for (x, filter, _), layer, before in zip(found, module.module[::2], (module.quant, module.module[0]), strict=True):
        weight = layer.weight()
        scales = weight.q_per_channel_scales() if engine == "fbgemm" else torch.tensor(weight.q_scale())
        assert torch.allclose(torch.tensor(filter.Quantization().ScaleAsNumpy()), scales.float(), 1e-6, 0)
        assert x.Quantization().Scale(0) == pytest.approx(float(before.scale))
        assert x.Quantization().ZeroPoint(0) == int(before.zero_point) - 128


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.ConvTranspose2d(4, 6, 3, 2, 1, 1)],
        lambda: [nn.Flatten(2), nn.ConvTranspose1d(4, 6, 4, 2, 1)],
    ],
)
def test_transposed_convolutions(layers):
    data = samples(*IMAGE)
    assert_all_integer(converted(static(nn.Sequential(*layers()), data, "qnnpack"), data))


def test_operators_without_an_integer_kernel_round_as_the_model_does():
    norms = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.LayerNorm(8), nn.PReLU()
    data = samples(*IMAGE)
    converted(static(nn.Sequential(conv(), *norms), data, "qnnpack"), data, 25)


def residual():
    def forward(net, x):
        y = F.relu(net.norm(net.conv(x))) + x
        y = torch.cat([y, F.hardswish(net.other(y))], 1)
        return net.head(F.adaptive_avg_pool2d(y, 2).flatten(1))

    return lively(Net(forward, conv=conv(), norm=nn.BatchNorm2d(4), other=conv(), head=nn.Linear(32, 16)))


@pytest.mark.parametrize("training", [False, True])
def test_fx_with_a_dynamic_batch(training):
    data = samples(*IMAGE)
    if training:
        module = quantize_fx.prepare_qat_fx(residual().train(), ao.get_default_qat_qconfig_mapping("x86"), (data[0],))
    else:
        module = quantize_fx.prepare_fx(residual(), ao.get_default_qconfig_mapping("x86"), (data[0],))
    module = quantize_fx.convert_fx(calibrated(module, data).eval())
    assert_all_integer(converted(module, data, 24))
    converted(module, [*data, torch.randn(3, 4, 8, 8)], 24, dynamic_shapes=({0: torch.export.Dim("batch")},))


@pytest.mark.parametrize(("engine", "version"), [("x86", 0), ("x86", 1), ("qnnpack", 1)])
def test_a_model_that_is_only_prepared_for_training(engine, version):
    data = samples(*IMAGE)
    mapping = ao.get_default_qat_qconfig_mapping(engine, version)
    module = quantize_fx.prepare_qat_fx(residual().train(), mapping, (data[0],))
    with pytest.raises(ConversionError, match="has seen no data"):
        torch2tfl.convert(module, (data[0],))
    calibrated(module, data).eval()
    state = copy.deepcopy(module.state_dict())
    assert any("observers are on" in notice for notice in torch2tfl.check(module, (data[0],)).notices)
    torch2tfl.convert(module, (data[0],))
    assert all(torch.equal(x, state[name]) for name, x in module.state_dict().items())
    assert_all_integer(converted(module.apply(ao.disable_observer), data, 24))


def test_a_quantized_result_becomes_floats():
    data = samples(*IMAGE)
    module = static(conv(), data)
    converted(nn.Sequential(module.quant, module.module), data)


DYNAMIC = {
    "linear": lambda: nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)),
    "lstm": lambda: Net(lambda net, x: net.rnn(x)[0], rnn=nn.LSTM(16, 16, 2, batch_first=True, bidirectional=True)),
    "gru": lambda: Net(lambda net, x: net.rnn(x.flatten(0, 1)[:, None])[0], rnn=nn.GRU(16, 16)),
    "cells": lambda: Net(lambda net, x: net.b(net.a(x[0])[0]), a=nn.LSTMCell(16, 16), b=nn.GRUCell(16, 16)),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_layers_keep_8_bit_weights(name):
    content = converted(ao.quantize_dynamic(lively(DYNAMIC[name]())), samples(2, 5, 16))
    assert layer_types(content) == {("FLOAT32", "INT8")}


@pytest.mark.parametrize("name", ["linear", "lstm"])
def test_dynamic_float16(name):
    content = converted(ao.quantize_dynamic(lively(DYNAMIC[name]()), dtype=torch.float16), samples(2, 5, 16), 90)
    assert ["FLOAT16"] in tensor_types(content)


@pytest.mark.parametrize("qconfig", [ao.float_qparams_weight_only_qconfig, ao.float_qparams_weight_only_qconfig_4bit])
def test_embeddings_stay_small(qconfig):
    def forward(net, ids):
        return net.words(ids).sum(1) + net.bags(ids.flatten(), torch.tensor([0, 2]))

    module = Net(forward, words=nn.Embedding(500, 64), bags=nn.EmbeddingBag(500, 64, mode="sum")).eval()
    module = ao.quantize_dynamic(module, {nn.Embedding: qconfig, nn.EmbeddingBag: ao.float_qparams_weight_only_qconfig})
    module.words.dtype = qconfig.weight().dtype  # `from_float` forgets it
    assert len(converted(module, [torch.randint(500, (2, 3)) for _ in range(3)], 60)) < 100_000


def test_another_mode_is_refused():
    with pytest.raises(ConversionError, match="already quantized to dynamic-int8"):
        torch2tfl.convert(ao.quantize_dynamic(DYNAMIC["linear"]()), (torch.randn(2, 16),), quantize="fp16")


def test_the_mark_allows_for_the_models_own_rounding_and_still_tells_other_weights():
    def deep():
        layers = [nn.Linear(256, 256) for _ in range(16)]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.14)
        return ao.quantize_dynamic(nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh()))))

    module, x = deep(), torch.randn(64, 256)
    model = torch2tfl.convert(module, (x,))
    assert 4 < snr(model(x), module(x)) < 10
    assert not torch2tfl.verify(deep(), model, (x,))


@pytest.mark.parametrize("traced", [False, True])
def test_torchscript_of_a_quantized_model(traced):
    data = samples(*IMAGE)
    module = static(nn.Sequential(conv(), nn.Hardswish(), nn.Flatten(), nn.Linear(256, 8)), data)
    model = torch2tfl.convert(torch.jit.trace(module, data[0]) if traced else torch.jit.script(module), (data[0],))
    assert_all_integer(bytes(model))
    assert snr(model(data[1]), module(data[1])) > 28
