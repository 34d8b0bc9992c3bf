"""Sizes that depend on the data: each case runs with some rows, one, none and all."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support.converting import assert_converts

WEIGHT, BIAS = torch.randn(3, 4), torch.randn(3)


def with_hits(count, rows=6):
    x = -torch.rand(rows, 4) * 3 - 0.1
    x[torch.randperm(rows)[:count]] *= -1
    return (x,)


def kept(x):
    return x[x[:, 0] > 0]


def doubled(x):
    y = x.clone()
    y[x > 0] = x[x > 0] * 2
    y[x[:, 0] > 0] += 1
    return y


def first_rows(x):
    count, width = torch.stack([(x[:, 0] > 0).sum(), (x[0] > 0).sum()]).tolist()
    torch._check(count >= 0)
    torch._check(width >= 0)
    return x[:count], torch.ones(count, width), torch.arange(count)


CASES = {
    "nonzero": lambda x: ((x > 0).nonzero(), x.relu().argwhere(), torch.where(x > 0)),
    "nonzero_static": lambda x: (x > 0).nonzero_static(size=5, fill_value=-7),
    "masks": lambda x: (x[x > 0], x.masked_select(x[:, :1] > 0), x.t()[:, x[:, 0] > 0], x[x[:, 0] > 0, 1]),
    "one mask twice": lambda x: kept(x) * x.exp()[x[:, 0] > 0],
    "two masks in turn": lambda x: kept(kept(x) - 1),
    "write": doubled,
    "item": first_rows,
    "linear": lambda x: F.linear(kept(x), WEIGHT, BIAS).relu(),
    "product": lambda x: (kept(x) @ kept(x).t(), kept(x).t() @ kept(x)),
    "batched product": lambda x: (
        kept(x)[:, None] @ kept(x)[..., None],
        kept(x) @ x.t(),
        kept(x).view(-1, 2, 2) @ x[:2],
    ),
    "convolution": lambda x: F.max_pool2d(F.conv2d(kept(x).view(-1, 1, 2, 2), WEIGHT.view(3, 1, 2, 2), padding=1), 2),
    "layer_norm": lambda x: F.gelu(F.layer_norm(kept(x), [4])),
    "cat": lambda x: (torch.cat([kept(x), x]), torch.cat([kept(x), kept(x)], 1), torch.stack(kept(x).unbind(1))),
    "sum": lambda x: (kept(x).sum(), kept(x).sum(0), kept(x).mean(1), kept(x).amax(1), kept(x).argmax(1)),
    "cumsum": lambda x: (kept(x).cumsum(0), kept(x).cumsum(1), kept(x).flip(0)),
    "softmax": lambda x: (kept(x).softmax(1), kept(x).softmax(0), kept(x).log_softmax(1)),
    "reshape": lambda x: (
        kept(x).flatten(),
        kept(x).view(-1, 2, 2).permute(2, 0, 1),
        kept(x)[:, None].expand(-1, 2, -1),
    ),
    "slice": lambda x: (kept(x)[:, 1:3], kept(x)[:2], kept(x)[:, ::2], F.pad(kept(x), (1, 1, 1, 0))),
    "index": lambda x: (kept(x)[:, [2, 0]], kept(x)[kept(x)[:, 1].argsort()], kept(x).gather(1, kept(x).argsort(1))),
    "sort": lambda x: (kept(x).sort(0), kept(x).topk(2, 1)),
    "scatter": lambda x: (
        x.index_add(0, kept(x)[:, 0].long(), kept(x)),
        kept(x).index_fill(1, x[0, :1].long().abs(), 1),
    ),
    "unique": lambda x: x[x > 0].long().unique(return_inverse=True, return_counts=True),
    "unique rows": lambda x: (kept(x) > 1).long().unique(dim=0, return_inverse=True, return_counts=True),
    "consecutive": lambda x: x[x > 0].long().unique_consecutive(return_inverse=True, return_counts=True),
    "repeat_interleave": lambda x: (
        x.repeat_interleave(x[:, 0].relu().ceil().long(), 0),
        kept(x).repeat_interleave(2, 0),
    ),
    "bincount": lambda x: (x[x > 0].long().bincount(), x.flatten().abs().long().bincount(minlength=9)),
}


@pytest.mark.parametrize("name", CASES)
def test_any_number_of_rows(name):
    assert_converts(CASES[name], *with_hits(3), also=[with_hits(0), with_hits(1), with_hits(6), with_hits(0)])


@pytest.mark.parametrize("name", ["nonzero", "nonzero_static", "write", "unique", "repeat_interleave"])
def test_with_a_dynamic_input(name):
    also = [with_hits(0, 1), with_hits(1, 1), with_hits(5, 9)]
    assert_converts(CASES[name], *with_hits(3), dynamic=[{0: Dim.DYNAMIC}], also=also)


def test_nonzero_static_keeps_static_shapes():
    assert "WHERE" not in assert_converts(CASES["nonzero_static"], *with_hits(3))
