from torch2tfl.targets.limits import Role, Runtime

MICRO = Runtime("micro", "TFLite Micro", Role.REQUIRED, lambda file: ())
