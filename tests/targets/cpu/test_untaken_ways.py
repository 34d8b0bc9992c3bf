"""Ways that hold only for the sizes that lead to them, with XNNPACK on and off."""

import pytest
import torch
from torch import nn

from support.converting import assert_converts, convert, operators

DENSE, CONV = nn.Linear(8, 4), nn.Conv1d(4, 4, 3)
ROWS = torch.randn(5, 4, generator=torch.Generator().manual_seed(0)).abs()
CALLS = [(ROWS * torch.where(torch.arange(5) < count, 1, -1)[:, None],) for count in (3, 0, 2, 5, 1, 2, 2, 0, 4)]


def nested(rows, x):
    if rows.shape[0] > 1:
        rows = rows * 2
        return DENSE(rows.reshape(8)) if rows.shape[0] == 2 else rows[2] + 1
    return rows[0] if rows.shape[0] else x[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda rows, x: DENSE(rows.view(1, 8).sin())[0] if rows.shape[0] == 2 else x[0],
        lambda rows, x: rows[3] if rows.shape[0] > 3 else x[0],
        lambda rows, x: x[0] if rows.shape[0] == 0 else rows.max(0).values + rows.softmax(0)[0],
        lambda rows, x: CONV(rows.T[None]).sum((0, 2)) if rows.shape[0] >= 3 else x[0],
        lambda rows, x: rows + x if rows.shape[0] == 5 else x,
        lambda rows, x: rows.topk(2, 0).values if rows.shape[0] >= 2 else x[:2],
        nested,
    ],
)
def test_only_the_way_taken_must_fit(function):
    assert_converts(lambda x: function(x[x[:, 0] > 0], x), *CALLS[0], also=CALLS[1:])


def test_static_ways_get_no_barrier():
    content = convert(lambda x: x.sin() if x.sum() > 0 else x.cos(), ROWS)
    assert [operators(content, way) for way in (1, 2)] == [["SIN"], ["COS"]]
