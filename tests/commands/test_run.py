"""`torch2tfl run`, and the flags and the metadata of tasks."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import torch2tfl
from support.converting import Function
from support.model_files import folder  # noqa: F401
from support.pictures import LABELS, classifier, converted, normalised, picture, scores, segmenter
from torch2tfl.cli import main
from torch2tfl.tasks.drawing import drawn

MODEL = """
from support.pictures import EXAMPLE, classifier
def get_model(): return classifier(), (EXAMPLE,)
"""


def run(*words, status=0):
    result = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == status and "bug in torch2tfl" not in result.output, result.output
    return result


@pytest.fixture
def photos():
    Path("photos/more").mkdir(parents=True)
    Path("photos/notes.txt").touch()
    for seed in range(12):
        Image.fromarray(picture(seed)).save(f"photos/{'more/' * (seed % 2)}{seed // 2}.png")


def test_from_a_model_to_an_answer(photos):
    Path("own.py").write_text(MODEL)
    Path("labels.txt").write_text("\n".join(LABELS), "utf-8")
    task = "--task", "image-classification", "--labels", "labels.txt", "--mean", "0.5,0.4,0.3", "--std", "0.25"
    result = run("convert", "own.py", "app.tflite", *task, "--quantize", "int8", "--calibration", "photos")
    assert "Skipped 1 other file" in result.stderr
    run("verify", "own.py", "app.tflite", "--calibration", "photos")
    run("check", "own.py", *task)
    torch.manual_seed(0)
    want = classifier()(normalised(picture(0), (0.5, 0.4, 0.3), 0.25))[0].softmax(0)
    results = json.loads(run("run", "app.tflite", "photos", "--json").stdout)["results"]
    assert len(results) == 12 and results[0]["input"] == str(Path("photos/0.png"))
    torch.testing.assert_close(scores(results[0]), want, atol=0.02, rtol=0)
    assert run("run", "app.tflite", "photos/0.png").stdout.splitlines()[0].endswith(LABELS[want.argmax()])
    metadata = json.loads(run("inspect", "app.tflite", "--json").stdout)["metadata"]
    assert metadata["task"] == "image-classification" and metadata["outputs"][0]["files"] == [*metadata["files"]]
    assert "labels.txt" in run("inspect", "app.tflite").stdout
    Path("photos/more/3.png").write_bytes(b"broken")
    result = run("convert", "own.py", "app.tflite", *task, "--quantize", "int8", "--calibration", "photos", status=1)
    assert "3.png" in result.stderr
    run("convert", "own.py", "labels.txt", *task, status=2)
    run("convert", "own.py", "app.tflite", "--labels", "labels.txt", status=2)
    run("convert", "own.py", "app.tflite", *task, "--mean", "red", status=2)


def test_a_known_task_is_hinted_at():
    result = run("convert", "timm:test_resnet", "plain.tflite", "--model-arg", "pretrained=false", "--no-verify")
    assert "--task auto" in result.stderr and "[1, 3, 160, 160]" in result.stdout


def test_torch_is_not_imported(photos):
    converted(classifier()).save("app.tflite")
    torch2tfl.convert(Function(torch.neg), torch.ones(2)).save("plain.tflite")
    np.save("x.npy", np.ones(2))
    for words in (["app.tflite", "photos/0.png"], ["plain.tflite", "x.npy"]):
        command = [sys.executable, "-X", "importtime", "-m", "torch2tfl", "run", *words]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
        assert "numpy" in imported and not {"torch", "sympy"} & imported


def test_labels_stay_text(photos):
    converted(classifier(), labels=["\x1b[2Jsky", "[red]", "<b>"]).save("app.tflite")
    printed = run("run", "app.tflite", "photos/0.png").stdout
    assert "\\x1b[2Jsky" in printed and "[red]" in printed


def test_drawing(photos):
    converted(segmenter(), "image-segmentation").save("app.tflite")
    run("run", "app.tflite", "photos/0.png", "--draw", "out.png")
    assert Image.open("out.png").size == (24, 16) and not np.array_equal(Image.open("out.png"), picture(0))
    Path("drawn").mkdir()
    run("run", "app.tflite", "photos", "--draw", "drawn")
    assert len(list(Path("drawn").iterdir())) == 12
    for path, out in (("photos", "out.png"), ("photos", "photos"), ("photos/0.png", "photos/0.png")):
        run("run", "app.tflite", path, "--draw", out, status=2)
    assert np.array_equal(Image.open("photos/0.png"), picture(0))
    boxes = {"boxes": [{"label": "cat", "score": 0.9, "box": [20, 30, 150, 90]}]}
    pixels = np.array(drawn(Image.new("RGB", (200, 100)), boxes, ["cat"]))
    assert pixels[90, 20:150].any(1).all() and not pixels[60:85, 30:140].any() and not pixels[:, 152:].any()


def test_arrays_for_a_file_with_no_task(photos):
    class Ratio(torch.nn.Module):
        def forward(self, a, b):
            return {"ratio": a / b}

    torch2tfl.convert(Ratio(), (torch.ones(2), torch.ones(2))).save("plain.tflite")
    a, b = np.array([1.0, 6.0]), np.array([0.0, 2.0])
    np.savez("both.npz", b=b, a=a), np.save("a.npy", a), np.save("b.npy", b), np.save("long.npy", np.ones(3))
    for paths in (["both.npz"], ["a.npy", "b.npy"]):
        (result,) = json.loads(run("run", "plain.tflite", *paths, "--json").stdout)["results"]
        assert result["outputs"] == {"ratio": ["inf", 3.0]}
    assert "ratio  float32[2]" in run("run", "plain.tflite", "both.npz").stdout
    assert "takes a, b" in run("run", "plain.tflite", "a.npy", status=1).stderr
    assert "has shape [3]" in run("run", "plain.tflite", "a.npy", "long.npy", status=1).stderr
    assert "--task" in run("run", "plain.tflite", "photos/0.png", status=2).stderr


def test_a_damaged_record_is_refused(photos):
    content = bytes(converted(classifier()))
    for old, new in ((b"[16,24,3]", b"[16,-4,3]"), (b'"bilinear"', b'"sideways"'), (b'"shape":[16', b'"shapo":[16')):
        assert old in content
        Path("app.tflite").write_bytes(content.replace(old, new))
        assert "damaged" in run("run", "app.tflite", "photos/0.png", status=1).stderr


def test_a_file_name_forges_no_line(photos):
    converted(classifier()).save("app.tflite")
    Path("photos/a\nnotice: fine.png").touch(), Path("photos/a\nerror: b.csv").touch()
    notice, error = run("run", "app.tflite", "photos", status=1).stderr.splitlines()
    assert notice.endswith("a\\nerror: b.csv") and "a\\nnotice: fine.png is broken" in error


def test_the_wrong_kind_of_data_is_named(photos):
    converted(classifier()).save("app.tflite")
    Path("own.py").write_text(MODEL), Path("song.MP3").touch()
    assert "is a recording, but the task takes a picture" in run("run", "app.tflite", "song.MP3", status=1).stderr
    assert "cat.png does not exist" in run("run", "app.tflite", "cat.png", status=2).stderr
    for data in ("photos", "photos/0.png"):
        words = "convert", "own.py", "app.tflite", "--quantize", "int8", "--calibration", data
        assert "give --task" in run(*words, status=1).stderr


def test_a_sample_is_not_overwritten(photos):
    Path("own.py").write_text(MODEL)
    run("convert", "own.py", "photos/0.png", "--task", "image-classification", "--calibration", "photos", status=2)
    assert np.array_equal(Image.open("photos/0.png"), picture(0))


def test_a_missing_extra_is_named(photos, monkeypatch):
    converted(classifier()).save("app.tflite")
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "pip install 'torch2tfl[pictures]'" in run("run", "app.tflite", "photos", status=1).stderr


def test_samples_may_come_in_any_collection(photos):
    module, paths = classifier(), sorted(map(str, Path("photos").rglob("*.png")))
    arrays = [np.array(Image.open(path)) for path in paths]
    forms = paths, dict(enumerate(paths)).values(), np.array(paths), arrays, np.stack(arrays)
    assert len({bytes(converted(module, quantize="int8", calibration=form, verify=False)) for form in forms}) == 1
