"""A classifier's file, in our own `run` and in MediaPipe."""

import numpy as np
import pytest
import torch
from torch import nn

import torch2tfl
from support.mediapipe_tasks import answers

LABELS, MEAN, STD = ["sky", "rush hour", "crème"], (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TASK = torch2tfl.Task("image-classification", labels=LABELS, mean=MEAN, std=STD)


def test_probabilities_and_labels():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 6 * 10, 3))
    picture = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
    x = (torch.tensor(picture) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
    want = dict(zip(LABELS, net(x.permute(2, 0, 1)[None])[0].softmax(0).tolist(), strict=True))
    model = torch2tfl.convert(net, torch.randn(1, 3, 8, 12), task=TASK)
    assert {one["label"]: one["score"] for one in model.run(picture)["classes"]} == pytest.approx(want, abs=1e-5)
    found = answers(model, "ImageClassifier", picture)[0]["classifications"][0]["categories"]
    assert {one["category_name"]: one["score"] for one in found} == pytest.approx(want, abs=1e-4)
