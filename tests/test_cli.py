"""The commands, as a user runs them."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import torch2tfl
from support.model_files import NET, folder, write  # noqa: F401
from support.runtimes import ROOT
from torch2tfl.cli import main

# The encoder-decoder downloads its weights, and has a test of its own.
MODELS = sorted(path for path in (ROOT / "models").glob("*.py") if path.stem != "encoder_decoder")
EXAMPLE = "def get_model(): return Net(), (torch.randn(2, 3),)"


def run(*words, status=0):
    result = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert ("Traceback" in result.stderr) == (status != 0 and "--verbose" in words), result.stderr
    return result


def run_json(*words, status=0):
    document = json.loads(run(*words, "--json", status=status).stdout, parse_constant=pytest.fail)
    assert document["ok"] == (status == 0)
    return document


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.stem)
def test_the_example_models(model):
    assert "verified" in run("convert", model, "out.tflite").stdout
    assert "verified" in run("verify", model, "out.tflite").stdout


def test_summary():
    result = run("convert", write(NET, EXAMPLE), "out.tflite", "--verbose")
    for text in ("out.tflite", "kB", "float32", "[2, 3]", "[2, 4]", "max abs error", "seconds", "linear"):
        assert text in result.stdout
    assert result.stderr.startswith("notice: the model has random weights")
    assert sorted(os.listdir()) == ["net.py", "out.tflite"]


def test_json():
    document = run_json("convert", write(NET, EXAMPLE, "print('hello')"), "out.tflite", "--no-verify")
    assert (document["bytes"], document["verification"]) == (Path("out.tflite").stat().st_size, None)
    assert document["signatures"] == {
        "serving_default": {
            "inputs": [{"name": "x", "dtype": "float32", "shape": [2, 3]}],
            "outputs": [{"name": "output", "dtype": "float32", "shape": [2, 4]}],
        }
    }


def test_verify_takes_shapes_from_the_file_and_tells_other_weights():
    torch.save({"fc.weight": torch.ones(4, 3), "fc.bias": torch.arange(4.0)}, "w.pt")
    np.save("x.npy", np.ones((2, 3)))
    run("convert", write(NET), "out.tflite", "--input", "x.npy", "--weights", "w.pt")
    run("verify", "net.py", "out.tflite", "--weights", "w.pt", "--trials", 1, "--seed", 5)
    assert "does not match" in run("verify", "net.py", "out.tflite", status=1).stdout
    assert run_json("verify", "net.py", "out.tflite", status=1)["verification"]["outputs"][0]["max_abs_error"] > 0.01
    run("verify", "net.py", "out.tflite", "--atol", 100, "--rtol", 0)


def test_a_named_size_is_dynamic():
    run("convert", write(NET), "out.tflite", "--input", "x=batch,3", "--dim", "batch=1..8")
    assert torch2tfl.load("out.tflite")(torch.ones(7, 3)).shape == (7, 4)


def test_program():
    shapes = [{0: torch.export.Dim("n")}]
    torch.export.save(torch.export.export(torch.nn.Linear(3, 4), (torch.ones(2, 3),), dynamic_shapes=shapes), "p.pt2")
    run("convert", "p.pt2", "out.tflite")
    run("verify", "p.pt2", "out.tflite", "--input", "5,3")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("transmute", "No such command"),
        ("convert net.py", "Missing argument"),
        ("convert net.py out.tflite --quickly", "No such option"),
        ("convert net.py out.tflite", "no example input for x"),
        ("convert net.py out.tflite --rtol nan", "finite"),
        ("convert net.py out.tflite --trials 9 --no-verify", "no effect"),
        ("convert net.py out.tflite --weights absent.pt", "does not exist"),
        ("verify net.py absent.tflite", "does not exist"),
    ],
)
def test_wrong_usage(words, message):
    write(NET)
    assert message in run_json(*words.split(), status=2)["error"]["message"]
    assert run(*words.split(), status=2).stdout == ""


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("net.py", "would overwrite net.py"),
        ("weights", "would overwrite weights"),
        ("soft.tflite", "would overwrite net.py"),
        ("hard.tflite", "would overwrite x.npy"),
        ("neighbour.py", "like a model"),
        (".", "is a folder"),
        ("new/", "is a folder"),
        ("absent/out.tflite", "no folder"),
    ],
)
def test_a_bad_output_is_refused_before_the_model_runs(out, message):
    write("1 / 0")
    Path("weights").touch()
    Path("x.npy").touch()
    os.symlink("net.py", "soft.tflite")
    os.link("x.npy", "hard.tflite")
    assert message in run("convert", "net.py", out, "--weights", "weights", "--input", "x.npy", status=2).stderr


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise ValueError('[bold]\\x1b[2J')", "ValueError: [bold]\\x1b[2J"),
        ("raise KeyboardInterrupt", "interrupted"),
        ("def get_model(): return Net(), (torch.ones(2, 5),)", "net.py:"),
        (EXAMPLE + "\nNet.forward = lambda self, x: x if x.sum() > 0 else None", "results of different kinds"),
    ],
)
def test_a_failure_leaves_the_old_output(code, message):
    Path("out.tflite").write_text("old")
    assert message in run("convert", write(NET, code), "out.tflite", status=1).stderr
    assert Path("out.tflite").read_text() == "old"


def test_unsupported_operators_are_data():
    code = """
    warp = torch.library.custom_op("cli_test::warp", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
    warp.register_fake(torch.empty_like)
    class Warped(nn.Module):
        def forward(self, x):
            return warp(x)
    """
    (problem,) = run_json("convert", write(code), "out.tflite", "--input", "3", status=1)["error"]["problems"]
    assert (problem["operator"], problem["code"]) == ("cli_test.warp", "return warp(x)")


def test_a_full_disk(monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("out.tflite").write_text("old")
    write(NET, EXAMPLE)
    monkeypatch.setattr(os, "replace", full)
    assert "No space left" in run("convert", "net.py", "out.tflite", status=1).stderr
    assert (sorted(os.listdir()), Path("out.tflite").read_text()) == (["net.py", "out.tflite"], "old")


def test_our_own_bug_shows_a_traceback_only_on_request(monkeypatch):
    monkeypatch.setattr("torch2tfl.pipeline.convert", lambda *args, **kwargs: 1 / 0)
    assert "bug in torch2tfl" in run_json("convert", write(NET, EXAMPLE), "out.tflite", status=1)["error"]["message"]
    assert "1 / 0" in run("convert", "net.py", "out.tflite", "--verbose", status=1).stderr


def test_a_foreign_tflite():
    Path("bad.tflite").write_text("not a model")
    assert "bad.tflite" in run("verify", write(NET), "bad.tflite", status=1).stderr


@pytest.mark.parametrize("pattern", ["SoftMax", "soft*x", "aten::softmax"])
def test_ops(pattern):
    names = [one["name"] for one in run_json("ops", pattern)["operators"]]
    assert "aten.softmax" in names and all("softmax" in name for name in names)
    assert [line.split()[0] for line in run("ops", pattern).stdout.splitlines()] == names


def test_ops_without_a_match():
    assert "no operator" in run("ops", "teleport", status=1).stderr


@pytest.mark.parametrize("words", ["--help", "--version", "convert --help"])
def test_help_does_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "torch2tfl", *words.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "torch2tfl" in result.stdout and "click" in imported and "torch" not in imported


def test_json_stays_alone_when_native_code_prints():
    write("import os, sys\nos.write(1, b'native')\nprint('kept', file=sys.__stdout__)\n1 / 0")
    command = [sys.executable, "-m", "torch2tfl", "convert", "net.py", "out.tflite", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, json.loads(result.stdout)["ok"]) == (1, False)
    assert "native" in result.stderr and "kept" in result.stderr


@pytest.mark.parametrize(
    "code",
    [
        "sys.exit()",
        "Net.__init__ = lambda self: sys.exit(0)",
        "Net.forward = lambda self, x: sys.exit()",
        "Net.forward = lambda self, x: self.fc(x) if torch.compiler.is_exporting() else sys.exit(0)",
        "def get_calibration(): sys.exit(0)",
    ],
)
def test_an_exit_in_the_model_is_a_failure(code):
    flags = ("--quantize", "int8") if "calibration" in code else ()
    error = run_json("convert", write("import sys", NET, EXAMPLE, code), "out.tflite", *flags, status=1)["error"]
    assert "exit" in error["message"].lower() and error["problems"][0]["code"] == code
    assert os.listdir() == ["net.py"]


def test_a_terminal_that_is_not_utf8():
    def output(*words, status=0):
        result = CliRunner(charset="cp1252").invoke(main, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    source = write(NET, EXAMPLE, r"Net.forward = lambda self, x: {'\u5206\xe9': self.fc(x)}")
    assert "\\u5206é" in output("convert", source, "分.tflite")
    assert "\\u5206é" in output("verify", source, "分.tflite")
    assert "\\u5206é" in output("inspect", "分.tflite", "--graph")
    assert "\\u5206" in output("ops", "分", status=1)
