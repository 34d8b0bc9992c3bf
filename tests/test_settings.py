"""The caller's autocast, inference mode, default dtype and default device."""

import contextlib

import pytest
import torch
from torch import nn

import torch2tfl
from support.converting import Function


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "meta": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("quantize", [None, "dynamic-int8", "int8"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_the_callers_settings_do_not_change_the_file(setting, quantize):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Upsample(scale_factor=1.7), nn.Flatten(), nn.Linear(800, 4)
    module, (x, *data) = nn.Sequential(*layers), torch.randn(5, 1, 3, 8, 8)
    options = {"quantize": quantize, "calibration": data if quantize == "int8" else None}
    with SETTINGS[setting]():
        content = bytes(torch2tfl.convert(module, x, **options))
    assert content == bytes(torch2tfl.convert(module, x, **options))


@pytest.mark.filterwarnings("ignore:The model uses float64")
def test_the_model_keeps_the_default_dtype():
    with default_dtype(torch.float64):
        x, mix = torch.randn(2, 3), torch.randn(3, 3)
        model = torch2tfl.convert(Function(lambda x: x @ (mix @ torch.eye(3)) @ torch.ones(3, 3)), x)
        torch.testing.assert_close(model(x), (x @ mix @ torch.ones(3, 3)).float())
