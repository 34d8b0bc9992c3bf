"""Integer-only files in Arm's Vela, which compiles what an Ethos-U can run into one custom operator."""

import subprocess

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import torch2tfl
from support.converting import Apply, lively
from support.made_files import read
from support.runtimes import ROOT, program
from torch2tfl import Quantization
from torch2tfl.cli import main

NPU = "CUSTOM:ethos-u"


def compiled(path, accelerator):
    """The operators of the file that Vela makes."""
    command = program("vela", "vela"), path, "--accelerator-config", accelerator, "--output-dir", path.parent
    subprocess.run(command, check=True, capture_output=True)
    return [operator.label for operator in read(path.with_stem(f"{path.stem}_vela").read_bytes()).operators()]


@pytest.mark.parametrize("name", ["keyword_spotter", "person_detector", "autoencoder"])
def test_the_example_models_run_wholly_on_the_npu(name, tmp_path):
    program("vela", "vela")  # before the conversion, in case it skips
    path, flags = tmp_path / "m.tflite", "--target micro --quantize int8 --integer-only --boundary int8 --no-verify"
    result = CliRunner().invoke(main, ["convert", str(ROOT / "models" / f"{name}.py"), str(path), *flags.split()])
    assert result.exit_code == 0, result.output
    assert compiled(path, "ethos-u55-128") == compiled(path, "ethos-u85-256") == [NPU]


def signal_net(*last):
    layers = nn.Conv1d(3, 16, 7, 2, 3), nn.BatchNorm1d(16), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(16, 8, 3, dilation=2)
    return nn.Sequential(*layers, nn.Hardswish(), nn.ConvTranspose1d(8, 4, 4, 2, 1), nn.Flatten(), *last)


@pytest.mark.parametrize(
    ("last", "boundary", "left"),
    [
        (Apply(lambda x: (x * (x.square().sum(1, True) + 1e-6).rsqrt()).softmax(1)), "int8", []),
        (nn.LogSoftmax(1), "int8", ["LOG_SOFTMAX"]),
        (nn.GELU(), "int8", ["CAST", "GATHER"]),
        (nn.Softmax(1), "float32", ["QUANTIZE", "DEQUANTIZE"]),
    ],
)
def test_what_is_left_to_the_cpu(last, boundary, left, tmp_path):
    samples, path = [torch.randn(1, 3, 64) for _ in range(4)], tmp_path / "m.tflite"
    options = {"target": "micro", "quantize": Quantization("int8", boundary=boundary, integer_only=True)}
    torch2tfl.convert(lively(signal_net(last)), samples[0], calibration=samples, verify=False, **options).save(path)
    assert [name for name in compiled(path, "ethos-u55-128") if name != NPU] == left
