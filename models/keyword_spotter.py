"""A keyword spotter for microcontrollers: a depthwise separable CNN over a second of audio features.

torch2tfl convert models/keyword_spotter.py keywords.cc --target micro --quantize int8 --boundary int8
"""

import torch
from torch import nn


def block(inputs: int, outputs: int, window, stride: int = 1, padding=0, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, window, stride, padding, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=None), nn.ReLU())


class KeywordSpotter(nn.Module):
    def __init__(self, words: int = 12, width: int = 64) -> None:
        super().__init__()
        layers = [block(1, width, (10, 4), stride=2, padding=(5, 1))]
        for _ in range(4):
            layers += [block(width, width, 3, padding=1, groups=width), block(width, width, 1)]
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(width, words)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(features).mean(dim=(2, 3)))


def get_calibration() -> list[tuple]:
    """Stand-ins for 49 frames of 10 cepstral coefficients. Use features of real recordings."""
    draw = torch.Generator().manual_seed(0)
    spectra, changes = torch.randn(32, 1, 1, 1, 10, generator=draw), torch.randn(32, 1, 1, 49, 10, generator=draw)
    return [(features,) for features in spectra + changes / 2]


def get_model() -> tuple[nn.Module, tuple]:
    """Load trained weights with `--weights`. Until then, the norms fit the data, so that outputs follow the input."""
    model, samples = KeywordSpotter(), get_calibration()
    with torch.no_grad():
        model(torch.cat([features for (features,) in samples]))
    return model.eval(), samples[0]
