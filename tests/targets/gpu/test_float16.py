"""float16 on the GPU. SwiftShader has none, so the graph is run in PyTorch with every tensor rounded to it."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import torch2tfl
from support.gpu_files import answer, assert_close, assert_whole, module_of
from torch2tfl.ir import Interpreter
from torch2tfl.targets.gpu import target

KEPT = (torch.arange(12) >= 7).float()
LOWEST = torch.finfo(torch.float32).min
ROWS = randn(3, 12) * torch.tensor([[0.1], [1], [3e3]])
IMAGE = randn(2, 6, 3, 3) * 3e3


def centred(x, dims=-1):
    return x - x.mean(dims, keepdim=True)


NORMS = {
    "root and divide": (lambda x: centred(x) / (centred(x).pow(2).mean(-1, True) + 1e-5).sqrt(), ROWS),
    "var": (lambda x: centred(x) / torch.sqrt(x.var(-1, keepdim=True) + 1e-5), ROWS),
    "std": (lambda x: centred(x) / (x.std(-1, keepdim=True) + 1e-5), ROWS),
    "mean of squares less square of mean": (
        lambda x: centred(x) * ((x * x).mean(-1, True) - x.mean(-1, True) ** 2 + 1e-5).rsqrt(),
        ROWS,
    ),
    "sum over a count": (lambda x: x * (1e-6 + (x * x).sum(-1, True) / 12) ** -0.5, ROWS),
    "dropped axis": (lambda x: x * (x**2).mean(-1).add(1e-6).sqrt().reciprocal()[:, None], ROWS),
    "over everything": (lambda x: x / (x.square().mean() + 1e-6) ** 0.5, ROWS),
    "over channels": (lambda x: centred(x, 1) / (centred(x, 1).pow(2).mean(1, True) + 1e-6).sqrt(), IMAGE),
    "over pixels": (lambda x: centred(x, (2, 3)) * (x.var((2, 3), False, True) + 1e-5).rsqrt(), IMAGE),
    "over groups": (lambda x: x.view(2, 2, -1) / x.view(2, 2, -1).std(-1, keepdim=True), IMAGE),
    "normalize": (lambda x: F.normalize(x, dim=1), IMAGE),
    "length beyond float16": (lambda x: x / x.norm(dim=-1, keepdim=True).clamp(min=1e-4), randn(2, 2048) * 3e3),
    "cosine": (lambda x: F.cosine_similarity(x, x.roll(1, 1) + x), ROWS),
}
SURVIVORS = NORMS | {
    "layer norm": (lambda x: F.layer_norm(x, [12]), randn(3, 12) * 3000),
    "RMS norm": (
        lambda x: x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt(),
        randn(3, 12) * torch.tensor([[0.1], [1], [3e3]]),
    ),
    "multiplied mask": (lambda x, m: (x + (1 - m) * LOWEST).softmax(-1), randn(3, 12), KEPT),
    "row masked whole": (
        lambda x, m: x.masked_fill(m == 0, -1e9).softmax(-1),
        randn(2, 12),
        torch.stack([KEPT, 0 * KEPT]),
    ),
    "two masks": (
        lambda x, m: (x.masked_fill(m == 0, LOWEST) + (1 - m.roll(-1)) * -1e9).softmax(-1),
        randn(3, 12),
        KEPT,
    ),
    "attention": (lambda x, m: F.scaled_dot_product_attention(x, x, x, m[None] > 0), randn(2, 12, 4), KEPT),
}


def warnings_of(function, *args):
    findings = torch2tfl.check(module_of(function), args, target="gpu")
    assert findings
    return findings.targets[0].warnings


@pytest.mark.parametrize("name", SURVIVORS)
def test_masks_and_norms_survive_without_a_warning(name, monkeypatch):
    function, *args = SURVIVORS[name]
    results = []

    def rounded(tensors):
        return [x.half().float() if x is not None and x.is_floating_point() else x for x in tensors]

    class InFloat16(Interpreter):
        def call(self, node, inputs, attrs):
            return rounded(super().call(node, rounded(inputs), attrs))

    def watch(graph, examples):
        results.extend(InFloat16(graph)(*examples))
        return []

    monkeypatch.setattr(target, "TARGET", dataclasses.replace(target.TARGET, lints=(*target.TARGET.lints, watch)))
    assert warnings_of(function, *args) == []
    assert_close(results, answer(function, *args), 0.03)


@pytest.mark.parametrize("name", NORMS)
def test_scaled_norms_are_right_on_the_accelerator(name):
    assert_whole(*NORMS[name])


class Loud(nn.Module):
    def forward(self, x):
        grown = x.exp()
        return (grown + 1).sqrt()


class Scaled(nn.Module):
    def forward(self, x):
        return (x * 1e6).sin()


@pytest.mark.parametrize(
    ("module", "x", "lines"),
    [
        (Loud(), torch.full((3,), 12.0), ["grown = x.exp()"]),
        (Loud(), torch.full((3,), 11.0), []),
        (Scaled(), torch.full((3,), 1e-3), ["return (x * 1e6).sin()"]),
    ],
)
def test_an_overflow_is_named_once_where_it_starts(module, x, lines):
    assert [problem.code for problem in warnings_of(module, x)] == lines


def test_a_huge_input_is_named_once():
    assert len(warnings_of(lambda x: (x + 1).log(), torch.full((3,), 1e6))) == 1
