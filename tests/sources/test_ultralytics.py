"""Ultralytics' models in Ultralytics' own client. It is never a dependency, so these run only where it is installed."""

import os

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import torch2tfl
from support.model_files import folder  # noqa: F401
from torch2tfl import ConversionError
from torch2tfl.cli import main

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
YOLO = pytest.importorskip("ultralytics").YOLO
Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIDE = 96
SETTINGS = {"conf": 1e-4, "max_det": 4, "rect": False, "verbose": False}


def picture(seed=0, size=(SIDE, 64)):
    blotches = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize(size)


def lively(config):
    """Untrained, with the statistics and the gain that make its answers depend on the picture."""
    model = YOLO(f"{config}.yaml")
    for name, layer in model.model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.constant_(layer.weight, 0.2)
        elif isinstance(layer, nn.Conv2d) and "cv3" in name and layer.bias is not None:
            layer.weight.data *= 20
    pixels = np.stack([picture(seed, (SIDE, SIDE)) for seed in range(16)])
    with torch.no_grad():
        model.model.train()(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    model.model.eval()
    model.overrides["imgsz"] = SIDE
    return model


def assert_same_answers(model, path, *fields, atol=0.01):
    (want,), (got,) = model(picture(), **SETTINGS), YOLO(path)(picture(), **SETTINGS)
    assert got.names == want.names
    for field in fields:
        assert len(getattr(want, field).data)
        torch.testing.assert_close(getattr(got, field).data, getattr(want, field).data, atol=atol, rtol=0)


def test_a_checkpoint_converts_at_its_own_size():
    network = lively("yolov8n").model.half()
    network.names[0] = "crème 'brûlée'"
    torch.save({"model": None, "ema": network, "train_args": {"imgsz": SIDE - 6}}, "best.pt")
    assert CliRunner().invoke(main, ["convert", "best.pt", "best.tflite", "--trust"]).exit_code == 0
    assert torch2tfl.load("best.tflite").signatures["serving_default"].inputs[0].shape == (1, 3, SIDE, SIDE)
    assert_same_answers(YOLO("best.pt"), "best.tflite", "boxes")
    assert CliRunner().invoke(main, ["verify", "best.pt", "best.tflite", "--trust"]).exit_code == 0


@pytest.mark.parametrize(
    ("config", "fields", "nms", "channels_last"),
    [
        ("yolov8n-seg", ["boxes", "masks"], None, True),
        ("yolo11n-pose", ["boxes", "keypoints"], None, False),
        ("yolov8n-obb", ["obb"], None, False),
        ("yolov8n-cls", ["probs"], None, False),
        ("yolov10n", ["boxes"], False, False),
        ("yolo26n", ["boxes"], None, False),
        ("yolo26n-pose", ["boxes", "keypoints"], False, True),
    ],
)
def test_every_head(config, fields, nms, channels_last):
    model = lively(config)
    model.overrides["nms"] = nms
    before = list(model.model.state_dict())
    torch2tfl.convert(model, channels_last=channels_last).save("m.tflite")
    assert list(model.model.state_dict()) == before and not model.model.model[-1].export
    assert_same_answers(model, "m.tflite", *fields, atol=1e-6 if fields == ["probs"] else 0.01)


def test_int8_decodes_boxes_in_float():
    model, photos = lively("yolov8n"), [picture(seed, (SIDE, SIDE)) for seed in range(8)]
    x = torch.tensor(np.array(photos[0])).permute(2, 0, 1)[None] / 255
    got = torch2tfl.convert(model, quantize="int8", calibration=photos)(x)
    assert (got[:, :4] * SIDE - model.model(x)[0][:, :4]).abs().max() < 2
    assert len(got[:, :4].unique()) > 256


@pytest.mark.parametrize(("config", "nms"), [("yolov8n", None), ("yolo26n", False), ("yolov8n-seg", None)])
def test_object_detection(config, nms, recwarn):
    model = lively(config)
    model.overrides["nms"] = nms
    found = torch2tfl.convert(model, task="auto").run(picture())["boxes"][:4]
    assert any("leaves out the masks" in str(one.message) for one in recwarn) == ("seg" in config)
    rows = model(picture(), **SETTINGS | {"max_det": 300})[0].boxes.data
    rows = rows[(rows[:, 2:4] > rows[:, :2]).all(1)][:4]  # the others lie on the grey bars
    assert [one["label"] for one in found] == [model.names[int(number)] for number in rows[:, 5]]
    got = torch.tensor([[*one["box"], 100 * one["score"]] for one in found])
    torch.testing.assert_close(got, rows[:, :5] * torch.tensor([1, 1, 1, 1, 100]), atol=0.02, rtol=0)


def test_image_classification():
    model, square = lively("yolov8n-cls"), picture(size=(SIDE, SIDE))
    best = torch2tfl.convert(model, task="auto").run(square)["classes"][0]
    want = model(square, verbose=False)[0]
    assert (best["label"], best["score"]) == (
        want.names[want.probs.top1],
        pytest.approx(float(want.probs.top1conf), 1e-4),
    )


def test_refusals():
    model = YOLO("yolov8n.yaml")
    with pytest.raises(ConversionError, match="multiples of 32"):
        torch2tfl.convert(model, torch.zeros(1, 3, 100, 100))
    model.overrides["nms"] = False
    with pytest.raises(ConversionError, match="no NMS-free head"):
        torch2tfl.convert(model)


@pytest.mark.parametrize(
    ("config", "task", "message"),
    [("yolov8n-seg", "image-segmentation", "finds objects"), ("yolov8n-cls", "image-embedding", "no embedding")],
)
def test_a_task_that_its_outputs_only_resemble_is_refused(config, task, message):
    with pytest.raises(ConversionError, match=message):
        torch2tfl.convert(YOLO(f"{config}.yaml"), task=task)
