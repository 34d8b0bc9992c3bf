"""Users' own operators and rules, and the errors for operators that have none."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from support.converting import Function, assert_converts, convert, runner
from torch2tfl import ConversionError, register_decomp
from torch2tfl import convert as convert_module
from torch2tfl.decomps.registry import TABLE
from torch2tfl.ops import tfl

aten, X = torch.ops.aten, torch.arange(12.0).view(3, 4) - 5


@torch.library.custom_op("testlib::warp", mutates_args=())
def warp(x: torch.Tensor, gain: float = 2.0) -> torch.Tensor:
    return x.sin() * gain


warp.register_fake(lambda x, gain=2.0: torch.empty_like(x))


@pytest.fixture(autouse=True)
def own_table():
    before = {op: list(rules) for op, rules in TABLE.items()}
    yield
    TABLE.clear()
    TABLE.update(before)


@pytest.mark.parametrize("key", [warp, torch.ops.testlib.warp, torch.ops.testlib.warp.default, [warp, aten.sin]])
def test_custom_op(key):
    register_decomp(key)(lambda x, gain=1: tfl.sin(x) * gain)
    assert assert_converts(lambda x: warp(x) + warp(x, 3.0), X).count("SIN") == 1


def test_override_and_pass_on():
    @register_decomp(aten.gelu)
    def only_tanh(x, approximate="none"):
        return x.relu() if approximate == "tanh" else NotImplemented

    exact, replaced = runner(convert(lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), X))(X)
    torch.testing.assert_close(exact, F.gelu(X))
    assert torch.equal(replaced, X.relu())


def test_an_override_may_use_rules_that_need_its_operator():
    register_decomp(aten.sigmoid)(lambda x: F.silu(x) / x)
    assert "DIV" in assert_converts(torch.sigmoid, X + 0.5)


def test_a_rule_cannot_change_its_callers_tensor():
    register_decomp(warp)(lambda x, gain: x.sin_().mul_(gain))
    assert_converts(lambda x: warp(x) + x, X)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x[0], r"faulty returned float32\[4\], where PyTorch gives float32\[3, 4\]"),
        (lambda x: x.long(), r"faulty returned int64\[3, 4\]"),
        (lambda x: None, "faulty returned None"),
        (lambda x: warp(x), "faulty calls testlib.warp.default"),
        (lambda x: x.no_such_method(), "faulty raised AttributeError"),
    ],
)
def test_a_faulty_rule_is_named(body, message):
    @register_decomp(warp)
    def faulty(x, gain):
        return body(x)

    with pytest.raises(ConversionError, match=message):
        convert(warp, X)


def test_only_operators_can_be_registered():
    with pytest.raises(TypeError, match="takes operators"):
        register_decomp(torch.sin)


class Whiten(nn.Module):
    def forward(self, x):
        return torch.linalg.eigh(x @ x.t())[1]


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.whiten = Whiten()

    def forward(self, x):
        return warp(self.whiten(warp(x)))


def test_every_missing_operator_at_once():
    with pytest.raises(ConversionError, match="2 operators in Detector cannot be converted") as caught:
        convert_module(Detector(), (X,))
    places = [(problem.operator, problem.module) for problem in caught.value.problems]
    assert places == [("testlib.warp", ""), ("aten.linalg_eigh", "whiten"), ("testlib.warp", "")]
    eigh = caught.value.problems[1]
    assert eigh.file.endswith("test_registry.py") and "linalg.eigh" in eigh.code
    assert eigh.line == Whiten.forward.__code__.co_firstlineno + 1
    assert "register_decomp(torch.ops.testlib.warp.default)" in str(caught.value)


def test_a_rule_that_branches_on_a_dynamic_size_is_refused_by_name():
    register_decomp(warp)(lambda x, gain: x if x.shape[0] == 3 else -x)
    with pytest.raises(ConversionError, match="cannot take the dynamic size 'rows'"):
        convert_module(Function(warp), (X,), dynamic_shapes=(({0: Dim("rows")},),))


def test_tfl_operators_are_torch_custom_ops():
    torch.testing.assert_close(torch.ops.torch2tfl.softmax(X), X.softmax(-1))


@torch.library.custom_op("testlib::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x)


noise.register_fake(torch.empty_like)


def test_a_custom_op_on_constants_folds_unless_it_is_random():
    assert assert_converts(lambda x: x + warp(X), X + 1) == ["ADD"]
    with pytest.raises(ConversionError, match=r"testlib\.noise"):
        convert(lambda x: x + noise(X), X + 1)


def test_the_order_of_importing_the_families_decides_nothing():
    """Built-in rules that could take one call stand in one file, where their order is plain."""
    from torch2tfl.decomps.registry import TABLE, rules_for

    overloads = [getattr(op, name) for op in TABLE if hasattr(op, "overloads") for name in op.overloads()]
    for op in overloads + [op for op in TABLE if not hasattr(op, "overloads")]:
        assert len({rule.function.__module__ for rule in rules_for(op) if rule.builtin}) <= 1, op
