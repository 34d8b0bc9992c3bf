"""einsum, its relatives, and distances."""

import pytest
import torch
from torch.export import Dim

from support.converting import assert_converts, assert_same, convert, runner

SIZES = dict(zip("abcdhijkqA1", (2, 3, 4, 5, 2, 3, 4, 5, 6, 3, 1), strict=True))


def operands(shapes, **sizes):
    return tuple(torch.randn([(SIZES | sizes)[letter] for letter in shape]) for shape in shapes.split(","))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", "ij,jk"),
        ("jA", "jA"),
        ("iji,jkk->ik", "iji,jkk"),
        ("iii", "iii"),
        ("...ij,...jk->...ik", "a1ij,bjk"),
        ("i...j,j...->i", "iabj,jb"),
        ("ij,jk->ki", "i1,jk"),
        ("bij,bjk->bik", "1ij,bjk"),
        ("i,j,,k->kji", "i,j,,k"),
        ("ab,bc,cd,da,b->b", "ab,bc,cd,da,b"),
        ("abcdhi,ihdjk->kajbc", "abcdhi,ihdjk"),
        ("bqhd,bkhd->bhqk", "bqhd,bkhd"),
    ],
)
def test_einsum(equation, shapes):
    assert_converts(lambda *xs: torch.einsum(equation, *xs), *operands(shapes))


@pytest.mark.parametrize(
    "equation", ["bhqk,bhkd->bhqd", "bij,kj->bki", "ij,kj->ki", "ic,bcjk->bijk", "bhqd,bhkd->bhqk"]
)
def test_no_transpose_where_the_kernel_needs_none(equation):
    found = assert_converts(lambda *xs: torch.einsum(equation, *xs), *operands(equation.split("->")[0]))
    assert set(found) <= {"BATCH_MATMUL", "RESHAPE"}


def test_cheap_order():
    """From left to right, this would make a matrix of 40 GB."""
    x, y, z = operands("ij,jk,k", i=100_000, k=100_000)
    content = convert(lambda *xs: torch.einsum("ij,jk,k->i", *xs), x, y, z)
    assert_same(runner(content)(x, y, z), [x @ (y @ z)], 1e-3)


def test_dynamic_sizes():
    b, q, shapes = Dim("b"), Dim("q"), "bqhd,bqhd"
    assert_converts(
        lambda x, y: (torch.einsum("bqhd,bkhd,bkhe->bqhe", x, y, y), torch.tensordot(x, y, ([1, 3], [1, 3]))),
        *operands(shapes),
        dynamic=[{0: b, 1: q}] * 2,
        also=[operands(shapes, b=1, q=1), operands(shapes, b=3, q=7)],
    )


@pytest.mark.parametrize("order", [0.5, 1, 2, torch.inf])
def test_distances_between_any_number_of_points(order):
    assert_converts(
        lambda x, y: torch.cdist(x, y, order),
        *operands("aij,kj", j=20),
        dynamic=[{1: Dim.DYNAMIC}, None],
        also=[operands("aij,kj", i=i, j=20) for i in (1, 20)],
    )


@pytest.mark.parametrize(("order", "most"), [(1, 2), (2, 3), (torch.inf, 2)])
def test_norms_are_lean(order, most):
    assert len(assert_converts(lambda x: x.norm(order, 1, keepdim=True), torch.randn(3, 5))) <= most


def test_distances_within_a_set():
    assert_converts(torch.pdist, torch.randn(600, 3))
