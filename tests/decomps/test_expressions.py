import pytest
import torch
from torch.export import Dim

import torch2tfl
from support.converting import assert_converts, convert
from torch2tfl.decomps.expressions import compute, reduce

A = torch.randn(4, 6)


def custom(name, eager, rule):
    """An operator that computes as `eager` does, and converts by `rule`."""
    op = torch.library.custom_op(f"expressions::{name}", eager, mutates_args=(), schema="(Tensor a) -> Tensor")
    op.register_fake(eager)
    torch2tfl.register_decomp(op)(rule)
    return op


@pytest.mark.parametrize("reducer", ["sum", "prod", "max", "min"])
def test_reducers_at_any_size(reducer):
    eager = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}[reducer]
    op = custom(
        reducer,
        lambda a: eager(a[:, None] * a, 2),
        lambda a: reduce((a.shape[0], a.shape[0]), reducer, lambda i, j, k: a[i, k] * a[j, k], a.shape[1:]),
    )
    assert_converts(op, A, dynamic=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}], also=[(torch.randn(1, 7),)])


def test_data_movement_is_one_gather():
    op = custom(
        "shuffle",
        lambda a: a.flip(0).roll(1, 1).t().reshape(3, 2, 4).clone(),
        lambda a: compute((3, 2, 4), lambda i, j, k: a[3 - k, (2 * i + j - 1) % 6]),
    )
    assert [name for name in assert_converts(op, A) if name != "RESHAPE"] == ["GATHER"]


def test_unused_indices_and_plain_numbers():
    assert compute((4, 2), lambda i, j: A[i, 0]).equal(A[:, :1].expand(4, 2))
    assert reduce((), "sum", lambda i, j: 2, (3, 5)) == 30
    assert reduce((4,), "max", lambda i: A[i, 1], ()).equal(A[:, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compute((2, 3), lambda i: i), r"compute over 2 axes needs a function of 2 indices.*\(i\)"),
        (lambda: reduce((2,), "sum", lambda i: i, (3,)), "1 kept and 1 reduced axes needs a function of 2"),
        (lambda: reduce((2,), "mean", lambda i, k: i, (3,)), "'sum', 'prod', 'max', 'min', not 'mean'"),
        (lambda: compute((2, 2), lambda i, j: A[i][j]), r"as in a\[i, j\]"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_mistake_in_a_rule_is_a_refusal():
    op = custom("mistaken", torch.clone, lambda a: compute(a.shape, lambda i: a[i]))
    with pytest.raises(torch2tfl.ConversionError, match="needs a function of 2 indices"):
        convert(op, A)
