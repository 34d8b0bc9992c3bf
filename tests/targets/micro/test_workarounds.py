"""What CMSIS-NN and Xtensa get wrong: other files get a warning, and the target's are free of it and still right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2tfl
from support.converting import Function, operators, snr
from support.made_files import read
from support.micro_interpreter import run
from support.random_layers import random_layer
from torch2tfl.targets.micro.limits import MICRO


def unlike_rows(layer):
    layer.weight.data *= torch.logspace(0, -2, len(layer.weight))[:, None]
    layer.bias.data.zero_()
    return layer


def loud(layer):
    """Its sums need a 64-bit bias."""
    layer.weight.data = layer.weight.data.sign() / 30
    return layer


torch.manual_seed(0)
FIVE_AXES = (2, 3, 2, 4, 5)
CASES = {  # the module, its input's shape, the mode, and words of the warning
    "per-channel dense": (unlike_rows(nn.Linear(16, 6)), (2, 3, 16), "int8", "per-channel"),
    "16-bit dense": (unlike_rows(nn.Linear(16, 6)), (1, 16), "int16x8", "refuses them"),
    "16-bit dense of one row": (nn.Linear(16, 1), (40, 16), "int16x8", "bias as int64"),
    "minimum by channel": (Function(lambda x: x.minimum(x[..., :1, :1])), (2, 3, 4, 5), "int8", "broadcast"),
    "dense on five axes": (nn.Linear(5, 6), FIVE_AXES, None, "4 axes"),
    "transpose": (Function(lambda x: x.permute(4, 2, 0, 3, 1)), FIVE_AXES, "int8", "TRANSPOSE"),
    "padding": (Function(lambda x: F.pad(x.tanh(), [1, 0] * 5)), FIVE_AXES, "int8", "PAD"),
    "sum": (Function(lambda x: x + x[:, :1, :, :1]), FIVE_AXES, "int8", "ADD"),
    "maximum": (Function(lambda x: x.maximum(x[:, :1, :, :1])), FIVE_AXES, None, "MAXIMUM"),
    "product": (Function(lambda x: x @ x[:1, :, :1].mT), FIVE_AXES, None, "BATCH_MATMUL"),
    "groups": (nn.Conv2d(24, 36, 3, groups=12), (1, 24, 4, 4), "int16x8", "groups"),
    "strided tap": (nn.Conv2d(4, 6, 1, 2), (1, 4, 5, 5), "int8", "stride"),
    "small image": (nn.Conv2d(4, 6, 3, padding=1), (1, 4, 2, 2), "int8", "larger than"),
    "strided row": (nn.Conv1d(4, 6, 5, 2, 2), (1, 4, 11), "int8", "Helium"),
    "dilation": (loud(nn.Conv2d(64, 4, 3, dilation=2)), (1, 64, 7, 7), "int16x8", "dilation"),
    "transposed": (nn.ConvTranspose2d(4, 3, 4, 2, 1), (1, 4, 4, 4), "int8", "stride and padding"),
    "activation": (nn.Sequential(nn.ConvTranspose2d(4, 3, 3, 2), nn.ReLU()), (1, 4, 4, 4), "int16x8", "activation"),
}


def converted(module, args, mode, target):
    samples = [args, *(tuple(map(torch.randn_like, args)) for _ in range(3))]
    options = {"quantize": mode, "calibration": samples} if mode else {}
    return bytes(torch2tfl.convert(module.eval(), args, target=target, verify=False, **options))


def assert_clear_and_right(module, args, mode):
    content = converted(module, args, mode, "micro")
    file = read(content)
    assert not list(MICRO.warnings(file))
    ((got,),) = run(content, args, arena=MICRO.needs(file).arena_bytes)
    want = module(*args).detach()
    assert torch.allclose(got, want, atol=0.05) or snr(got, want) > 20
    return got, want


@pytest.mark.parametrize("name", CASES)
def test_it_is_warned_of_and_avoided(name):
    module, shape, mode, words = CASES[name]
    args = (torch.randn(shape),)
    assert any(words in finding.reason for finding in MICRO.warnings(read(converted(module, args, mode, "cpu"))))
    assert_clear_and_right(module, args, mode)


def test_a_faint_row_of_a_dense_layer_keeps_its_precision():
    got, want = assert_clear_and_right(unlike_rows(nn.Linear(64, 6)), (torch.randn(50, 64),), "int16x8")
    assert snr(got[:, -1], want[:, -1]) > 35


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
def test_rows_that_are_alike_share_a_scale(mode):
    module, args = nn.Linear(64, 6), (torch.randn(1, 64),)
    assert "FULLY_CONNECTED" in operators(converted(module, args, mode, "micro"))
    assert_clear_and_right(module, args, mode)


def test_random_layers(request):
    for seed in range(600 if request.config.getoption("exhaustive") else 20):
        assert_clear_and_right(*random_layer(seed), ("int8", "int16x8")[seed % 2])
