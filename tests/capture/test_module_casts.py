"""Layers that forward moves or casts."""

import copy

import pytest
import torch
from torch import nn

import torch2tfl
from support.converting import lively


class Casting(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        self.layer = self.layer.to(x.device).float()
        result = self.layer(x)
        return result[0] if isinstance(result, tuple) else result


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("make", [lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), lambda: nn.GRU(4, 4)])
def test_a_layer_is_cast_in_forward(make, dtype):
    module, x = lively(Casting(make())).to(dtype), torch.randn(3, 4)
    model = torch2tfl.convert(module, (x,))
    assert {parameter.dtype for parameter in module.parameters()} == {dtype}
    torch.testing.assert_close(model(x), copy.deepcopy(module)(x))
