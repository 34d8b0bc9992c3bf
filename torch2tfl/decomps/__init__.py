"""The decomposition table: how each ATen operator is computed from TFL operators, a family a file."""

import importlib
import pkgutil

from torch2tfl.decomps.expressions import compute, reduce
from torch2tfl.decomps.registry import register_decomp

__all__ = ["compute", "reduce", "register_decomp"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
