import gc
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch2tfl
from torch2tfl.overheads import YOUNG_OBJECTS, rare_collections

PACKAGES = sorted(Path(torch2tfl.__file__).parent.rglob("__init__.py"))


def test_a_plain_conversion_imports_no_stage_that_it_skips():
    code = (
        "import sys, torch, torch2tfl; torch2tfl.convert(torch.nn.Linear(2, 2), torch.ones(2), verify=False); "
        "print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    skipped = "quantize.plan verification.verifier tasks.base generation.chat targets.gpu pytorch.decisions.runs"
    assert "torch2tfl.passes.order" in loaded
    assert not {f"torch2tfl.{name}" for name in skipped.split()} & set(loaded)


@pytest.mark.parametrize("path", [p for p in PACKAGES if "on_first_use" in p.read_text()], ids=lambda p: p.parent.name)
def test_a_package_offers_what_it_shows_to_type_checkers(path):
    package = importlib.import_module(".".join(path.parent.relative_to(Path(torch2tfl.__file__).parents[1]).parts))
    imports = re.findall(r"    from (\S+) import (\([^)]*\)|.*)", path.read_text())
    assert imports
    for home, names in imports:
        for name in re.findall(r"\w+", names):
            assert getattr(package, name) is getattr(importlib.import_module(home), name)


@pytest.mark.parametrize(("own", "inside"), [(700, YOUNG_OBJECTS), (0, 0), (10**6, 10**6)])
def test_the_callers_threshold_comes_back(own, inside):
    usual = gc.get_threshold()
    gc.set_threshold(own, 5, 6)
    try:
        with pytest.raises(KeyError), rare_collections():
            assert gc.get_threshold()[0] == inside
            raise KeyError
        assert gc.get_threshold() == (own, 5, 6)
    finally:
        gc.set_threshold(*usual)
