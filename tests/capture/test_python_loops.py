"""Python loops that only the data ends. They stay loops in the file."""

import pytest
import torch
from torch.export import Dim

import torch2tfl
from support.deciding import Net, follows, inputs
from torch2tfl.fileformat.reader import read_file
from torch2tfl.model import file_of
from torch2tfl.pytorch.decisions import exploration

LOOPS = []


def loop(function):
    LOOPS.append(function)


@loop
def halving(net, x):
    while x.norm() > 1:
        x = x / 2
    return x


@loop
def with_counters(net, x):
    rounds, scale = 0, 1.0
    while x.abs().max().item() > 0.01 and rounds < 9:
        x, scale = net.dense(x).tanh() * scale * 0.1 + x * 0.4, scale * 0.5
        rounds += 1
    return x, rounds


@loop
def until_nothing_changes(net, x):
    last = None
    while True:
        x = (x.abs() + 1).sqrt()
        if last is not None and (x - last).abs().max() < 1e-2:
            return x + last
        last = x


@loop
def with_continue_and_else(net, x):
    odd = 0
    while x.norm() > 0.1:
        x = -x / 2
        if x[0, 0] > 0:
            continue
        odd += 1
        if odd > 3:
            break
    else:
        x = x + 5
    return x * odd if x.sum() > 0 else x


@loop
def in_place(net, x):
    y, rounds = x * 1, torch.tensor(0)
    row = y[0]
    while y.norm() > 1 and rounds < 5:
        y /= 2
        rounds += 1
        net.calls += 1
    return y + row + rounds + net.calls


@loop
def a_long_range_with_a_break(net, x):
    for step in range(1, 1000):
        x = x * 0.7 + 0.01 / step
        if x.norm() < 0.3:
            break
    return x, step


@loop
def a_range_from_the_data(net, x):
    total = x
    for step in range(int(x.abs().sum())):
        total = total * 0.9 + step
    return total


@loop
def within_each_other(net, x):
    y = x
    while x.norm() > 1:
        x, y = x / 3, y + x
        while y.norm() > 2:
            y = y / 2
    return x + y


@loop
def on_one_way_and_in_a_bounded_loop(net, x):
    def shrunk(x):
        while x.norm() > 1:
            x = x / 2
        return x

    for layer in net.layers[:2]:
        x = layer(x * 4)
        x = shrunk(x) if x.sum() > 0 else x
    return x


@loop
def filling_a_tensor(net, x):
    tokens, length = torch.zeros(40, dtype=torch.long), 0
    while x.norm() > 0.1:
        tokens[length] = x[0].argmax() + 1
        x, length = x.flip(1) / 2, length + 1
    return tokens, length


@pytest.mark.parametrize("function", LOOPS, ids=lambda function: function.__name__)
def test_they_are_rolled(function):
    torch.manual_seed(0)
    count, notices = follows(Net(function, calls=torch.zeros(())))
    assert count <= 12 and not notices


def test_with_a_dynamic_size():
    calls = [x for rows in (3, 1, 7) for x in inputs(rows, 4)[::3]]
    follows(Net(LOOPS[0]), calls, dynamic_shapes=({0: Dim("rows")},))


def test_a_verified_file_has_a_while():
    model = torch2tfl.convert(Net(LOOPS[0]), (torch.ones(3, 4),))
    assert any(op.name == "WHILE" for op in read_file(file_of(model).path).operators())


def test_one_that_goes_through_layers_is_unrolled():
    def function(net, x):
        depth = 0
        while depth < 8 and x.norm() > 0.5:
            x = [*net.layers, *net.layers][depth](x)
            depth += 1
        return x

    assert follows(Net(function))[0] == 8


def drawing(net, x):
    while (noise := torch.randn(4)).norm() > x.norm():
        x = x + noise
    return x


def shrinking(net, x):
    while x.sum() > 1:
        x = x[x > x.min()]
    return x.sum()


@pytest.mark.parametrize("function", [drawing, shrinking])
def test_others_are_refused(function, monkeypatch):
    monkeypatch.setattr(exploration, "DEEPEST", 8)
    with pytest.raises(torch2tfl.ConversionError, match="loop with no bound") as caught:
        torch2tfl.convert(Net(function), (torch.ones(3, 4),))
    assert caught.value.problems[0].code.startswith("while")
