"""A person detector for microcontrollers: MobileNetV1 at a quarter of its width, on a grey image of 96 by 96.

torch2tfl convert models/person_detector.py person.cc --target micro --quantize int8 --boundary int8
"""

import torch
from torch import nn

STAGES = [(16, 1), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), *[(128, 1)] * 5, (256, 2), (256, 1)]  # width, stride


def block(inputs: int, outputs: int, window: int, stride: int = 1, groups: int = 1) -> nn.Module:
    """A strided layer pads only below and to the right, which the kernels do without a padded copy."""
    pad = nn.ZeroPad2d((0, 1, 0, 1) if stride > 1 else window // 2)
    conv = nn.Conv2d(inputs, outputs, window, stride, groups=groups, bias=False)
    norm = nn.BatchNorm2d(outputs, momentum=None)
    # Untrained, so deep a network would amplify every rounding error. So it starts near a plain blur.
    nn.init.constant_(norm.bias, 1.0)
    if window > 1:
        nn.init.uniform_(conv.weight)
    else:
        conv.weight.data[range(outputs), torch.arange(outputs) % inputs] += 2
    return nn.Sequential(pad, conv, norm, nn.ReLU6())


class PersonDetector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers, inputs = [block(1, 8, 3, stride=2)], 8
        for width, stride in STAGES:
            layers += [block(inputs, inputs, 3, stride, groups=inputs), block(inputs, width, 1)]
            inputs = width
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(inputs, 2)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(image).mean(dim=(2, 3)))


def get_calibration() -> list[tuple]:
    """Stand-ins for camera frames, between -1 and 1. Use real ones."""
    draw = torch.Generator().manual_seed(0)
    blobs = torch.rand(32, 1, 6, 6, generator=draw) - torch.rand(32, 1, 1, 1, generator=draw)
    grain = torch.rand(32, 1, 96, 96, generator=draw) * 2 - 1
    images = (nn.functional.interpolate(blobs, size=96, mode="bilinear") + grain) / 2
    return [(image,) for image in images.split(1)]


def get_model() -> tuple[nn.Module, tuple]:
    """Load trained weights with `--weights`. Until then, the norms fit the data, so that outputs follow the input."""
    model, samples = PersonDetector(), get_calibration()
    with torch.no_grad():
        model(torch.cat([image for (image,) in samples]))
    return model.eval(), samples[0]
