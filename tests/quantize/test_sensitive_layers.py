"""In a dynamic mode, data finds the few layers that must stay precise."""

import pytest
import torch
from torch import nn

import torch2tfl
from support.converting import snr
from torch2tfl import Quantization

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Net(nn.Module):
    """Its first layer has one scale for a whole picture, and the norm makes every place count alike."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(8, 64, 3, bias=False), nn.LayerNorm(64)
        self.body = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))

    def forward(self, x):
        return self.body(self.norm(self.stem(x).movedim(1, -1)))


def pictures(count, glare):
    data = torch.randn(count, 1, 8, 10, 10)
    data[..., 0, 0] *= glare
    return list(data)


def test_the_sensitive_layer_is_found():
    module, data, (unseen,) = Net().eval().requires_grad_(False), pictures(8, 200), pictures(1, 200)
    model = torch2tfl.convert(module, data[0], quantize="dynamic-int8", calibration=data)
    assert "rounding there does much harm:\n  1 CONV_2D\n  in stem" in model.summary
    assert snr(model(unseen), module(unseen)) > 30 and len(bytes(model)) < 90_000

    pinned = Quantization("dynamic-int8", layers={"stem": "dynamic-int8"})
    model = torch2tfl.convert(module, data[0], quantize=pinned, calibration=data, verify=False)
    assert snr(model(unseen), module(unseen)) < 15


def test_a_sound_file_is_left_alone():
    data = pictures(8, 1)
    assert "harm" not in torch2tfl.convert(Net().eval(), data[0], quantize="dynamic-int8", calibration=data).summary
