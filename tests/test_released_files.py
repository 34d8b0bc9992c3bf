"""Files that earlier releases wrote still open. `released/record-1.tflite` is `Tally`, with version 1 of the record."""

from pathlib import Path

import pytest
import torch

import torch2tfl


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, extra):
        self.total.add_(x.sum(0))
        return {"total": self.total * 1, "pair": (x * extra["scale"], x.argmax(1))}


def test_version_1_of_the_record():
    model, module = torch2tfl.load(Path(__file__).parent / "released" / "record-1.tflite"), Tally()
    assert torch2tfl.verify(module, model)
    for rows in (2, 5):
        x, extra = torch.randn(rows, 3), {"scale": torch.randn(3)}
        torch.testing.assert_close(model(x, extra), module(x, extra))
    with pytest.raises(torch2tfl.ConversionError, match="rows is from 1 to 8"):
        model(torch.randn(9, 3), extra)
