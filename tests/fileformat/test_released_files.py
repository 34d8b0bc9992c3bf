"""Old files still open. In `released/`, `record-1` is `Tally`, `record-2` `Blur`, and `task-1` `Channels`."""

import math

import pytest
import torch
from PIL import Image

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


class Channels(torch.nn.Module):
    def forward(self, image):
        return image.mean((2, 3))


def test_version_1_of_the_task_record(tmp_path):
    model = torch2tfl.load(ROOT / "tests" / "released" / "task-1.tflite")
    assert torch2tfl.verify(Channels(), model, torch.zeros(1, 3, 4, 4))
    Image.new("RGB", (9, 7), "lime").save(tmp_path / "lime.png")
    best = model.run(tmp_path / "lime.png")["classes"][0]
    assert (best["label"], best["score"]) == ("green", pytest.approx(math.e / (math.e + 2), abs=1e-4))
