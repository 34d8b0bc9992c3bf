"""The runtimes that `inspect` holds a file against."""

from torch2tfl.targets.gpu.limits import ACCELERATOR, CLASSIC
from torch2tfl.targets.micro.limits import MICRO
from torch2tfl.targets.old.limits import OLD

RUNTIMES = (ACCELERATOR, CLASSIC, MICRO, OLD)
