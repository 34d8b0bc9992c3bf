"""A robot's policy with several inputs and outputs, named in the file as they are here.

torch2tfl convert models/policy.py policy.tflite
"""

import torch
from torch import nn


class Policy(nn.Module):
    def __init__(self, joints: int = 6, tasks: int = 4) -> None:
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
        self.tasks = nn.Embedding(tasks, 8)
        self.trunk = nn.Sequential(nn.Linear(32 + joints + 8, 64), nn.SiLU())
        self.action = nn.Linear(64, joints)
        self.value = nn.Linear(64, 1)

    def forward(self, camera: torch.Tensor, angles: torch.Tensor, task: torch.Tensor) -> dict[str, torch.Tensor]:
        x = self.trunk(torch.cat([self.vision(camera), angles, self.tasks(task)], dim=1))
        return {"action": self.action(x).tanh(), "value": self.value(x)}


def get_model() -> tuple[nn.Module, tuple, dict]:
    """The module, its positional arguments and its keyword arguments."""
    return Policy(), (torch.rand(1, 3, 32, 32), torch.randn(1, 6)), {"task": torch.tensor([3])}
