"""An anomaly detector for microcontrollers: a dense autoencoder, which reconstructs unusual sounds badly.

torch2tfl convert models/autoencoder.py anomaly.cc --target micro --quantize int8 --boundary int8
"""

import itertools

import torch
from torch import nn


def stack(*widths: int) -> nn.Module:
    layers = [
        nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs, momentum=None), nn.ReLU())
        for inputs, outputs in itertools.pairwise(widths)
    ]
    return nn.Sequential(*layers)


class Autoencoder(nn.Module):
    def __init__(self, features: int = 640, width: int = 128, code: int = 8) -> None:
        super().__init__()
        self.encoder = stack(features, width, width, width, width, code)
        self.decoder = stack(code, width, width, width, width)
        self.head = nn.Linear(width, features)

    def forward(self, spectra: torch.Tensor) -> torch.Tensor:
        return self.head(self.decoder(self.encoder(spectra)))


def get_calibration() -> list[tuple]:
    """Stand-ins for 5 frames of 128 mel bands. Use spectra of the healthy machine."""
    spectra = torch.randn(128, 640, generator=torch.Generator().manual_seed(0))
    return [(sample,) for sample in spectra.split(1)]


def get_model() -> tuple[nn.Module, tuple]:
    """Load trained weights with `--weights`. Until then, the norms fit the data, so that outputs follow the input."""
    model, samples = Autoencoder(), get_calibration()
    with torch.no_grad():
        model(torch.cat([spectra for (spectra,) in samples]))
    return model.eval(), samples[0]
