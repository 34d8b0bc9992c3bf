"""Exposing images as NHWC."""

import json

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.export import Dim

import torch2tfl
from support.converting import operators, runner
from support.model_files import folder, write  # noqa: F401
from torch2tfl import ConversionError, Quantization
from torch2tfl.cli import main

X = torch.randn(2, 3, 8, 10, generator=torch.Generator().manual_seed(0))


def cnn(*head):
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1), *head)


class Masked(nn.Module):
    def forward(self, image, mask, ids):
        return {"kept": image * mask, "sums": image.sum((2, 3)), "ids": ids + 1}


@pytest.mark.parametrize("head", [(), (nn.AdaptiveAvgPool2d(1), nn.Flatten()), (nn.Flatten(), nn.Linear(48, 5))])
def test_a_plain_cnn_has_no_transpose(head):
    module = cnn(*head).eval()
    model = torch2tfl.convert(module, X, channels_last=True)
    assert "TRANSPOSE" not in operators(bytes(model))
    (got,), want = runner(bytes(model))(X.permute(0, 2, 3, 1)), module(X)
    torch.testing.assert_close(got, want.permute(0, 2, 3, 1) if want.ndim == 4 else want, atol=1e-5, rtol=1e-4)


def test_calls_and_verify_follow_a_saved_file():
    module, x = cnn().eval(), torch.randn(1, 3, 12, 7)
    shapes = ({0: Dim("batch"), 2: Dim("height", min=6), 3: Dim("width", min=6)},)
    torch2tfl.convert(module, X, dynamic_shapes=shapes, channels_last=True).save("cnn.tflite")
    model = torch2tfl.load("cnn.tflite")
    assert model.signatures["serving_default"].inputs[0].shape == ("batch", "height", "width", 3)
    torch.testing.assert_close(model(x), module(x), atol=1e-5, rtol=1e-4)
    assert torch2tfl.verify(module, "cnn.tflite") and not torch2tfl.verify(cnn().eval(), "cnn.tflite", X)
    with pytest.raises(ConversionError, match="as the module does"):
        model(x.permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("choice", "moved"), [(True, {"image", "kept"}), ("image", {"image"}), (["mask", "ids"], {"mask", "ids"})]
)
def test_which_are_moved(choice, moved):
    args = X, X > 0, torch.ones(2, 3, 8, 10, dtype=torch.long)
    signature = torch2tfl.convert(Masked(), args, channels_last=choice).signatures["serving_default"]
    assert {spec.name for spec in signature.inputs + signature.outputs if spec.shape == (2, 8, 10, 3)} == moved


@pytest.mark.parametrize("quantize", [Quantization("int8", boundary="uint8"), Quantization("int8", min_snr=25)])
def test_calibration_data_is_as_the_module_takes_it(quantize):
    module, samples = cnn().eval(), [torch.randn_like(X) for _ in range(8)]
    model = torch2tfl.convert(module, X, quantize=quantize, calibration=samples, channels_last=True)
    assert (model(samples[0]) - module(samples[0])).norm() < 0.05 * module(samples[0]).norm()
    assert "TRANSPOSE" not in operators(bytes(model))


@pytest.mark.parametrize(
    ("x", "choice", "message"),
    [(X[0], True, "no effect"), (X, ["imgae"], "'imgae' is no input .* input, output"), (X, 1, "True, or names")],
)
def test_refusals(x, choice, message):
    with pytest.raises(ConversionError, match=message):
        torch2tfl.convert(nn.ReLU(), x, channels_last=choice)


def test_the_flag():
    net = write("def get_model(): return nn.Conv2d(3, 4, 3), torch.randn(1, 3, 8, 8)")
    result = json.loads(CliRunner().invoke(main, ["convert", net, "out.tflite", "--channels-last", "--json"]).stdout)
    assert result["signatures"]["serving_default"]["outputs"][0]["shape"] == [1, 6, 6, 4]
    assert CliRunner().invoke(main, ["verify", net, "out.tflite"]).exit_code == 0


@pytest.mark.parametrize("channels", [1, 3])
def test_every_other_axis_dynamic(channels):
    conv, sizes = nn.Conv2d(channels, 4, 3, padding=1), ({0: Dim("b"), 2: Dim("h"), 3: Dim("w")},)
    model = torch2tfl.convert(conv, torch.randn(2, channels, 8, 8), dynamic_shapes=sizes, channels_last=True)
    x = torch.randn(3, channels, 9, 11)
    torch.testing.assert_close(model(x), conv(x))
    assert "TRANSPOSE" not in operators(bytes(model))
