"""The list of operators is true, and the pages about operators are current."""

import re
import runpy
import subprocess
import sys

import pytest
import torch
from torch import randn

import torch2tfl
from support.converting import assert_converts
from support.opinfo_gaps import GAPS
from support.opinfo_samples import op_db
from support.runtimes import ROOT
from torch2tfl.decomps import registry
from torch2tfl.decomps.gaps import LIMITS, REASONS
from torch2tfl.lowering import catalog

aten = torch.ops.aten
DOCS = ROOT / "docs"
RELEASE = "As of torch {}.{}.".format(*torch.__version__.split("."))


def cell(gates, state=None):
    return [randn(2, 3), state or randn(2, 4), randn(4 * gates, 3), randn(4 * gates, 4)]


# Arguments for the listed operators that OpInfo has no samples of and no family's tests call.
CALLS = {
    "chain_matmul": lambda: [[randn(2, 3), randn(3, 4), randn(4, 2)]],
    "conv_tbc": lambda: [randn(7, 2, 3), randn(3, 3, 4), randn(4), 1],
    "fake_quantize_per_channel_affine": lambda: [randn(3, 9), torch.rand(3) / 4, torch.arange(3).int(), 0, -8, 7],
    "fake_quantize_per_tensor_affine": lambda: [randn(3, 9), 0.1, 3, -8, 7],
    "feature_dropout": lambda: [randn(2, 3, 4), 0.5, False],
    "frobenius_norm": lambda: [randn(3, 4), [0, 1]],
    "gru_cell": lambda: cell(3),
    "lstm_cell": lambda: cell(4, [randn(2, 4), randn(2, 4)]),
    "matrix_H": lambda: [randn(2, 3)],
    "native_dropout": lambda: [randn(2, 3), 0.5, False],
    "nonzero_numpy": lambda: [randn(3, 4).relu()],
    "norm_except_dim": lambda: [randn(2, 3, 4)],
    "nuclear_norm": lambda: [randn(3, 4)],
    "numpy_T": lambda: [randn(2, 3)],
    "pad_sequence": lambda: [[randn(2, 3), randn(4, 3)]],
    "rnn_relu_cell": lambda: cell(1),
    "rnn_tanh_cell": lambda: cell(1),
    "slogdet": lambda: [randn(3, 3)],
    "special_gammainc": lambda: [torch.rand(5) + 1, torch.rand(5)],
    "special_gammaincc": lambda: [torch.rand(5) + 1, torch.rand(5)],
    "type_as": lambda: [torch.arange(3), randn(2)],
    "vander": lambda: [randn(4)],
}


@pytest.fixture(scope="module")
def listed():
    return {one.name: one for one in catalog.operators()}


def aten_names(op):
    names = [op.name, op.aten_name or op.name, *(alias.name for alias in op.aliases)]
    return {"aten." + name.removeprefix("nn.functional.").replace(".", "_") for name in names}


def test_the_list(listed):
    assert list(listed) == sorted(listed)
    assert listed["aten.softmax"].how == listed["torchvision.nms"].how == "built-in rule"
    assert listed["aten.mish"].how == "PyTorch's decomposition"
    assert not [name for name in listed if re.search(r"backward|cudnn|\._|^prims", name)]
    assert not listed.keys() & REASONS.keys() and LIMITS.keys() <= listed.keys()


def test_no_gap_is_listed(listed):
    refused = {name for op in op_db if op.full_name in GAPS for name in aten_names(op)}
    assert refused & listed.keys() <= LIMITS.keys()


def test_each_decomposition_is_tried(listed):
    """Whether a decomposition ends in operators that have rules shows only when it runs."""
    if RELEASE not in (DOCS / "operators.md").read_text():
        pytest.skip("the page is of another torch")
    tried = {name for op in op_db for name in aten_names(op)} | {f"aten.{name}" for name in CALLS}
    assert {name for name, one in listed.items() if one.how == catalog.DECOMPOSITION} <= tried


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CALLS)
def test_converts(name):
    assert_converts(getattr(aten, name), *CALLS[name]())


@pytest.mark.parametrize("name", ["hann_window", "hamming_window", "kaiser_window", "fft_fftfreq"])
def test_a_long_table_is_stored(name):
    assert assert_converts(lambda x: x * getattr(aten, name)(300_000), randn(300_000)) == ["MUL"]


def test_fake_quantization_with_tensors():
    observed = torch.tensor([0.1]), torch.tensor([3], dtype=torch.int32)
    assert_converts(lambda x, *rest: torch.fake_quantize_per_tensor_affine(x, *rest, -8, 7), randn(40), *observed)
    learned = torch.rand(3) / 4, torch.tensor([0.0, 1.25, 2.5])
    assert_converts(lambda x, *rest: torch.fake_quantize_per_channel_affine(x, *rest, 1, -8, 7), randn(9, 3), *learned)


def test_the_page_is_current():
    """In a fresh process, as imports add to PyTorch's table. Another torch has other operators."""
    command = [sys.executable, "-m", "torch2tfl.lowering.catalog"]
    fresh = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    stored = (DOCS / "operators.md").read_text()
    if RELEASE not in stored:
        fresh, stored = (text.partition("## By a built-in rule")[0] for text in (fresh, stored))
    assert fresh == stored, "run `make docs`"


def test_the_examples_run(tmp_path, listed):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "custom-operators.md").read_text(), re.S)))
    before = set(registry.TABLE)
    try:
        names = runpy.run_path(str(script))
        assert torch2tfl.verify(names["Peaks"](), names["model"])
        assert [one.name for one in catalog.operators()] == list(listed)
    finally:
        for key in set(registry.TABLE) - before:
            del registry.TABLE[key]
