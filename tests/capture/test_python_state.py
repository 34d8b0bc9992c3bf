"""Python that a graph does not hold: state, random draws, caught errors, caches, and the caller's settings."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import random
import re
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import torch2tfl
from support.converting import Apply, operators
from torch2tfl import ConversionError

TABLES = {}
last_table = None
global_calls = 0


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.register_buffer(name, part) if isinstance(part, torch.Tensor) else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


@dataclasses.dataclass(slots=True)
class Clock:
    ticks: int = 0

    def tick(self):
        self.ticks += 1
        return self.ticks


def assert_follows(module, calls=3):
    """Consecutive calls match, with no notice."""
    reference = copy.deepcopy(module).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = torch2tfl.convert(module, torch.zeros(2, 4))
    for x in torch.randn(calls, 2, 4):
        torch.testing.assert_close(model(x), reference(x))
    return model


def with_empty_buffer(module, name):
    module.register_buffer(name, None)
    return module


def counting(effect):
    def forward(net, x):
        net.calls += 1
        return effect(x, net.calls)

    return Net(forward, calls=0)


def toggle(net, x):
    net.odd = not net.odd
    return x if net.odd else -x


def first_frame(net, x):
    net.first = x if net.first is None else net.first
    return x - net.first


def window(net, x):
    net.frames.append(x)
    return x if len(net.frames) < 300 else x - net.frames[0]


def ring(net, x):
    old, net.ring[net.at] = net.ring[net.at], x
    net.at = (net.at + 1) % len(net.ring)
    return x + old


def joined(net, x):
    net.past = x if net.past is None else torch.cat([net.past, x])
    return x if len(net.past) < 50 else -x


def count_in_numpy(net, x):
    net.calls += 1
    return x if net.calls[0] < 30 else -x


def count_in_a_dict(net, x):
    net.memory["calls"] = net.memory.get("calls", 0) + 1
    return x * net.memory["calls"]


def warm_up_globally(net, x):
    global global_calls
    global_calls += 1
    return x * (global_calls > 20)


def initialise_from_data(net, x):
    if not net.ready:
        net.mean.copy_(x.mean(0))
        net.ready = True
    return x - net.mean


STATEFUL = {
    "warm-up": (lambda: counting(lambda x, n: x * 0.5 if n <= 8 else x), "self.calls"),
    "one late call": (lambda: counting(lambda x, n: -x if n == 5000 else x), "self.calls"),
    "every 100th": (lambda: counting(lambda x, n: x if n % 100 else -x), "self.calls"),
    "a stretch": (lambda: counting(lambda x, n: -x if 100 < n < 120 else x), "self.calls"),
    "one epoch": (lambda: counting(lambda x, n: -x if n // 700 == 3 else x), "self.calls"),
    "steps": (lambda: counting(lambda x, n: x * (1 + n // 5000)), "self.calls"),
    "through math": (lambda: counting(lambda x, n: x * math.floor(math.log10(n))), "self.calls"),
    "flag": (lambda: Net(toggle, odd=False), "self.odd"),
    "first frame": (lambda: Net(first_frame, first=None), "self.first"),
    "first frame in a buffer": (lambda: with_empty_buffer(Net(first_frame), "first"), "self.first"),
    "deque": (lambda: Net(window, frames=collections.deque(maxlen=300)), "self.frames"),
    "list": (lambda: Net(window, frames=[]), "self.frames"),
    "ring": (lambda: Net(ring, ring=[0] * 40, at=0), "self.ring"),
    "growing tensor": (lambda: Net(joined, past=None), "self.past"),
    "growing buffer": (lambda: nn.Sequential(Net(joined, past=torch.ones(1, 4))), "self.0.past"),
    "shrinking list": (lambda: Net(lambda net, x: x * (net.left.pop() if net.left else 0), left=[1] * 30), "self.left"),
    "array": (lambda: Net(count_in_numpy, calls=np.zeros(1)), "self.calls.flat[0]"),
    "dict": (lambda: Net(count_in_a_dict, memory={}), "self.memory['calls']"),
    "submodule": (lambda: nn.Sequential(nn.ReLU(), Net(toggle, odd=True)), "self.1.odd"),
    "helper": (lambda: Net(lambda net, x: x * (net.clock.tick() < 99), clock=Clock()), "self.clock.ticks"),
    "record": (lambda: Net(lambda net, x: toggle(net.one, x), one=types.SimpleNamespace(odd=True)), "self.one.odd"),
    "global": (lambda: Net(warm_up_globally), "global_calls"),
    "set up from data": (lambda: Net(initialise_from_data, ready=False, mean=torch.zeros(4)), "self.ready"),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_state_that_matters_is_refused_by_name(kind):
    make, name = STATEFUL[kind]
    with pytest.raises(ConversionError, match=f"changes {re.escape(name)}, and later"):
        torch2tfl.convert(make(), torch.zeros(2, 4), verify=False)
    assert global_calls == 0


def lazy_table(net, x):
    if net.table is None or net.length < x.shape[1]:
        net.table, net.length = torch.arange(x.shape[1]).sin(), x.shape[1]
    return x + net.table


def lazy_buffer(net, x):
    if getattr(net, "table", None) is None:
        net.register_buffer("table", torch.arange(4.0))
    return x + net.table


def keep_attention(net, x):
    net.attention = x.softmax(-1)
    net.history.append(net.attention)
    return net.attention * x


def log_sometimes(net, x):
    net.calls += 1
    if net.calls % 100 == 0:
        net.log.append(f"{net.calls} calls")
    return x + 1


def fill_once(net, x):
    if not net.ready:
        net.table.copy_(torch.arange(4.0))
        net.ready = True
    return x + net.table


def count_beside_a_buffer(net, x):
    net.calls += 1
    net.total = net.total + x
    net.peak.copy_(net.peak.maximum(x))
    return net.total + net.peak


def all_at_once(net, x):
    net.calls += 1
    return lazy_table(net, keep_attention(net, x))


HARMLESS = {
    "cache": lambda: Net(lazy_table, table=None, length=0),
    "new buffer": lambda: Net(lazy_buffer, other=torch.ones(4)),
    "empty buffer": lambda: with_empty_buffer(Net(lazy_table, length=0), "table"),
    "attention": lambda: Net(keep_attention, history=[]),
    "counter": lambda: counting(lambda x, n: x + 1),
    "warm-up that is over": lambda: counting(lambda x, n: x * 0.5 if n <= 0 else x + 1),
    "logging": lambda: Net(log_sometimes, calls=0, log=[]),
    "filled buffer": lambda: Net(fill_once, ready=False, table=torch.zeros(4)),
    "buffers": lambda: Net(count_beside_a_buffer, calls=0, total=torch.zeros(2, 4), peak=torch.zeros(2, 4)),
    "all": lambda: Net(all_at_once, calls=0, history=[], table=None, length=0),
    "helper": lambda: Net(lambda net, x: (net.clock.tick(), x + 1)[1], clock=Clock()),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("kind", HARMLESS)
def test_harmless_state_converts_and_is_left_as_it_was(kind):
    module = HARMLESS[kind]()
    before = repr(vars(module))
    assert_follows(module)
    assert repr(vars(module)) == before


@functools.lru_cache
def cached_table(length):
    return torch.arange(length).sin()


def table_in_a_dict(length):
    return TABLES.setdefault(length, torch.arange(length).sin())


def table_in_a_global(length):
    global last_table
    if last_table is None:
        last_table = torch.arange(length).sin()
    return last_table


def table_in_a_default(length, tables={}):  # noqa: B006
    return tables.setdefault(length, torch.arange(length).sin())


class Tables:
    table = None

    @classmethod
    def of(cls, length):
        cls.table = torch.arange(length).sin() if cls.table is None else cls.table
        return cls.table

    @staticmethod
    @functools.cache
    def pair(length):
        return torch.arange(length).sin(), length


@pytest.mark.parametrize(
    "table",
    [cached_table, table_in_a_dict, table_in_a_global, table_in_a_default, Tables.of, lambda n: Tables.pair(n)[0]],
)
def test_caches_are_not_left_with_fake_tensors(table):
    assert_follows(Net(lambda net, x: x + table(x.shape[1])))
    assert type(table(4)) is torch.Tensor


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (lambda net: random.random(), "random"),
        (lambda net: np.random.rand(), "numpy.random"),
        (lambda net: net.generator.random(), "self.generator"),
    ],
)
def test_a_python_draw_gets_a_notice(draw, name):
    module, state = (
        Net(lambda net, x: x * 2 if draw(net) < 2 else x, generator=np.random.default_rng(0)),
        random.getstate(),
    )
    with pytest.warns(UserWarning, match=f"draws from {name}"):
        torch2tfl.convert(module, torch.randn(4))
    assert random.getstate() == state


@pytest.mark.parametrize(
    "is_large", [lambda x: x.max() > 10, lambda x: x.max().item() > 10, lambda x: x.numpy().max() > 10]
)
def test_a_decision_whose_errors_are_swallowed_is_followed(is_large):
    def tolerant(net, x):
        with contextlib.suppress(Exception):
            x = x / 255 if is_large(x) else x
        return x * 2

    module = Net(tolerant)
    model = torch2tfl.convert(module, torch.randn(4))
    for x in (torch.ones(4), torch.full((4,), 200.0)):
        torch.testing.assert_close(model(x), module(x))


def test_an_error_that_eager_pytorch_raises_too_may_be_caught():
    def flattened(net, x):
        try:
            return x.t().view(-1)
        except (RuntimeError, ValueError):
            return x.t().reshape(-1)

    assert_follows(Net(flattened))


class Merging(nn.Linear):
    """As LoRA does, it adds to its weight in eval mode."""

    def __init__(self, merge):
        super().__init__(4, 4)
        self.merge, self.merged = merge, False

    def train(self, mode=True):
        if not mode and not self.merged:
            self.merge(self.weight)
            self.merged = True
        return super().train(mode)


@pytest.mark.parametrize("merge", [lambda w: w.data.add_(1), lambda w: setattr(w, "data", w.data + 1)])
def test_an_override_of_train_runs_on_a_copy(merge):
    module = nn.Sequential(Merging(merge), nn.Dropout())
    weight = module[0].weight.clone()
    assert_follows(module)
    assert module[0].training and not module[0].merged and torch.equal(module[0].weight, weight)


def test_a_training_loop_named_train_is_no_override():
    class Trainer(nn.Dropout):
        def train(self, loader, epochs):
            raise AssertionError

    x = torch.randn(4)
    assert torch.equal(torch2tfl.convert(Trainer(), x)(x), x)


def delayed(net, x):
    old, net.last = net.last, x
    net.calls = net.calls + 1
    return torch.where(net.calls > 30, old, x)


@pytest.mark.parametrize("wrap", [lambda net: net, nn.Sequential])
def test_buffers_that_are_assigned_to_are_kept(wrap):
    assert_follows(wrap(Net(delayed, last=torch.zeros(2, 4), calls=torch.zeros(()))), calls=40)


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        module, x = nn.Linear(4, 4), torch.randn(2, 4)
        torch.testing.assert_close(torch2tfl.convert(module, x)(x), module(x))


def masked(net, x):
    net.dense.weight.data *= net.mask
    return net.dense(x)


def masked_by_assignment(net, x):
    net.dense.weight.data = net.dense.weight.data * net.mask
    return net.dense(x)


def decayed(net, x):
    net.dense.weight.data *= 0.5
    return net.dense(x)


def binarised(net, x):
    original = net.dense.weight.data
    net.dense.weight.data = original.sign()
    y = net.dense(x)
    net.dense.weight.data = original
    return y + net.dense(x)


def signs_of_the_input(net, x):
    y = x + 0
    y.data = y.data.sign()
    return net.dense(y) + y


@pytest.mark.parametrize("forward", [signs_of_the_input, masked, masked_by_assignment, decayed, binarised])
def test_weights_changed_through_data(forward):
    module = Net(forward, dense=nn.Linear(4, 4), mask=torch.ones(4, 4).tril())
    weight = module.dense.weight.clone()
    reference, model = copy.deepcopy(module), torch2tfl.convert(module, torch.randn(2, 4))
    for x in torch.randn(3, 2, 4):
        torch.testing.assert_close(model(x), reference(x))
    assert torch.equal(module.dense.weight, weight)


def test_a_write_that_changes_nothing_leaves_a_weight_constant():
    module = Net(masked, dense=nn.Linear(4, 4), mask=torch.ones(4, 4).tril())
    module(torch.randn(2, 4))
    assert operators(bytes(assert_follows(module))) == ["FULLY_CONNECTED"]


@pytest.mark.parametrize(
    "make",
    [itertools.count, lambda: itertools.cycle(range(99)), lambda: iter(range(99)), lambda: (i for i in range(99))],
)
def test_an_iterator_is_state(make):
    class WarmUp(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = make()

        def forward(self, x):
            return x * (0.5 if next(self.steps) < 50 else 1)

    with pytest.raises(torch2tfl.ConversionError, match=r"iterator self\.steps"):
        torch2tfl.convert(WarmUp(), torch.randn(4))


def test_a_large_array_is_state():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.counts = np.ones(1000)

        def forward(self, x):
            self.counts[0] += 1
            return x * float(self.counts[0])

    with pytest.raises(torch2tfl.ConversionError, match=r"self\.counts"):
        torch2tfl.convert(module := Counting(), torch.randn(4), verify=False)
    assert module.counts[0] == 1


def test_a_model_that_mentions_a_c_library():
    soundfile = pytest.importorskip("soundfile")
    library = soundfile._snd
    model = torch2tfl.convert(Apply(lambda x: x * 2 if library else x), torch.ones(3))
    assert model(torch.ones(3)).tolist() == [2, 2, 2]
