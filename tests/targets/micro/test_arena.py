"""The arena that is reported, and the order of operators that makes it small."""

import dataclasses
import itertools
import random

import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

import torch2tfl
from support.converting import Function, assert_same
from support.made_files import model_bytes, read
from support.micro_interpreter import least_arena, run
from torch2tfl.ir import Builder, Graph, Value
from torch2tfl.ops import tfl
from torch2tfl.targets.micro import scheduling, target
from torch2tfl.targets.micro.limits import MICRO
from torch2tfl.targets.micro.memory_planning import Buffer, planned_bytes


def content_of(module, x, mode=None):
    options = {"quantize": mode, "calibration": mode and [(x,)]}
    return bytes(torch2tfl.convert(module.eval(), (x,), target="micro", verify=False, **options))


class Branching(nn.Module):
    """As it is written, all the wide tensors are alive at once."""

    def __init__(self):
        super().__init__()
        self.widen = nn.ModuleList(nn.Conv2d(4, 32, window, padding="same") for window in (1, 3, 5, 7))
        self.narrow = nn.ModuleList(nn.Conv2d(32, 2, 1) for _ in self.widen)

    def forward(self, x):
        wide = [layer(x).relu() for layer in self.widen]
        return torch.cat([layer(y) for layer, y in zip(self.narrow, wide, strict=True)], 1)


def test_scheduling_lowers_the_arena(monkeypatch):
    module, x = Branching(), torch.randn(1, 4, 16, 16)
    scheduled = content_of(module, x)
    monkeypatch.setattr(target, "TARGET", dataclasses.replace(target.TARGET, before_writing=()))
    after, before = least_arena(scheduled, [x]), least_arena(content_of(module, x), [x])
    print(before, after)
    assert after < 0.4 * before
    assert_same(run(scheduled, [x])[0], [module(x).detach()])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(500))

    def forward(self, x):
        return self.total.add_(x) * 2


SIZED = {
    "one operator": (nn.ReLU, (2,), None),
    "many small operators": (lambda: nn.Sequential(*[nn.Linear(4, 4), nn.Tanh(), nn.ELU()] * 20), (1, 4), None),
    "many channels": (lambda: nn.Linear(4, 2000), (1, 4), "int8"),
    "scratch": (lambda: nn.ConvTranspose2d(4, 8, 2, 2), (1, 4, 12, 12), "int8"),
    "tables": (lambda: Function(lambda x: (x @ x.mT).softmax(-1).mean(0)), (3, 8, 8), "int16x8"),
    "loop": (lambda: nn.GRU(8, 64), (20, 8), None),
    "state": (Counting, (500,), None),
}


@pytest.mark.parametrize("name", SIZED)
def test_the_arena_is_enough_and_within_a_tenth(name):
    make, shape, mode = SIZED[name]
    content = content_of(make(), x := torch.randn(shape), mode)
    assert 1 <= MICRO.needs(read(content)).arena_bytes / least_arena(content, [x]) <= 1.1


def test_a_nested_graph_that_is_called_again_keeps_its_memory():
    model = schema.ModelT.InitFromPackedBuf(content_of(nn.GRU(8, 64), x := torch.randn(20, 8)), 0)
    model.subgraphs[0].operators *= 3
    content = model_bytes(model)
    assert 1 <= MICRO.needs(read(content)).arena_bytes / least_arena(content, [x]) <= 1.1


def test_the_planner_equals_comparing_all_pairs():
    rng = random.Random(0)
    for _ in range(100):
        starts = [rng.randrange(40) for _ in range(rng.randrange(60))]
        buffers = [Buffer(16 * rng.randint(1, 9), at, at + rng.choice([0, 1, 3, 30])) for at in starts]
        placed = []
        for size, first, last, _ in sorted(buffers, key=lambda buffer: buffer.size)[::-1]:
            offset = 0
            for start, end in sorted(span for *span, since, until in placed if since <= last and first <= until):
                offset = offset if start >= offset + size else max(offset, end)
            placed.append((offset, offset + size, first, last))
        assert planned_bytes(buffers) == max((end for _, end, _, _ in placed), default=0)


def tangle(rng, count):
    """Each step makes a vector of some length from one or two earlier ones."""
    values = [Value([64], torch.float32)]
    with Builder() as builder:
        while len(builder.nodes) < count:
            x, y = rng.choice(values[-8:]), rng.choice(values[-8:])
            if rng.random() < 0.3:
                values.append(tfl.concatenation([x, y], axis=0))
            elif rng.random() < 0.5:
                values.append(tfl.pad(x, before=[0], after=[4 * rng.randrange(40)]))
            else:
                values.append(tfl.slice(x, begin=[0], size=[rng.randint(1, min(x.shape[0], 40))]))
    return Graph(values[:1], builder.nodes, [values[-1], rng.choice(values)])


def is_in_order(nodes):
    positions = {node: at for at, node in enumerate(nodes)}
    return all(positions[x.node] < at for at, node in enumerate(nodes) for x in node.inputs if x.node)


def peak(graph):
    return max(scheduling._loads(graph))


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_the_best_of_all_orders(seed):
    graph = tangle(random.Random(seed), 7)
    orders = filter(is_in_order, itertools.permutations(graph.nodes))
    assert peak(scheduling._improved(graph)) == min(peak(dataclasses.replace(graph, nodes=one)) for one in orders)


def test_a_graph_of_many_windows_stays_valid_and_shrinks(monkeypatch):
    monkeypatch.setattr(scheduling, "WINDOW", 40)
    graph = tangle(random.Random(0), 300)
    result = scheduling.schedule(graph)
    assert len(result.nodes) == 300 and set(result.nodes) == set(graph.nodes) and is_in_order(result.nodes)
    assert peak(result) < peak(graph)
