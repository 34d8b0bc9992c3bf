import pytest
import torch
from torch._higher_order_ops import scan
from torch.export import Dim

from support.converting import assert_converts

X, WEIGHT = torch.arange(12.0).view(3, 4) / 5, torch.arange(16.0).view(4, 4).sin()


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: (x @ WEIGHT, x.clone()), lambda x: (x.cos(), torch.ones_like(x)), (x,))


def nested(x):
    def halve(x):
        return torch.while_loop(lambda y: y.abs().max() > 0.1, lambda y: (y / 2,), (x,))[0] + 1

    return torch.cond(x.sum() > 0, halve, torch.neg, (x,))


def counted(x):
    return torch.while_loop(lambda i, y: i < x.shape[0], lambda i, y: (i + 1, y + x * i), (0, x * 2))[1]


def scanned(x):
    return scan(lambda total, row: (total + row, total * row), torch.ones(4), x)


def regions(x):
    with torch.no_grad():
        y = x + 1
    with torch.autocast("cpu", enabled=False):
        return y * x


@pytest.mark.parametrize(
    ("function", "operator"), [(branch, "IF"), (nested, "IF"), (counted, "WHILE"), (scanned, "WHILE"), (regions, "MUL")]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_control_flow(function, operator, dynamic):
    others = [(-X,), *([(X[:1],), (-X.repeat(2, 1),), (X.repeat(3, 1),)] if dynamic else [])]
    assert operator in assert_converts(function, X, also=others, dynamic=[{0: Dim.DYNAMIC}] if dynamic else None)


def test_results_that_need_no_input():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: torch.full((2,), x.shape[0]), lambda x: torch.arange(2), (x,))

    assert_converts(function, X, also=[(-X,), (X[:1],)], dynamic=[{0: Dim.DYNAMIC}])


def test_carried_values_that_swap():
    def function(n, a, b):
        return torch.while_loop(lambda n, a, b: n > 0, lambda n, a, b: (n - 1, b.clone(), a.clone()), (n, a, b))

    assert_converts(function, torch.tensor(3), X, -X, also=[(torch.tensor(0), X, -X)])


def test_branches_of_different_sizes():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2] + 1, lambda x: x * 2, (x,)).flip(0).flatten()

    assert_converts(function, X, also=[(-X,)])


def test_an_input_as_long_as_two_others():
    others = [(X[:1], X[:1], X[:2]), (X, X, X.repeat(2, 1))]
    dynamic = [{0: Dim.DYNAMIC}] * 3
    assert_converts(
        lambda a, b, c: (torch.cat([a, b]) + c).flatten(), X, X[:2], torch.ones(5, 4), also=others, dynamic=dynamic
    )


def test_branch_on_a_dynamic_size():
    def function(x):
        return torch.cond(x.shape[0] > 4, torch.sin, torch.cos, (x,))

    assert_converts(function, X, also=[(X.repeat(2, 1),)], dynamic=[{0: Dim.DYNAMIC}])
