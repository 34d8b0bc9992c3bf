"""Branches on the GPU, which computes both ways."""

import pytest
import torch
from torch import nn, randn

import torch2tfl
from support.converting import operators
from support.gpu_files import answer, assert_close, assert_whole, convert, module_of

TABLE, CONV, DENSE = randn(5, 4), nn.Conv2d(3, 3, 3, padding=1), nn.Linear(6, 6)


def by_sign(then, otherwise):
    return lambda x: torch.cond(x.sum() > 0, then, otherwise, (x,))


BRANCHES = {
    "layers": (by_sign(lambda x: CONV(x).relu(), lambda x: x * 2), (2, 3, 5, 5)),
    "nested": (by_sign(lambda x: torch.cond(x.amax() > 9, DENSE, torch.sin, (x,)), torch.cos), (2, 6)),
    "several results": (
        by_sign(lambda x: (x.sum(), x > 1, x.int()), lambda x: (x.amax(), x < -1, -x.int())),
        (2, 3, 4),
    ),
    "NaN and infinity": (by_sign(lambda x: x.log() + 1 / x.relu(), lambda x: (-x).sqrt()), (2, 4)),
    "index out of range": (by_sign(lambda x: TABLE[x.long()], lambda x: TABLE[(-x).long() + 1] * 2), (3,)),
}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", BRANCHES)
def test_both_ways_are_computed_and_one_is_selected(name, sign):
    function, shape = BRANCHES[name]
    assert_whole(function, sign * (torch.rand(shape) * 3 + 0.5))


def test_the_way_not_taken_neither_divides_by_zero_nor_reads_beyond_a_table():
    def guarded(i):
        return torch.cond(i.amin() > 0, lambda i: TABLE[12 // i], lambda i: TABLE[i * 0] + 1, (i,))

    model = convert(guarded, torch.tensor([3, 4]))
    assert "IF" not in operators(bytes(model))
    for i in map(torch.tensor, ([3, 4], [0, 1], [-1, 2])):
        assert_close([model(i)], answer(guarded, i))


def test_a_dynamic_batch():
    function = BRANCHES["nested"][0]
    model = convert(function, randn(2, 6), dynamic_shapes=(({0: torch.export.Dim("batch")},),))
    assert "IF" not in operators(bytes(model))
    for x in (torch.rand(3, 6), torch.rand(1, 6) + 9, -torch.rand(4, 6)):
        assert_close([model(x)], answer(function, x))


class Uneven(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x[x > 0].sum(), lambda x: x.sum(), (x,))


class Looping(nn.Module):
    def forward(self, x):
        return torch.cond(x.amin() > 0, self.grown, torch.neg, (x,))

    @staticmethod
    def grown(x):
        return torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * 2,), (x,))[0]


@pytest.mark.parametrize("module", [Uneven(), Looping()])
def test_a_branch_that_must_stay_is_named(module):
    findings = torch2tfl.check(module_of(module), (torch.ones(4),), target="gpu")
    assert not findings and any("torch.cond" in problem.code for problem in findings.problems)
    assert "IF" in operators(bytes(convert(module, torch.ones(4))))
