"""A whole detector, from an image of any size to the boxes that survive non-maximum suppression. Needs torchvision.

torch2tfl convert models/detector.py detector.tflite
"""

import torch
from torch import nn
from torch.export import Dim
from torchvision.ops import batched_nms

STRIDE = 8


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, padding=1), nn.GroupNorm(4, outputs), nn.ReLU())


class Detector(nn.Module):
    """Each cell of the feature map predicts class scores, and its distances to the four sides of a box."""

    def __init__(self, classes: int = 3, min_score: float = 0.6, max_overlap: float = 0.5) -> None:
        super().__init__()
        self.backbone = nn.Sequential(block(3, 16), block(16, 32), block(32, 32))
        self.head = nn.Conv2d(32, 4 + classes, 3, padding=1)
        self.min_score, self.max_overlap = min_score, max_overlap

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        cells = self.head(self.backbone(image))[0].permute(1, 2, 0)
        y, x = torch.meshgrid(torch.arange(cells.shape[0]), torch.arange(cells.shape[1]), indexing="ij")
        centres, reach = (torch.stack([x, y], -1) + 0.5) * STRIDE, cells[..., :4].exp() * 2 * STRIDE
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1).clamp(min=0)
        scores, labels = cells[..., 4:].sigmoid().max(-1)

        confident = scores > self.min_score
        boxes, scores, labels = boxes[confident], scores[confident], labels[confident]
        kept = batched_nms(boxes, scores, labels, self.max_overlap)
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


dynamic_shapes = {"image": {2: Dim("height"), 3: Dim("width")}}


def get_model(classes: int = 3) -> tuple[nn.Module, tuple]:
    return Detector(classes), (torch.randn(1, 3, 96, 128),)
