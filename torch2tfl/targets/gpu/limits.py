"""The two GPU runtimes."""

from torch2tfl.fileformat.reader import File
from torch2tfl.targets.float16 import constant_overflow
from torch2tfl.targets.gpu import accelerator, classic, faults
from torch2tfl.targets.gpu.dynamic_sizes import by_cause
from torch2tfl.targets.limits import Consequence, Finding, Runtime


def _by_the_accelerator(file: File) -> list[Finding]:
    causes, others = by_cause(file, accelerator.rejections(file), "It stays on the CPU, with what follows from it.")
    return causes + others


def _by_the_classic_delegate(file: File) -> list[Finding]:
    """It takes no file with a tensor that is sized as it runs, so beside that cause the others do not matter yet."""
    causes, others = by_cause(file, classic.rejections(file), classic.FATAL)
    return causes or others


ACCELERATOR = Runtime(
    "gpu",
    "LiteRT's GPU accelerator",
    Consequence.FALLBACK,
    _by_the_accelerator,
    lambda file: [*faults.warnings(file), *constant_overflow.warnings(file)],
)
CLASSIC = Runtime("gpu-classic", "the classic GPU delegate", Consequence.ADVICE, _by_the_classic_delegate)
