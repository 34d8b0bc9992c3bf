from torch2tfl.targets.limits import Role, Runtime

ACCELERATOR = Runtime("gpu", "LiteRT's GPU accelerator", Role.ACCELERATOR, lambda file: ())
CLASSIC = Runtime("gpu-classic", "the classic GPU delegate", Role.ADVISORY, lambda file: ())
