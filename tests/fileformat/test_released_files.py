"""Files that earlier releases wrote still open. In `released/`, `record-1` is `Tally` and `record-2` is `Blur`."""

import pytest
import torch

import torch2tfl
from support.runtimes import ROOT


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, extra):
        self.total.add_(x.sum(0))
        return {"total": self.total * 1, "pair": (x * extra["scale"], x.argmax(1))}


def test_version_1_of_the_record():
    model, module = torch2tfl.load(ROOT / "tests" / "released" / "record-1.tflite"), Tally()
    assert torch2tfl.verify(module, model)
    for rows in (2, 5):
        x, extra = torch.randn(rows, 3), {"scale": torch.randn(3)}
        torch.testing.assert_close(model(x, extra), module(x, extra))
    with pytest.raises(torch2tfl.ConversionError, match="rows is from 1 to 8"):
        model(torch.randn(9, 3), extra)


class Blur(torch.nn.Module):
    def forward(self, image):
        return torch.nn.functional.avg_pool2d(image, 2)


def test_version_2_of_the_record():
    model = torch2tfl.load(ROOT / "tests" / "released" / "record-2.tflite")
    assert torch2tfl.verify(Blur(), model)
    assert model.signatures["serving_default"].inputs[0].shape == ("batch", 4, 6, 3)
    image = torch.randn(3, 3, 4, 6)
    torch.testing.assert_close(model(image), Blur()(image))
