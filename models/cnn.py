"""A small image classifier.

torch2tfl convert models/cnn.py cnn.tflite
"""

import torch
from torch import nn


def block(inputs: int, outputs: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class CNN(nn.Module):
    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.stem = nn.Sequential(block(3, 16, stride=2), nn.MaxPool2d(2), block(16, 32))
        self.residual = nn.Sequential(block(32, 32, groups=32), nn.Conv2d(32, 32, 1))
        self.head = nn.Linear(32, classes)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = self.stem(image)
        x = x + self.residual(x)
        return self.head(x.mean(dim=(2, 3)))


def get_model(classes: int = 10) -> tuple[nn.Module, tuple]:
    """The module and its example arguments. `--model-arg classes=100` arrives here."""
    return CNN(classes), (torch.randn(1, 3, 64, 64),)
