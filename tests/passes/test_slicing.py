"""Only what is read is computed. Each case checks the numbers, and the rows that the layers work on."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch2tfl
from support.converting import Apply, assert_converts, convert, inputs_of, lively, operators

torch.manual_seed(0)
TOKENS = torch.randn(1, 12, 16)


def layer_rows(content):
    pairs = zip(operators(content), inputs_of(content), strict=True)
    return [math.prod(inputs[0].ShapeAsNumpy()[:-1]) for name, inputs in pairs if name == "FULLY_CONNECTED"]


class Block(nn.Module):
    def __init__(self, width=16, causal=False):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 24), nn.GELU(), nn.Linear(24, width))
        self.causal = causal

    def forward(self, x, mask=None):
        q, k, v = (layer(x).unflatten(-1, (4, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


BLOCK, CAUSAL = lively(Block()), lively(Block(causal=True))
READERS = {
    "first token": (lambda x: BLOCK(x)[:, 0], 1),
    "last token": (lambda x: CAUSAL(x)[:, -1], 1),
    "a range": (lambda x: CAUSAL(x)[:, 3:7], 4),
    "two readers": (lambda x: (y := BLOCK(x))[:, 0] * y[:, 1].tanh(), 2),
    "constant positions": (lambda x: CAUSAL(x)[:, [7, 2, 7]], 3),
    "all as well": (lambda x: ((y := BLOCK(x)), y[:, 0]), 12),
    "nearly all": (lambda x: BLOCK(x)[:, 1:], 12),
    "a position that the result decides": (lambda x: (y := BLOCK(x))[0, y[0, :, 0].argmax()[None]], 12),
}


@pytest.mark.parametrize("name", READERS)
def test_rows_of_the_last_block(name):
    function, rows = READERS[name]
    assert_converts(function, TOKENS, also=[(TOKENS.flip(1),)])
    assert layer_rows(convert(function, TOKENS))[-3:] == [rows] * 3


def test_the_end_token_of_a_text():
    table = nn.Embedding(50, 16)

    def network(ids):
        return CAUSAL(table(ids))[torch.arange(1), ids.argmax(-1)]

    ids = torch.randperm(50)[None, :12]
    assert_converts(network, ids, also=[(ids.flip(1),)])
    assert layer_rows(convert(network, ids))[-3:] == [1] * 3


@pytest.mark.parametrize("position", [0, -1])
def test_dynamic_sizes_and_rows_masked_whole(position):
    def network(x, mask):
        return BLOCK(x, mask[:, None, None])[:, position]

    def example(batch, length):
        return torch.randn(batch, length, 16), torch.arange(length) < torch.arange(batch)[:, None] * 3

    sizes = {0: Dim("batch"), 1: Dim("length")}
    assert_converts(network, *example(2, 5), also=[example(1, 1), example(3, 9)], dynamic=[sizes, sizes])
    assert layer_rows(convert(network, *example(2, 5), dynamic=[sizes, sizes]))[-1] <= 2


@pytest.mark.parametrize("options", [{"target": "gpu"}, {"target": "micro"}, {"quantize": "dynamic-int8"}])
def test_other_targets_and_modes(options):
    model = torch2tfl.convert(Apply(lambda x: CAUSAL(x)[:, -1]).eval(), (TOKENS,), **options)
    assert sorted(layer_rows(bytes(model))) == [1, 1, 1, 1, 12, 12]


def test_packed_projections_become_layers_of_their_own():
    attention, x = lively(nn.MultiheadAttention(96, 2, batch_first=True)), torch.randn(1, 5, 96)
    remaining = assert_converts(lambda x: attention(x, x, x, need_weights=False)[0], x)
    assert remaining.count("FULLY_CONNECTED") == 4
    assert not {"SLICE", "MUL"} & set(remaining)


def test_unread_channels_are_not_stored():
    layer, x = nn.Linear(64, 1024), torch.randn(3, 64)
    assert assert_converts(lambda x: layer(x)[:, 100:110], x) == ["FULLY_CONNECTED"]
    assert len(convert(lambda x: layer(x)[:, 100:110], x)) < layer.weight.nbytes / 10


def test_a_tied_layer_is_not_cut():
    layer, x = nn.Linear(128, 128), torch.randn(3, 128)
    assert len(convert(lambda x: layer(layer(x))[:, :64], x)) < 1.1 * layer.weight.nbytes


def test_copies_of_one_layer_are_stored_once():
    layer = nn.TransformerEncoderLayer(96, 2, 128, batch_first=True)
    encoder, x = lively(nn.TransformerEncoder(layer, 3)), torch.randn(1, 5, 96)
    assert_converts(lambda x: encoder(x)[:, 0], x)
    assert len(convert(lambda x: encoder(x)[:, 0], x)) < 1.25 * sum(p.nbytes for p in layer.parameters())


def _cut(x, pick):
    axis = pick.randrange(x.ndim)
    length = x.shape[axis]
    start = pick.randrange(length)
    if pick.random() < 0.3:
        return x.index_select(axis, torch.tensor([start, 0]))
    return x.narrow(axis, start, pick.randint(1, max((length - start) // 2, 1)))


def _reshape(x, pick):
    axis = pick.randrange(x.ndim - 1)
    flat = x.flatten(axis, axis + 1)
    sizes = [size for size in range(1, 9) if flat.shape[axis] % size == 0]
    return flat.unflatten(axis, (pick.choice(sizes), -1))


def _layer(x, pick):
    weights = torch.linspace(pick.random(), 90, 8 * x.shape[-1]).sin().view(8, -1)
    return F.linear(x, weights / 2, weights[:, 0])


STEPS = [
    _cut,
    _reshape,
    _reshape,
    _layer,
    _layer,
    lambda x, pick: x.permute(pick.sample(range(x.ndim), x.ndim)),
    lambda x, pick: x - x.mean(pick.randrange(x.ndim), keepdim=True) / 2,
    lambda x, pick: x.softmax(pick.randrange(x.ndim)) + x,
    lambda x, pick: (x @ x.mT).tanh() @ x,
    lambda x, pick: torch.cat([x, x.sin()], pick.randrange(x.ndim)),
    lambda x, pick: x * _cut(x, pick).sum().cos(),
    lambda x, pick: x.cumsum(pick.randrange(x.ndim)).tanh(),
]


def pytest_generate_tests(metafunc):
    if metafunc.function is test_random_chain:
        metafunc.parametrize("seed", range(500 if metafunc.config.getoption("exhaustive") else 12))


def test_random_chain(seed):
    def network(x):
        pick = random.Random(seed)
        x = _layer(x, pick)
        for step in pick.choices(STEPS, k=pick.randint(1, 6)):
            x = step(x, pick)
        return [_cut(_cut(x, pick), pick) for _ in range(pick.randint(1, 2))]

    assert_converts(network, torch.randn(2, 4, 6, 4, generator=torch.Generator().manual_seed(seed)), tolerance=1e-3)


def test_a_range_that_may_be_empty_leaves_the_product_whole():
    layer, x = nn.Linear(16, 16), torch.randn(1, 200, 16)

    def first_rows(x, y):
        return (layer(x) @ x.mT)[:, : y.shape[0] - 1].sum(1)

    dynamic = [None, {0: Dim("count", min=1, max=100)}]
    assert_converts(first_rows, x, torch.ones(5), also=[(x, torch.ones(1))], dynamic=dynamic)


def test_long_products_of_integers():
    assert_converts(lambda q, k, v: q @ k.mT @ v, *torch.randint(3, (3, 3, 1024, 2), dtype=torch.int32))
