"""Convolutions, norms, attention and recurrent layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch2tfl
from support.converting import Function, assert_converts, lively

ANY = Dim.DYNAMIC


CONVOLUTIONS = [
    {"kernel_size": 3},
    {"kernel_size": 3, "padding": 1, "stride": 2, "bias": False},
    {"kernel_size": 4, "padding": 1, "stride": 2},
    {"kernel_size": 2, "stride": 3},
    {"kernel_size": 3, "padding": 2, "dilation": 2, "groups": 2},
    {"kernel_size": 3, "padding": 1, "stride": 2, "groups": 4},
]


@pytest.mark.parametrize("options", CONVOLUTIONS, ids=str)
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_convolution(count, kind, options):
    layer = getattr(nn, f"{kind}{count}d")(4, 8, **options)
    assert "CONV_3D" not in assert_converts(layer, torch.randn(2, 4, *(7, 6, 5)[:count]))


@pytest.mark.parametrize("options", CONVOLUTIONS, ids=str)
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_convolution_of_any_size(kind, options):
    others = [(torch.randn(shape),) for shape in [(1, 4, 9, 12), (3, 4, 10, 7)]]
    assert_converts(kind(4, 8, **options), torch.randn(2, 4, 8, 8), also=others, dynamic=[{0: ANY, 2: ANY, 3: ANY}])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(3, 4, (2, 3), padding="same"), (1, 3, 5, 6)),
        (nn.Conv2d(3, 4, 3, padding=1, padding_mode="circular"), (3, 5, 6)),
        (nn.Conv3d(3, 4, 3, padding=1), (1, 3, 1, 5, 6)),
        (nn.ConvTranspose2d(3, 4, 3, 2, 1, output_padding=1), (1, 3, 5, 6)),
        (nn.ConvTranspose2d(3, 4, 3, 2, output_padding=1), (1, 3, 5, 6)),
        (nn.BatchNorm1d(3), (4, 3)),
        (nn.BatchNorm2d(3, track_running_stats=False), (2, 3, 4, 5)),
        (nn.InstanceNorm2d(3, affine=True), (2, 3, 4, 5)),
        (nn.InstanceNorm1d(3, track_running_stats=True), (2, 3, 4)),
        (nn.GroupNorm(2, 6), (2, 6, 4, 5)),
        (nn.LayerNorm((4, 5)), (2, 4, 5)),
        (nn.RMSNorm(5), (2, 4, 5)),
        (nn.PReLU(3), (2, 3, 4, 5)),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_layer(layer, shape):
    assert "CALL_ONCE" not in assert_converts(lively(layer), torch.randn(shape))


def test_convolution_with_a_computed_filter():
    assert_converts(F.conv2d, torch.randn(1, 3, 6, 6), torch.randn(4, 3, 3, 3), torch.randn(4))


NOTHING_IN_ROW_0 = torch.ones(5, 5).tril(-1) > 0


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {}),
        (None, {"is_causal": True, "scale": 0.3}),
        (NOTHING_IN_ROW_0, {}),
        (torch.zeros(5, 5).masked_fill(~NOTHING_IN_ROW_0, -torch.inf), {}),
        (torch.zeros(5, 5).masked_fill(~NOTHING_IN_ROW_0, torch.finfo(torch.float32).min), {}),
    ],
)
@pytest.mark.parametrize("heads", [4, 2, 1])
def test_attention(mask, options, heads):
    def attend(q, k, v, mask=None):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)

    q, k, v = (torch.randn(2, count, 5, 8) for count in (4, heads, heads))
    assert "BROADCAST_TO" not in assert_converts(attend, q, k, v, *([] if mask is None else [mask]))


RECURRENT = [
    lambda: nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True),
    lambda: nn.LSTM(3, 5, proj_size=2, bias=False),
    lambda: nn.GRU(3, 5, 2, bidirectional=True),
    lambda: nn.RNN(3, 5, nonlinearity="relu"),
    lambda: nn.RNN(3, 5, bidirectional=True),
]


@pytest.mark.parametrize("make", RECURRENT)
@pytest.mark.parametrize("length", [3, 20, 150])
def test_recurrent(make, length):
    layer = make()
    x = torch.randn((2, length, 3) if layer.batch_first else (length, 2, 3))
    assert ("WHILE" in assert_converts(layer, x)) == (length > 3)


@pytest.mark.parametrize("make", RECURRENT)
def test_recurrent_of_any_length_and_batch(make):
    others = [(torch.randn(shape),) for shape in [(1, 1, 3), (7, 3, 3), (64, 129, 3)]]
    assert "WHILE" in assert_converts(make(), torch.randn(4, 5, 3), also=others, dynamic=[{0: ANY, 1: ANY}])


def test_recurrent_with_given_state():
    assert_converts(nn.LSTM(3, 5), torch.randn(12, 2, 3), (torch.randn(1, 2, 5), torch.randn(1, 2, 5)))


def test_audio_stack_of_any_length():
    network = nn.Sequential(nn.Conv1d(3, 4, 3, 2), nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(1))
    others = [(torch.randn(1, 3, length),) for length in (7, 50)]
    assert_converts(network, torch.randn(2, 3, 21), also=others, dynamic=[{0: ANY, 2: ANY}])


def test_training_statistics_of_a_constant_leave_the_module_alone():
    module = Function(lambda x: x + F.batch_norm(module.table, module.mean, module.variance, training=True))
    for name, tensor in {"table": torch.randn(4, 3), "mean": torch.zeros(3), "variance": torch.ones(3)}.items():
        module.register_buffer(name, tensor)
    torch2tfl.convert(module, torch.ones(4, 3), verify=False)
    assert not module.mean.any()


@pytest.mark.filterwarnings("ignore:The model uses float64")
def test_rms_norm_keeps_the_epsilon_of_float64():
    assert_converts(lambda x: F.rms_norm(x.double(), [4]), torch.randn(3, 4) * 1e-4)


def test_layers_on_no_rows():
    conv = nn.Conv1d(3, 2, 3)

    def function(x):
        rest = x[1:, 0]
        return conv(x[1:]), rest.t() @ x[:-1, 1], rest.softmax(0), x[x[:, 0, 0] > 9].log_softmax(0)

    assert_converts(function, torch.randn(4, 3, 5), also=[(torch.randn(1, 3, 5),)], dynamic=[{0: ANY}])
