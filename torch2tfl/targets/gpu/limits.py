"""The two GPU runtimes."""

from torch2tfl.targets.gpu import accelerator, classic, faults, overflow
from torch2tfl.targets.limits import Role, Runtime

ACCELERATOR = Runtime(
    "gpu",
    "LiteRT's GPU accelerator",
    Role.ACCELERATOR,
    accelerator.rejections,
    lambda file: [*faults.warnings(file), *overflow.warnings(file)],
)
CLASSIC = Runtime("gpu-classic", "the classic GPU delegate", Role.ADVISORY, classic.rejections)
