"""Branches whose ways are ordinary Python. Each function runs in PyTorch as it is, and as an operator's rule."""

import itertools
import sys

import pytest
import torch
from torch.export import Dim

import torch2tfl
from support.converting import assert_converts, convert
from torch2tfl.decomps.tracing import regions
from torch2tfl.decomps.tracing.tensor import Traced

X = torch.arange(12.0).view(3, 4) / 5 + 0.1
WEIGHT = torch.arange(16.0).view(4, 4).sin()
SIGNS = [(X * torch.tensor([a, b, 1, 1]),) for a, b in itertools.product((1, -1), repeat=2)]
_numbers = itertools.count()


def branch(condition, then, otherwise=lambda: []):
    if isinstance(condition, Traced):
        return regions.branch(condition, then, otherwise)
    return then() if condition else otherwise()


def as_operator(function):
    """`function` gives a list of tensors, which the operator joins into one vector."""

    def flat(x: torch.Tensor) -> torch.Tensor:
        parts = [torch.view_as_real(y) if y.is_complex() else y for y in function(x)]
        return torch.cat([y.flatten().float() for y in parts])

    op = torch.library.custom_op(f"branches::case{next(_numbers)}", flat, mutates_args=())
    op.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    torch2tfl.register_decomp(op)(flat)
    return op


def effect(*_):
    return []


def writes_in_both_ways(x):
    y, z = x * 2, torch.zeros(3, 4)
    rows = torch.tensor([0, 0])
    branch(x[0, 0] > 0, lambda: effect(y.index_add_(0, rows, x[:1].expand(2, 4))), lambda: effect(z.add_(y[0, 1])))
    return [y, z]


def writes_through_views_in_nested_ways(x):
    y = x + 1
    row, column = y[0], y[:, 1]
    y.mul_(2)

    def outer():
        row.add_(column.sum())
        branch(x[0, 1] > 0, lambda: effect(column.neg_()), lambda: effect(y.t()[2:].zero_()))
        return [row * 3]

    return [*branch(x[0, 0] > 0, outer, lambda: [row + column[0]]), row, column, y]


def reads_a_stale_view(x):
    y = x + 1
    row = y[0]
    y.mul_(2)
    return [*branch(x[0, 0] > 0, lambda: [row + 1], lambda: [row - 1]), row]


def writes_its_condition(x):
    flag = x[0, 0] > 0
    branch(flag, lambda: effect(flag.logical_not_()), lambda: effect(flag.logical_or_(x[0, 1] > 0)))
    return [flag]


def complex_numbers(x):
    z = torch.complex(x, x + 1)
    return [*branch(x[0, 0] > 0, lambda: [z.mul_(1j) + 1], lambda: [z.imag.neg_() * z]), z]


def does_nothing(x):
    branch(x[0, 0] > 0, lambda: effect(x + 1))
    return [x]


def twin_is_not_read_again(x):
    y = x - 1
    (z,) = branch(x[0, 0] > 0, lambda: [y @ WEIGHT], lambda: [y])
    z += y
    return [z.relu_(), torch.ones_like(y), y.new_zeros(y.shape[0])]


def twin_is_written_in_the_other_way(x):
    y = x - 1
    (z,) = branch(x[0, 0] > 0, lambda: [y * 2], lambda: [y])
    return branch(x[0, 1] > 0, lambda: [z.relu_()], lambda: [y + z])


def result_is_stored_in_its_twin(x):
    y = x - 1
    (z,) = branch(x[0, 0] > 0, lambda: [y * 2], lambda: [y])
    return [y.copy_(z), z]


def swapped_results_share_nothing(x):
    a, b = x + 1, x * 3
    c, d = branch(x[0, 0] > 0, lambda: [a, b], lambda: [b, a])
    return [c.neg_(), d]


def same_tensor_in_both_ways(x):
    y = x + 1
    z, a, b = branch(x[0, 0] > 0, lambda: [y, *[x * 2] * 2], lambda: [y, *[x * 3] * 2])
    z.neg_()
    a.add_(1)
    return [y, b]


def constant_condition(x):
    return branch(x.new_ones(()) > 2, lambda: pytest.fail("this way is never taken"), lambda: [x + 1])


def sizes_differ(x):
    def found():
        keep = x[:, 1] > 0.5
        return [x[keep], x[:, 0][keep]]

    rows, scales = branch(x[0, 0] > 0, found, lambda: [torch.zeros(0, 4), torch.zeros(0)])
    a, b = branch(x[0, 1] > 0, lambda: [torch.ones(2), x[:0]], lambda: [torch.arange(5.0), x])
    return [torch.cat([rows, scales[:, None]], 1), a.flip(0), b.sum(0), b @ WEIGHT]


def every_dtype(x):
    dtypes = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float64
    return branch(
        x[0, 0] > 0, lambda: [(x.abs() * 9).to(t) for t in dtypes], lambda: [torch.ones(1, 2, dtype=t) for t in dtypes]
    )


def reshapes_in_place(x):
    y = x + 1
    return branch(x[0, 0] > 0, lambda: [y.unsqueeze_(0).sum(1)], lambda: [y[:1]])


@pytest.mark.parametrize(
    "function",
    [
        writes_in_both_ways,
        writes_through_views_in_nested_ways,
        reads_a_stale_view,
        writes_its_condition,
        complex_numbers,
        does_nothing,
        twin_is_not_read_again,
        twin_is_written_in_the_other_way,
        result_is_stored_in_its_twin,
        swapped_results_share_nothing,
        same_tensor_in_both_ways,
        constant_condition,
        sizes_differ,
        every_dtype,
        reshapes_in_place,
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_ways(function, dynamic):
    others = SIGNS + [(x.repeat(2, 1)[:rows],) for (x,) in SIGNS for rows in (1, 5)] * dynamic
    assert_converts(as_operator(function), X, also=others, dynamic=[{0: Dim.DYNAMIC}] if dynamic else None)


def result_is_written(x):
    y = x + 1
    branch(x[0, 0] > 0, lambda: [y[0] * 2], lambda: [y[1]])[0].zero_()
    return [y[:, 0]]


def source_is_written(x):
    y = x + 1
    (z,) = branch(x[0, 0] > 0, lambda: [y * 2], lambda: [y])
    (z,) = branch(x[0, 1] > 0, lambda: [z], lambda: [z * 2])
    branch(x[0, 2] > 0, lambda: effect(y.zero_()))
    return [z]


def view_is_stored_in_its_twin(x):
    y = x[:, :3] + 1
    (z,) = branch(x[0, 0] > 0, lambda: [y * 2], lambda: [y.t()])
    return [y.copy_(z.clone()), z]


def results_share_memory(x):
    def inner():
        y = x + 1
        return [y, *branch(x[0, 1] > 0, lambda: [y.t().t()], lambda: [y * 2])]

    a, b = branch(x[0, 0] > 0, inner, lambda: [x * 2, x * 3])
    return [a.zero_(), b]


def reads_what_was_reshaped(x):
    y = x + 1
    branch(x[0, 0] > 0, lambda: effect(y.t_()))
    return [y]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (result_is_written, "share memory"),
        (source_is_written, "share memory"),
        (view_is_stored_in_its_twin, "share memory"),
        (results_share_memory, "share memory"),
        (reads_what_was_reshaped, "shape was changed in place"),
        (lambda x: branch(x[0, 0] > 0, lambda: [x], lambda: [x[0]]), "float32 of rank 2, and the other float32 of"),
        (lambda x: branch(x[0, 0] > 0, lambda: [x], lambda: [x.int()]), "the other int32"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(torch2tfl.ConversionError, match=message):
        convert(as_operator(function), X)


def test_sizes_that_are_equal_in_some_calls_only():
    """The runtime would go on writing to the first call's memory."""

    def function(x):
        a, b = x * 2, x - 1
        return branch(x[0, 0] > 0, lambda: [torch.ones(3, 4), torch.zeros(3, 4)], lambda: [a, b])

    others = [(sign * X.repeat(rows, 1),) for rows in (1, 2, 1, 9) for sign in (1, -1)]
    assert_converts(as_operator(function), X, also=others, dynamic=[{0: Dim.DYNAMIC}])


def test_state_that_one_way_writes():
    def count(total: torch.Tensor, x: torch.Tensor) -> None:
        branch(x[0, 0] > 0, lambda: effect(total[1:].add_(x[0, 1:])))

    op = torch.library.custom_op("branches::count", count, mutates_args=["total"])
    torch2tfl.register_decomp(op)(count)

    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(4))

        def forward(self, x):
            op(self.total, x)
            return x * self.total

    module = Counter().eval()
    model = torch2tfl.convert(module, (X,))
    for (x,) in SIGNS * 2:
        torch.testing.assert_close(model(x), module(x))


def in_a_row(x):
    for step in range(240):
        (x,) = branch(x[0, step % 4] > 0, lambda x=x: [(x @ WEIGHT).tanh() * 0.1 - x], lambda x=x: [x])
    return [x]


def early_exits(x, left=256):
    y = x + torch.nn.functional.linear(x, WEIGHT / 1000).tanh() + 0.01
    return branch(y[0, 0] > 1, lambda: [y * left], lambda: early_exits(y, left - 1)) if left else [y]


@pytest.mark.parametrize("function", [in_a_row, early_exits])
def test_many_branches(function):
    limit = sys.getrecursionlimit()
    assert_converts(as_operator(function), X, also=[(-X,), (X - 9,)], tolerance=1e-3)
    assert sys.getrecursionlimit() == limit
