from torch2tfl.targets.gpu.limits import ACCELERATOR, CLASSIC
from torch2tfl.targets.target import Target

TARGET = Target((ACCELERATOR, CLASSIC), xnnpack=False)
