from torch2tfl.targets.old.limits import OLD
from torch2tfl.targets.target import Target

TARGET = Target((OLD,))
