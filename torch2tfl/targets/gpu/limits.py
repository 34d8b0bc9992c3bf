"""The two GPU runtimes."""

from torch2tfl.targets.gpu import accelerator, classic, constant_overflow, faults
from torch2tfl.targets.limits import Consequence, Runtime

ACCELERATOR = Runtime(
    "gpu",
    "LiteRT's GPU accelerator",
    Consequence.FALLBACK,
    accelerator.rejections,
    lambda file: [*faults.warnings(file), *constant_overflow.warnings(file)],
)
CLASSIC = Runtime("gpu-classic", "the classic GPU delegate", Consequence.ADVICE, classic.rejections)
