"""`check`: all that stands in the way, at once."""

import json
import os

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import torch2tfl
from support.model_files import NET, folder, write  # noqa: F401
from torch2tfl import ConversionError
from torch2tfl.cli import main

TROUBLED = """
class Head(nn.Module):
    def forward(self, x):
        return torch.linalg.eig(x)[0].real

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = Head()

    def forward(self, x):
        best = x + torch.rand(3, 5)
        return self.head(best @ best.T) + torch.rand(3)

def get_model():
    return Net(), torch.randn(3, 5)
"""


def check(*words):
    return CliRunner().invoke(main, ["check", *words])


def test_a_model_that_converts():
    result = check(write(NET), "--input", "2,3")
    notice = "The model has random weights (fc.weight, fc.bias). Give --weights."
    assert (result.exit_code, result.stdout) == (0, f"Nothing stands in the way.\n\n{notice}\n")
    assert os.listdir() == ["net.py"]


def test_the_target_is_checked_before_and_after_an_operator_that_does_not_convert():
    result = check(write(TROUBLED), "--target", "micro", "--json")
    found = {(p["operator"], p["module"], p["file"], p["line"]) for p in json.loads(result.stdout)["problems"]}
    assert result.exit_code == 1
    assert found == {
        ("aten.linalg_eig", "head", "net.py", 6),
        *(("aten.rand", "", "net.py", line) for line in (14, 15)),
    }
    text = check("net.py", "--target", "micro").stdout
    assert "cannot be converted" in text and "TFLite Micro rejects" in text and "best = x + torch.rand(3, 5)" in text


def test_a_failed_export_is_a_finding():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else None

    findings = torch2tfl.check(Branching(), torch.randn(3))
    assert not findings and "x.sum() > 0" in findings.problems[0].code and "both ways" in str(findings)


def test_a_quantization_that_cannot_be_done_is_a_finding():
    findings = torch2tfl.check(nn.Linear(3, 3), torch.randn(3), quantize="int8")
    assert not findings and "needs calibration data" in findings.problems[0].hint


def test_convert_refuses_what_check_finds():
    result = CliRunner().invoke(
        main,
        ["convert", write(TROUBLED.replace("self.head(best @ best.T)", "best.T")), "out.tflite", "--target", "micro"],
    )
    assert result.exit_code == 1 and "cannot run on TFLite Micro" in result.stderr and "net.py:14" in result.stderr
    assert os.listdir() == ["net.py"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "npu"}, "not a target"),
        ({"min_runtime": "2.9"}, "from 2.14"),
        ({"min_runtime": 2.14}, "as a string"),
        ({"min_runtime": "2.14", "target": "micro"}, "does not apply"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ConversionError, match=message):
        torch2tfl.check(nn.ReLU(), torch.randn(3), **options)
