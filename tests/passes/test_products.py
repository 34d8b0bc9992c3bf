"""Products in another order or form. Each case checks the numbers, and the operators that remain."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch2tfl
from support.converting import Apply, assert_converts, convert, lively, operators
from torch2tfl.passes import heads, streaming

torch.manual_seed(0)


def cross_attention(**options):
    attention = lively(nn.MultiheadAttention(128, 2, **options))
    return lambda queries, memory, mask=None: attention(queries, memory, memory, mask, need_weights=False)[0]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("batch", "queries", "layers"), [(1, 1, 2), (3, 2, 2), (1, 40, 4)])
def test_few_queries_spare_the_keys_their_projection(batch, queries, layers, bias):
    arguments = torch.randn(queries, batch, 128), torch.randn(40, batch, 128)
    assert assert_converts(cross_attention(bias=bias), *arguments).count("FULLY_CONNECTED") == layers


def test_few_queries_and_any_number_of_keys():
    def example(length, masked):
        return torch.randn(1, 2, 128), torch.randn(1, length, 128), (torch.arange(length) < masked)[None]

    dynamic = [None, {1: Dim("length")}, {1: Dim("length")}]
    others = [example(1, 0), example(5, 5)]
    remaining = assert_converts(cross_attention(batch_first=True), *example(9, 2), also=others, dynamic=dynamic)
    assert remaining.count("FULLY_CONNECTED") == 2


def test_keys_that_are_read_elsewhere_are_projected():
    layer = nn.Linear(128, 128)

    def network(queries, memory):
        keys = layer(memory)
        return queries @ keys.view(40, 2, 64).permute(1, 2, 0), keys

    assert assert_converts(network, torch.randn(2, 1, 64), torch.randn(40, 128)).count("BATCH_MATMUL") == 1


@pytest.mark.parametrize("perm", [(1, 2, 0), (2, 1, 0), (0, 2, 1), (1, 0, 2), (2, 0, 1), (0, 1, 2)])
def test_any_arrangement_of_a_layer_s_result(perm):
    layer, memory = nn.Linear(128, 128), torch.randn(40, 128)
    batch, rows, _ = ((40, 2, 64)[axis] for axis in perm)
    assert_converts(lambda x, y: x @ layer(y).view(40, 2, 64).permute(perm), torch.randn(batch, 1, rows), memory)


@pytest.mark.parametrize("first", [0, 1])
def test_a_mean_comes_before_the_layer(first):
    layer, x = nn.Linear(8, 6), torch.randn(2, 12, 8)
    remaining = assert_converts(lambda x: (x[..., :6] - layer(x.tanh()))[:, first:].mean(1), x)
    assert remaining.index("FULLY_CONNECTED") > max(at for at, name in enumerate(remaining) if name == "MEAN")
    assert assert_converts(lambda x: layer(x).relu().mean(1), x)[:2] == ["FULLY_CONNECTED", "MEAN"]


@pytest.mark.parametrize("mask_shape", [(1, 1, 1, 12), (1, 5, 12, 12), (12, 12)])
def test_long_attention_goes_head_by_head(monkeypatch, mask_shape):
    monkeypatch.setattr(heads, "CACHED", 240)
    monkeypatch.setattr(heads, "LEAST", 720)
    arguments = *torch.randn(3, 1, 5, 12, 4), torch.rand(mask_shape) < 0.2
    assert assert_converts(F.scaled_dot_product_attention, *arguments).count("SOFTMAX") == 3


@pytest.mark.parametrize(
    ("shape", "form"),
    [((1, 16), "BATCH_MATMUL"), ((2, 4, 8), "BATCH_MATMUL"), ((7, 7), "CONV_2D"), ((1, 18), "FULLY_CONNECTED")],
)
def test_layers_with_few_rows(monkeypatch, shape, form):
    network = lively(
        nn.Sequential(
            *(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256, bias=False), nn.ReLU()),
            *(nn.LayerNorm(256), nn.Linear(256, 5)),
        )
    )
    x = torch.randn(*shape, 256)
    assert operators(convert(network, x)).count("FULLY_CONNECTED") == 3
    monkeypatch.setattr(streaming, "CACHED", 2**17)
    assert assert_converts(network, x).count(form) == 3


@pytest.mark.parametrize("options", [{"target": "gpu"}, {"min_runtime": "2.14"}, {"quantize": "dynamic-int8"}])
def test_other_targets_and_modes_keep_their_layers(monkeypatch, options):
    monkeypatch.setattr(streaming, "CACHED", 2**10)
    model = torch2tfl.convert(Apply(nn.Linear(256, 64)).eval(), (torch.randn(16, 256),), **options)
    assert "FULLY_CONNECTED" in operators(bytes(model))
