from torch2tfl.targets.micro.limits import MICRO
from torch2tfl.targets.target import Target

TARGET = Target((MICRO,), xnnpack=False, in_place=False)
