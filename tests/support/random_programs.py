"""Random models whose Python decides on tensors' values, each from a seed.

All of a function's tensors `a`, `b` and `c` have the input's shape, so any statement may follow any other.
"""

import copy
import linecache
import random
import re
import warnings

import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import torch2tfl
from support.converting import RESOLVERS, assert_same, runner

HEAD = """\
import types
import torch
from torch import nn

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("last", torch.ones(4))
        self.plain = torch.full((4,), 0.5)
        self.seen = 0
"""
START = """\
a, b, c = x * 1, x.sin(), x.flip(1)
n, scale, flag, extra = 0, 1.0, False, None
parts, found, named, box = [a + 1, b * 2], [], {"k": c - 1}, types.SimpleNamespace(t=x.cos(), count=1)"""

TENSORS = [
    "{t} + {u}",
    "{t}.tanh() * 2",
    "{t} - 0.7",
    "-{t}",
    "{t}.clone()",
    "self.layers[{k}]({t})",
    "self.layers[n % 3]({t})",
    "self.layers[{t}[0, :3].argmax()]({u})",
    "{t} * scale + n",
    "{t} * box.count",
    "{t} + {u}.mean().item()",
    "{t} + int({u}[0, 0].clamp(-2, 2))",
    "{t} + len({u}[{u}[:, 0] > 0])",
    "{t} + {u}[{u}[:, 1] > 0].sum(0)",
    "parts[{j}] + {t}",
    "parts[n % 2] * 1",
    "named['k'] - {t}",
    "box.t + {t}",
    "{t} + len(found)",
    "{t} + sum(found)",
    "({t} if extra is None else {t} + extra)",
    "torch.zeros_like({t})",
    "{t}.t().contiguous().t()",
    "{t} + self.total",
    "{t} * self.last",
    "{t} + self.plain",
]
TESTS = [
    "{t}.sum() > {v}",
    "{t}[0, {k}] < {v}",
    "{t}.mean().item() > {v}",
    "float({t}.max()) > 1 + {v}",
    "({t} > 2).any()",
    "int(({t}[0] > 0).sum()) == 2",
    "len({t}[{t}[:, 0] > 0]) > 1",
    "{t}[{t} > 1.5].numel() == 0",
    "{t}[0].argmax() == {k}",
    "{t}[0].argmin().item() in (0, 3)",
    "{t}.sum() > x.shape[0]",
    "self.total.sum() > {v}",
    "self.plain[0] > {v}",
]
PLAIN_TESTS = ["flag", "n > 0", "n % 2 == 0", "found", "extra is not None", "scale < 1", "box.count == 2"]
STATEMENTS = [
    "{t} += {u} * 0.5",
    "{t}[:, {k}] = {u}[:, 0] + 1",
    "{t}[0].mul_(-1)",
    "{t}.relu_()",
    "{t}[{t} > 1] = 0.25",
    "{t}, {u} = {u}, {t}",
    "n += 1",
    "n += 2",
    "scale *= 0.5",
    "flag = not flag",
    "flag = True",
    "extra = {t} * 0.5",
    "extra = None",
    "parts[{j}] = {t} * 0.5",
    "parts.reverse()",
    "found.append({t} * 0.25)",
    "named['k'] = {t} + 0.5",
    "box.t = {t} - 1",
    "box.count += 1",
    "self.total += {t}.mean(0).tanh()",
    "self.total.mul_(0.5)",
    "self.last = {t}[0].cos()",
    "self.plain = {t}[-1].sin()",
    "self.seen += 1",
    "assert {t}.abs().max() < 1e30, 'too large'",
    "if {t}.isnan().any(): raise ValueError(f'NaN after {{n}}')",
    "for row in {t}[:2][{t}[:2, 0] > 0]: {u} = {u} + row",
]


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names, self.is_rolled = 0, False

    def fill(self, templates):
        if self.is_rolled:  # only tensors and numbers may change from round to round, and they may not share memory
            templates = [
                one for one in templates if not re.search(r"flag =|extra =|append|reverse|\w\} = \{u\}, ", one)
            ]
        t, u = self.random.sample("abc", 2)
        numbers = {"j": self.random.randrange(2), "k": self.random.randrange(3), "v": self.random.choice([-0.3, 0.1])}
        return self.random.choice(templates).format(t=t, u=u, **numbers)

    def test(self):
        if self.budget <= 0 or self.random.random() < 0.15:
            return self.fill(PLAIN_TESTS)
        self.budget -= self.rounds
        form = self.random.choice(["{}"] * 5 + ["not {}", "{} and {}", "{} or {}"])
        return form.format(self.fill(TESTS), *(self.test() for _ in range(form.count("{}") - 1)))

    def tensor(self):
        draw = self.random.random()
        if draw < 0.15 and self.callees:
            return self.fill([self.callees.pop()])
        return (
            f"({self.fill(TENSORS)} if {self.test()} else {self.fill(TENSORS)})" if draw < 0.25 else self.fill(TENSORS)
        )

    def block(self, depth, in_loop, length=None):
        return [line for _ in range(length or self.random.randint(1, 2)) for line in self.statement(depth, in_loop)]

    def inner(self, depth, in_loop, may_leave=True):
        exits = ["break", "continue"] * 2 * in_loop + [f"return {self.fill(TENSORS[:6])}"]
        lines = self.block(depth + 1, in_loop)
        return _indented(lines + [self.random.choice(exits)] * (may_leave and self.random.random() < 0.25))

    def statement(self, depth, in_loop):
        draw = self.random.random() + 0.12 * depth + (self.budget <= 0) * 0.35
        if draw < 0.4:
            lines = [f"if {self.test()}:", *self.inner(depth, in_loop)]
            if self.random.random() < 0.25:
                lines += [f"elif {self.test()}:", *self.inner(depth, in_loop)]
            return [*lines, "else:", *self.inner(depth, in_loop)] if self.random.random() < 0.4 else lines
        if draw < 0.52 and not in_loop:
            return self.loop(depth)
        return [
            self.fill(STATEMENTS) if self.random.random() < 0.55 else f"{self.random.choice('abc')} = {self.tensor()}"
        ]

    def loop(self, depth):
        self.names, self.rounds = self.names + 1, 2
        i = f"i{self.names}"
        head = self.random.choice(
            [
                [f"for {i} in range(2):"],
                [f"for {i}, layer in enumerate(self.layers[:2]):", "    a = layer(a)"],
                [f"{i} = 0", f"while {i} < 2:", f"    {i} += 1"],
                [f"{i} = 0", f"while {i} < 2 and {self.fill(TESTS)}:", f"    {i} += 1"],
                [f"for {i} in range(int((b[0, :2] > 0).sum())):", f"    c = c + {i}"],
                [f"{i} = a.abs() * 4", f"while {i}.max() > 1:", f"    {i} = {i} / 3"],
                [f"{i} = a.abs() * 4", "for _ in range(500):", f"    {i} *= 0.3", f"    if {i}.max() < 1: break"],
            ]
        )
        self.is_rolled = "abs" in head[0]
        self.budget *= not self.is_rolled or self.random.random() < 0.3
        lines = [*head, *self.inner(depth - 1, True, may_leave=False)]
        self.is_rolled = False
        self.rounds = 1
        return [*lines, "else:", f"    {self.fill(STATEMENTS)}"] if self.random.random() < 0.15 else lines

    def function(self, name, budget, callees=()):
        self.budget, self.rounds, self.callees = budget, 1, list(callees)
        lines = [*START.splitlines(), *self.block(0, False, budget)]
        ends = " + ".join(self.fill([one]) for one in self.callees) or "0"
        uses = self.random.sample(
            ["n", "scale", "flag", "parts[0]", "named['k']", "box.t * box.count", "sum(found)"], 3
        )
        lines.append(f"return a + b * 0.5 - c * 0.25 + {' + '.join(uses)} + {ends}")
        return _indented([f"def {name}(self, x):", *_indented(lines)])

    def source(self):
        callees = [one for one in ("self.part({t})", "self.helper({t})") if self.random.random() < 0.3]
        lines = ["class Part(Base):", *self.function("forward", 1), "class Model(Base):"]
        lines += _indented(["def __init__(self):", "    super().__init__()", "    self.part = Part()"])
        lines += self.function("helper", 1) + self.function("forward", 4 - len(callees), callees)
        return HEAD + "\n".join(lines) + "\n"


def _indented(lines):
    return [f"    {line}" for line in lines]


def source_of(seed):
    return _Writer(seed).source()


def check(seed):
    """Holds the model's file against eager PyTorch, over a series of calls with inputs of many kinds."""
    source, file, names = source_of(seed), f"program_{seed}.py", {"__name__": "random_program"}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)
    torch.manual_seed(seed)
    module, is_dynamic = names["Model"]().eval(), seed % 4 == 0
    steps = [(scale, shift) for shift in (0, 1, -1, 0, 0) for scale in (1, 0.2, 3, 1.5)]
    calls = [(torch.randn(3 + is_dynamic * (at % 3), 4) + shift) * scale for at, (scale, shift) in enumerate(steps)]
    reference = copy.deepcopy(module)
    with torch.no_grad():
        wanted = [[y.clone() for y in tree_leaves(reference(x.clone()))] for x in calls]
    shapes = ({0: Dim("rows", min=3)},) if is_dynamic else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        content = bytes(torch2tfl.convert(module, (calls[0],), dynamic_shapes=shapes, verify=False))
    for label, resolver in RESOLVERS.items():
        run = runner(content, resolver)
        for number, (x, want) in enumerate(zip(calls, wanted, strict=True)):
            assert_same(run(x), want, 1e-3, f"{label}, call {number}")
