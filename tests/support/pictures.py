"""Small models and pictures for the tasks that take pictures."""

import numpy as np
import torch
from PIL import Image
from torch import nn

import torch2tfl

LABELS, MEAN, STD = ["sky", "rush hour", "crème"], (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HEIGHT, WIDTH = 16, 24
EXAMPLE = torch.zeros(1, 3, HEIGHT, WIDTH)


def picture(seed=0, height=HEIGHT, width=WIDTH):
    """Smooth patches of colour, as uint8 RGB."""
    coarse = np.random.default_rng(seed).integers(256, size=(2, 3, 3), dtype=np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def normalised(pixels, mean=MEAN, std=STD):
    return ((torch.tensor(pixels) / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1)[None]


def net(*head):
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), *head).eval().requires_grad_(False)


def classifier(*last, classes=3):
    return net(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, classes), *last)


def segmenter(*last, classes=3):
    return net(nn.Conv2d(8, classes, 1), *last)


def converted(module, name="image-classification", labels=LABELS, **options):
    task = torch2tfl.Task(name, labels=labels, mean=MEAN, std=STD)
    return torch2tfl.convert(module, EXAMPLE, task=task, **options)


def scores(answer, labels=LABELS):
    found = {one["label"]: one["score"] for one in answer["classes"]}
    return torch.tensor([found[label] for label in labels])
