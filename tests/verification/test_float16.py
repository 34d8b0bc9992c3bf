"""Files that permit float16 arithmetic. This machine may ignore the permission, and verification must not."""

import contextlib
import json
import warnings

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import torch2tfl
from support.converting import Apply, Function, snr
from support.float16 import HALF, in_float16
from support.made_files import read
from support.random_layers import random_layer
from support.runtimes import ROOT
from torch2tfl import ConversionError, Quantization
from torch2tfl.cli import main
from torch2tfl.targets import Target
from torch2tfl.tasks.suppression import Candidates, selected


class Between(nn.Module):
    """A sound layer on either side of the one at fault."""

    def __init__(self, middle, width=16):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(16, width), middle, nn.LazyLinear(4)
        self(torch.randn(1, 16))
        self.eval()

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class Overflowing(nn.Module):
    def forward(self, x):
        return (x * 1000).pow(3).abs().log()


class Vanishing(nn.Module):
    def forward(self, x):
        return ((x * 1e-3).square() * 1e3).tanh() * 1e3


class Stalling(nn.Module):
    """Each term is under half a step of the running total, once that has 2048 of them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weights", 1 + torch.rand(4, 8192) / 4)

    def forward(self, x):
        return nn.functional.linear(x.sigmoid(), self.weights)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("total", torch.zeros(2, 64))

    def forward(self, x):
        return self.total.add_(self.layer(x)) * 2


@pytest.mark.parametrize("mode", ["fp16", "dynamic-int8", "dynamic-int4"])
def test_the_file_has_the_permission_and_is_judged_by_it(mode):
    layer, x = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True).eval(), torch.randn(1, 6, 64)
    model = torch2tfl.convert(layer, x, quantize=Quantization(mode, fp16_arithmetic=True))
    assert bytes(read(bytes(model)).metadata["reduced_precision_support"]) == b"fp16accfp16"
    assert "Judged in float16 arithmetic" in model.summary


def test_other_files_have_no_permission():
    model = torch2tfl.convert(nn.Linear(64, 64).eval(), torch.randn(1, 64), quantize="fp16", verify=False)
    assert "reduced_precision_support" not in read(bytes(model)).metadata


@pytest.mark.filterwarnings("ignore:On XNNPACK")
@pytest.mark.parametrize(
    ("middle", "width", "line"),
    [(Overflowing, 16, "pow(3)"), (Vanishing, 16, "square()"), (Stalling, 8192, "x.sigmoid(), self.weights")],
)
def test_what_goes_wrong_only_in_float16_is_refused_with_its_line(middle, width, line):
    module, x = Between(middle(), width), torch.randn(4, 16)
    assert snr(torch2tfl.convert(module, x, quantize=HALF, verify=False)(x), module(x)) > 25
    with pytest.raises(ConversionError, match="leave out --fp16-arithmetic") as refusal:
        torch2tfl.convert(module, x, quantize=HALF)
    assert line in str(refusal.value.report.divergence)


def test_verify_and_inspect_read_the_permission_from_the_file(tmp_path):
    module, x, path = Between(Overflowing()), torch.randn(4, 16), tmp_path / "m.tflite"
    with pytest.warns(UserWarning, match=r"(?s)pow\(3\).*exceed 65504"):
        torch2tfl.convert(module, x, quantize=HALF, verify=False).save(path)
    report = torch2tfl.verify(module, path, x)
    assert not report and report.fp16_arithmetic and "pow(3)" in str(report)
    assert "permits float16 arithmetic" in CliRunner().invoke(main, ["inspect", str(path)]).stdout


def test_large_whole_numbers_in_floats_get_a_warning():
    class Positions(nn.Module):
        def forward(self, row):
            return torch.where(row > 0, row.log().int(), 0), (row.floor() * 100 + 1).int()

    module = Positions().eval()
    small, large = ((torch.arange(10.0) + start,) for start in (0, 50))
    with pytest.warns(UserWarning, match=r"(?s)row\.floor\(\).*Floats above 2048 become integers"):
        model = torch2tfl.convert(module, large, quantize=HALF, verify=False)
    assert not torch.equal(in_float16(model, large)[0][1], module(*large)[1])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "On XNNPACK")
        model = torch2tfl.convert(module, small, quantize=HALF, verify=False)
    assert torch.equal(in_float16(model, small)[0][1], module(*small)[1])


def test_the_flag_alone_implies_fp16(tmp_path):
    words = "convert", ROOT / "models/cnn.py", tmp_path / "m.tflite", "--fp16-arithmetic", "--json"
    document = json.loads(CliRunner().invoke(main, list(map(str, words))).stdout)
    assert document["quantization"]["mode"] == "fp16" and document["verification"]["fp16_arithmetic"]
    assert 40 < document["verification"]["outputs"][0]["snr_db"] < 75


@pytest.mark.parametrize("scale", [0, 3e-3, 1, 5000])
@pytest.mark.parametrize("target", ["cpu", "old"])
def test_norms_survive_large_small_and_empty_rows(scale, target):
    norms = nn.LayerNorm(64, 1e-12), nn.RMSNorm(64, 1e-5), nn.functional.normalize
    module, x = Apply(lambda x: [norm(x) for norm in norms]).eval(), torch.randn(4, 64).sign() + torch.rand(4, 64) / 2
    x[1:] *= scale
    oldest = "2.14" if target == "old" else None
    model = torch2tfl.convert(module, x, quantize=HALF, min_runtime=oldest, verify=False)
    assert min(map(snr, in_float16(model, [x])[0], module(x))) > 50


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_masks_survive(target):
    class Masked(nn.Module):
        def forward(self, scores, keep):
            return (scores + (1 - keep) * -1e9).softmax(-1)

    inputs = torch.randn(3, 8), torch.tensor([[1.0] * 8, [1] * 3 + [0] * 5, [0] * 8])
    model = torch2tfl.convert(Masked().eval(), inputs, quantize=HALF, target=target, verify=False)
    assert snr(in_float16(model, inputs)[0][0], Masked()(*inputs)) > 55


def test_an_operator_that_xnnpack_leaves_keeps_float32():
    module, x = Apply(lambda x: (x.cumsum(0), x.abs())).eval(), torch.full((4,), 70000.0)
    with pytest.warns(UserWarning, match="65504"):
        total, size = in_float16(torch2tfl.convert(module, x, quantize=HALF, verify=False), [x])[0]
    assert torch.equal(total, x.cumsum(0)) and size.isinf().all()


@pytest.mark.parametrize("seed", range(28))
def test_the_kernels_compute_what_the_layers_do(seed):
    module, inputs = random_layer(seed)
    model = torch2tfl.convert(module, inputs, quantize=HALF, verify=False)
    assert 45 < snr(in_float16(model, inputs)[0][0], module(*inputs)) < 100


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_loops_branches_and_dynamic_sizes():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(8, 8)

        def forward(self, x):
            y = self.gru(x)[0]
            return y[y[:, 0] > 9], torch.cond(x[0, 0] > 0, torch.sin, torch.cos, (y,))

    shapes = ({0: torch.export.Dim("steps", max=64)},)
    model = torch2tfl.convert(Recurrent().eval(), torch.randn(5, 8), quantize=HALF, dynamic_shapes=shapes)
    assert "Judged in float16 arithmetic" in model.summary


def test_state_is_carried_but_not_beside_dynamic_layers():
    module, x = Running().eval(), torch.randn(2, 64)
    with pytest.raises(ConversionError, match=r"(?s)self.layer\(x\).*Use the mode fp16"):
        torch2tfl.convert(module, x, quantize=Quantization("dynamic-int8", fp16_arithmetic=True))
    results = in_float16(torch2tfl.convert(module, x, quantize=HALF), [x], [x])
    assert all(50 < snr(got, module(x)) < 70 for (got,) in results)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_product_with_a_constant_loads_or_is_refused(target):
    table = torch.randn(3, 40, 40)
    module, x = Apply(lambda x: x @ table).eval(), torch.randn(3, 2, 40)
    with pytest.raises(ConversionError, match="cannot load") if target == "gpu" else contextlib.nullcontext():
        assert snr(in_float16(torch2tfl.convert(module, x, quantize=HALF, target=target), [x])[0][0], module(x)) > 50


def test_a_file_that_would_not_load_in_float16_fails_verification(monkeypatch):
    monkeypatch.setattr("torch2tfl.targets.float16.target.TARGET", Target())
    table = torch.randn(3, 4, 4)
    with pytest.raises(ConversionError, match="cannot load a product"):
        torch2tfl.convert(Apply(lambda x: x @ table).eval(), torch.randn(3, 2, 4), quantize=HALF)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scaled_sum_is_right_and_would_be_refused_if_xnnpack_misread_it(monkeypatch, dynamic):
    module, x = Apply(lambda x: (x.sum(1) * 0.3, 7 / x.abs().sum(1, True), x.argmax(1))).eval(), torch.randn(6, 40)
    shapes = ({1: torch.export.Dim("n", max=64)},) if dynamic else None
    torch2tfl.convert(module, x, quantize=HALF, dynamic_shapes=shapes)
    monkeypatch.setattr("torch2tfl.targets.float16.target.TARGET", Target())
    with pytest.raises(ConversionError, match="fault is in XNNPACK, and shows only"):
        torch2tfl.convert(module, x, quantize=HALF, dynamic_shapes=shapes)


def test_small_boxes_of_a_late_class_are_suppressed():
    def detect(boxes, scores, classes):
        return selected(Candidates(boxes, scores, classes), 3, 0.5).scores

    boxes = torch.tensor([[0.5, 0.5, 0.51, 0.51], [0.501, 0.5, 0.511, 0.51], [0.512, 0.5, 0.522, 0.51]])
    inputs = boxes, torch.tensor([0.75, 0.5, 0.25]), torch.full((3,), 79.0)
    model = torch2tfl.convert(Function(detect).eval(), inputs, quantize=HALF, verify=False)
    assert in_float16(model, inputs)[0][0].tolist() == detect(*inputs).tolist() == [0.75, 0.25, 0]


def test_a_budget_that_float16_misses_is_named():
    layer, samples = nn.Linear(1024, 16).eval(), [torch.randn(4, 1024) for _ in range(8)]
    asked = Quantization("fp16", min_snr=65, fp16_arithmetic=True)
    with pytest.warns(UserWarning, match="budget of 65 dB was met in float32"):
        torch2tfl.convert(layer, samples[0], quantize=asked, calibration=samples)


def test_what_has_no_float16_arithmetic_is_refused():
    for mode, layers in (("int8", {}), ("int16x8", {}), ("fp16", {"head": "int8"})):
        with pytest.raises(ConversionError, match="is for float activations"):
            Quantization(mode, layers=layers, fp16_arithmetic=True)
    with pytest.raises(ConversionError, match="TFLite Micro has no fp16 arithmetic"):
        torch2tfl.convert(nn.ReLU(), torch.randn(2), quantize=HALF, target="micro")
    result = CliRunner().invoke(main, ["convert", "hf:any", "m.litertlm", "--fp16-arithmetic"])
    assert result.exit_code == 2 and "language model" in result.output
