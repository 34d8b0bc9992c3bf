"""Tensors that `forward` keeps in plain attributes for its next call."""

import collections
import copy
import dataclasses
import types

import pytest
import torch
from torch import nn

import torch2tfl
from support.converting import operators


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


@dataclasses.dataclass(frozen=True)
class Memory:
    level: torch.Tensor


def recurrent(net, x):
    y, net.hidden = net.layer(x, net.hidden)
    return y


def detached(net, x):
    y, hidden = net.layer(x, net.hidden)
    net.hidden = tuple(part.detach() for part in hidden)
    return y


def smooth(net, x):
    net.level = 0.9 * net.level + x
    return net.level


def delay(net, x):
    net.past.append(x)
    return net.past.pop(0) + x


def window(net, x):
    net.frames.append(x)
    return torch.stack(list(net.frames)).sum(0)


def lazily(net, x):
    if not hasattr(net, "total"):
        net.total = torch.zeros_like(x)
    return net.total.add_(x) * 1


def flagged(net, x):
    if not net.ready:
        net.level, net.ready = torch.zeros_like(x), True
    return smooth(net, x)


def by_key(net, x):
    net.memory["sum"] = net.memory.get("sum", 0) + x
    return net.memory["sum"]


def new_dict(net, x):
    net.memory = {"a": net.memory["b"] + x, "b": net.memory["a"]}
    return net.memory["b"]


def by_layer(net, x):
    for state in net.states:
        x = state["h"] = (state["h"] + x).tanh()
    return x


def in_a_dataclass(net, x):
    net.memory = Memory(net.memory.level * 0.5 + x)
    return net.memory.level


def in_a_tuple(net, x):
    net.pair = net.pair[1].add_(x), net.pair[0]
    return net.pair[0] * 2


def spiking(net, x):
    net.potential = net.potential + x.abs()
    spikes = (net.potential > 6).float()
    net.potential = net.potential * (1 - spikes)
    return spikes + x


def beside_harmless_state(net, x):
    net.calls += 1
    net.table = torch.arange(4.0) if net.table is None else net.table
    net.attention = x.softmax(-1)
    net.logged = net.logged + net.attention.mean()
    return smooth(net, x) + net.table


def handed_on(net, x):
    y, net.older, net.old = net.older, net.old, x
    return y + x


def first_frame_differs(net, x):
    net.level = x if net.level is None else 0.9 * net.level + 0.1 * x
    return net.level


def peak(net, x):
    net.level = x if net.level is None else net.level.maximum(x)
    return net.level


def flagged_from_data(net, x):
    if not net.ready:
        net.level, net.ready, net.table = x, True, torch.arange(4.0)
    return smooth(net, x) + net.table


def echo(net, x):
    net.past = [torch.zeros_like(x)] * 5 if net.past is None else [*net.past[1:], x]
    return x + net.past[0]


def growing(net, x):
    net.past = [*net.past[-2:], x]
    return torch.stack(net.past).mean(0)


def counted(net, x):
    net.calls += 1
    return smooth(net, x) / net.calls


def ones(count):
    return [torch.ones(2, 4) for _ in range(count)]


def with_empty_buffer(module, name):
    module.register_buffer(name, None)
    return module


KEPT = {
    "lstm": lambda: Net(recurrent, layer=nn.LSTM(4, 3), hidden=(torch.randn(1, 3), torch.randn(1, 3))),
    "from None": lambda: Net(detached, layer=nn.LSTM(4, 3, 2), hidden=None),
    "submodules": lambda: nn.Sequential(*(Net(recurrent, layer=nn.GRU(4, 4), hidden=None) for _ in range(2))),
    "empty buffer": lambda: with_empty_buffer(Net(recurrent, layer=nn.GRU(4, 4)), "hidden"),
    "from a number": lambda: Net(smooth, level=0.5),
    "from a smaller tensor": lambda: Net(smooth, level=torch.randn(4)),
    "list": lambda: Net(delay, past=ones(5)),
    "full deque": lambda: Net(window, frames=collections.deque(ones(3), maxlen=3)),
    "empty deque": lambda: Net(window, frames=collections.deque(maxlen=3)),
    "no attribute": lambda: Net(lazily),
    "flag": lambda: Net(flagged, ready=False),
    "dict": lambda: Net(by_key, memory={}),
    "new dict": lambda: Net(new_dict, memory=dict(zip("ab", ones(2), strict=True))),
    "list of dicts": lambda: Net(by_layer, states=[{"h": h} for h in ones(2)]),
    "dataclass": lambda: Net(in_a_dataclass, memory=Memory(torch.ones(2, 4))),
    "helper": lambda: Net(lambda net, x: smooth(net.helper, x), helper=types.SimpleNamespace(level=torch.ones(2, 4))),
    "written in a tuple": lambda: Net(in_a_tuple, pair=tuple(ones(2))),
    "handed on": lambda: Net(handed_on, old=torch.ones(2, 4), older=torch.zeros(2, 4)),
    "first frame": lambda: Net(first_frame_differs, level=None),
    "like zeros for some inputs": lambda: Net(peak, level=None),
    "first frame behind a flag": lambda: Net(flagged_from_data, ready=False, level=torch.zeros(2, 4)),
    "first input is dropped": lambda: Net(echo, past=None),
    "shows late": lambda: Net(spiking, potential=0),
    "beside harmless state": lambda: Net(beside_harmless_state, level=0, calls=0, table=None, logged=torch.zeros(())),
}


@pytest.mark.parametrize("kind", KEPT)
def test_consecutive_calls_match(kind):
    module = KEPT[kind]().eval()
    before, reference = repr([vars(one) for one in module.modules()]), copy.deepcopy(module)
    model = torch2tfl.convert(module, torch.zeros(2, 4))
    assert repr([vars(one) for one in module.modules()]) == before
    for x in torch.randn(12, 2, 4, generator=torch.Generator().manual_seed(0)):
        torch.testing.assert_close(model(x), reference(x))


def rarely_assigned(net, x):
    if x.max() > 50:
        net.level = x
    return x + net.level


def rarely_in_a_list(net, x):
    if x.max() > 50:
        net.past[0] = x
    return x + net.past[0]


def rarely_returned(net, x):
    level = smooth(net, x)
    return level if x.max() > 50 else x


@pytest.mark.parametrize("forward", [rarely_assigned, rarely_in_a_list, rarely_returned])
def test_state_on_a_way_that_the_example_does_not_take(forward):
    module = Net(forward, level=torch.ones(2, 4), past=ones(1))
    model = torch2tfl.convert(module, torch.randn(2, 4))
    for scale in (1, 90, 1, 70, 1):
        x = scale * (1 + torch.rand(2, 4))
        torch.testing.assert_close(model(x), module(x))


def test_what_reaches_no_result_is_no_variable():
    model = torch2tfl.convert(KEPT["beside harmless state"](), torch.randn(2, 4))
    assert operators(bytes(model)).count("ASSIGN_VARIABLE") == 1


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (Net(growing, past=[]), "self.past"),
        (Net(counted, level=0, calls=0), "self.calls"),
    ],
)
def test_the_rest_is_refused_by_name(module, name):
    with pytest.raises(torch2tfl.ConversionError, match=f"changes {name}, and later"):
        torch2tfl.convert(module, torch.zeros(2, 4), verify=False)
