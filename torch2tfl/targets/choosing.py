"""From the options `target` and `min_runtime` to a `Target`."""

import importlib

from torch2tfl.targets import check_choice
from torch2tfl.targets.target import Target


def choose(name: str, min_runtime: str | None) -> Target:
    check_choice(name, min_runtime)
    target = Target() if name == "cpu" else _of(name)
    return target if min_runtime is None else target.then(_of("old"))


def _of(package: str) -> Target:
    return importlib.import_module(f"torch2tfl.targets.{package}.rewriting").TARGET
