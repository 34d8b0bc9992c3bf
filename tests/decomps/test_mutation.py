"""In-place operators, writes through views, and state."""

import io

import pytest
import torch
from torch import nn

import torch2tfl
from support.converting import RESOLVERS, Function, assert_converts, assert_same, runner


def view_then_base(x):
    y = x.clone()
    row = y[1]
    y.mul_(2)
    return row


def base_then_views(x):
    y = x + 1
    y[:, 1:3].mul_(2)
    y.t()[0] = 5
    y.view(-1)[::5] += 1
    y.diagonal().zero_()
    first, second = y.chunk(2, 1)
    second.sub_(first)
    return y, first


def reshape_that_copies(x):
    y = x.clone()
    y.t().reshape(-1).add_(1)
    y.t().contiguous().add_(1)
    return y


def reshape_that_shares(x):
    y = x.clone()
    y.reshape(-1).add_(1)
    y.contiguous().float().mul_(3)
    return y


def dropout_that_shares(x):
    y = x.clone()
    torch.dropout(y, 0.5, False).neg_()
    return y


def results_that_only_look_alike(x):
    y = x * 1
    z = y.sum([], keepdim=True).expand(3, 4) + 0
    (y + 0).add_(5)
    z[0] = 1
    return y, z


def constant_filled_in(x):
    grid = torch.zeros(3, 4)
    grid[1:, :2] = 7
    grid[0] = x[0]
    return grid


def shape_changed(x):
    y = x.clone()
    y.unsqueeze_(0).transpose_(0, 2)
    return y + 1


def into_out(x):
    out = torch.empty(3, 4)
    torch.add(x, x, out=out)
    whole = (x * 5).long()
    whole //= 2
    return out, whole.copy_(out)


PROGRAMS = [
    view_then_base,
    base_then_views,
    reshape_that_copies,
    reshape_that_shares,
    results_that_only_look_alike,
    dropout_that_shares,
    constant_filled_in,
    shape_changed,
    into_out,
]


@pytest.mark.parametrize("function", PROGRAMS)
def test_gives_what_eager_gives(function):
    assert_converts(function, torch.randn(3, 4))


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("function", PROGRAMS[:4])
def test_saved_program(function, decomposed):
    x, saved = torch.randn(3, 4), io.BytesIO()
    program = torch.export.export(Function(function), (x,))
    torch.export.save(program.run_decompositions() if decomposed else program, saved)
    saved.seek(0)
    want = function(x)
    got = runner(bytes(torch2tfl.convert(torch.export.load(saved), verify=False)))(x)
    assert_same(got, list(want) if isinstance(want, tuple) else [want])


def test_changing_an_input_warns():
    with pytest.warns(UserWarning, match="changes its input"):
        assert_converts(lambda x: x.add_(1) * 2, torch.randn(3))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.randn(3))
        self.register_buffer("window", torch.zeros(2, 3))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("odd", torch.tensor([False]))

    def forward(self, x):
        before = self.last.clone()
        self.last.copy_(x)
        self.window[0] = self.window[1]
        self.window[1] += x
        self.calls += 1
        self.odd.logical_not_()
        return before, self.window.sum(0) * self.calls, self.odd.clone()


@pytest.mark.parametrize("decomposed", [False, True])
def test_state_carries_over(decomposed):
    module, inputs = Stateful(), torch.randn(4, 3)
    program = torch.export.export(module, (inputs[0],))
    content = bytes(torch2tfl.convert(program.run_decompositions() if decomposed else program, verify=False))
    runs = [runner(content, resolver) for resolver in RESOLVERS.values()]
    for x in inputs:
        want = module(x)
        for run in runs:
            assert_same(run(x), want)


def test_state_that_overlaps_another_buffer_is_refused():
    module = Function(lambda x: x + module.whole.add_(1).sum() + module.row)
    module.register_buffer("whole", torch.zeros(2, 3))
    module.register_buffer("row", module.whole[0])
    with pytest.raises(torch2tfl.ConversionError, match="changes whole, which shares memory with row"):
        torch2tfl.convert(module, torch.ones(3), verify=False)


def test_a_buffer_transposed_in_place_is_refused():
    module = Function(lambda x: x + module.square.t_().flatten())
    module.register_buffer("square", torch.randn(2, 2))
    with pytest.raises(torch2tfl.ConversionError, match="strides of square"):
        torch2tfl.convert(module, torch.ones(4), verify=False)
