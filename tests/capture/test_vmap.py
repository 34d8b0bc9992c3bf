"""Code under torch.vmap."""

import pytest
import torch
from torch import nn, randn, vmap
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

from support.converting import assert_converts

DENSE, CONV = nn.Linear(4, 3), nn.Conv2d(2, 3, 3)


def mask(kept):
    """As transformers builds one from a function of batch, head, query and key."""

    def allowed(batch, head, query, key):
        return (key <= query) & kept[batch, key] | (key == 0)

    for at in reversed(range(4)):
        allowed = vmap(allowed, in_dims=tuple(0 if position == at else None for position in range(4)))
    with TransformGetItemToIndex():
        return allowed(torch.arange(kept.shape[0]), torch.arange(1), *[torch.arange(kept.shape[1])] * 2)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: vmap(torch.dot)(x, x), randn(3, 4)),
        (lambda x: vmap(vmap(lambda a, b: a * b + 1, (None, 0)), (0, None), 1)(x[0], x[1]), randn(3, 4)),
        (lambda x: vmap(lambda row: DENSE(row).softmax(0), 1, -1)(x), randn(4, 5)),
        (lambda x: vmap(lambda image: CONV(image).relu())(x), randn(2, 2, 5, 5)),
        (lambda x: vmap(lambda row: (row.sort().values, x.sum()), chunk_size=2)(x), randn(3, 4)),
        (lambda x: vmap(lambda one: (one * 2).add_(1).flatten().to(x.device))(x), randn(3, 2, 4)),
        (mask, torch.rand(2, 5) > 0.5),
    ],
)
def test_vmap(function, x):
    assert_converts(function, x)


def test_a_mask_of_dynamic_size():
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    assert_converts(mask, torch.rand(2, 5) > 0.5, also=[(torch.rand(3, 7) > 0.5,)], dynamic=[sizes])
