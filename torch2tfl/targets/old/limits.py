from torch2tfl.targets.limits import Role, Runtime

OLD = Runtime("cpu-2.14", "TensorFlow Lite 2.14", Role.REQUIRED, lambda file: ())
