"""The everyday operators, with every argument."""

import pytest
import torch
import torch.nn.functional as F

from support.converting import assert_converts

torch.manual_seed(0)
X, Y, V, CUBE = torch.randn(3, 4), torch.randn(3, 4), torch.randn(4), torch.randn(2, 3, 4)
INTS, DIVISORS = torch.randint(-9, 9, (3, 4)), torch.tensor([2, -2, 3, -5])
LARGE = torch.tensor([2**62 + 12345, -(2**61) - 7, 2**33 + 1, -(2**63) + 1, 2**63 - 1, 5])
LARGE_DIVISORS = torch.tensor([1, 3, -(2**31) - 1, 2**40 + 3, -7, -(2**62)])[:, None]
DEEP = torch.randn([2] * 9)

CASES = {
    "alpha": (lambda x, y: (torch.add(x, y, alpha=2), torch.sub(x, 3, alpha=0.5), torch.rsub(x, y, alpha=3)), X, Y),
    "numbers on either side": (lambda x: (2 - x, x - 2, 2 / x, x / 2, 2**x, x**2, x**3, x**-1, x.abs() ** 0.3), X),
    "promotion": (lambda x, i: (x + i, i * 0.5, i / 3, i + True, i.int() + i[0, 0], x.maximum(i), i > 0.5), X, INTS),
    "booleans": (lambda a, b: (a + b, a * b, a > b, a & b, a | b, a ^ b, ~a, a.sum(), a.amax(0)), X > 0, Y > 0),
    "narrow integers wrap": (lambda i: (i.byte() * 77, i.char() * 77, i.short() * 9999, -i.byte()), INTS),
    "integer division": (lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")), INTS, DIVISORS),
    "int64 division": (lambda a, b: (a // b, a % b, a.div(b, rounding_mode="trunc")), LARGE, LARGE_DIVISORS),
    "int64 bits": (
        lambda a, b: (a & b, a | b, a ^ b, a >> 3, a << 5, a >> 70, a.abs(), a.sign()),
        LARGE,
        LARGE_DIVISORS,
    ),
    "int64 extremes": (lambda a: ((a - 1).argmax(), a.argmin(), a.max(), a.cumsum(0)), LARGE // 8),
    "int32 bits": (lambda a, b: (a & b, a | 6, a ^ b, a >> b.abs(), 1 << b.abs()), INTS.int(), DIVISORS.int()),
    "integer power": (lambda a, b: (a**b, a**5, 3 ** b.abs()), INTS, DIVISORS),
    "float division": (lambda x, y: (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")), X * 5, Y),
    "floor division as Python's": (lambda x: x // 0.1, torch.tensor([1.0, 0.3, -1.0, 2.5])),
    "checks of all and any": (lambda x: (torch.ops.aten._is_all_true(x > 0), torch.ops.aten._is_any_true(x > 0)), X),
    "rsqrt of zero": (torch.rsqrt, torch.tensor([0.0, 4.0, 1e-20])),
    "addmm": (lambda v, x, y: torch.addmm(v, x.t(), y, beta=0.5, alpha=3), V, X, Y),
    "addmm ignores nan": (lambda v, x, y: torch.addmm(v, x.t(), y, beta=0), V * torch.nan, X, Y),
    "products": (lambda c, x, v: (c @ x.t(), c @ v, v @ v, v @ c.mT, c.bmm(c.mT)), CUBE, X, V),
    "integer product": (lambda a: a @ a.t() * 2**33, INTS),
    "reductions": (lambda c: (c.sum((0, -1)), c.mean(-2, True), c.mean([]), c.var(1), c.max(1), c.prod(0)), CUBE),
    "reduction dtypes": (lambda i: (i.mean(1, dtype=torch.float32), i.int().sum(), i.sum(0, dtype=torch.int32)), INTS),
    "clamp": (
        lambda x, y, i: (x.clamp(y), x.clamp(1, -1), x.clamp(0, 6), i.clamp(max=2.5), i.clamp(-1, 1)),
        X,
        Y,
        INTS,
    ),
    "gelu": (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), X),
    "activations": (lambda x: (F.elu(x, 0.5), F.selu(x), F.softplus(x, 2, 1), F.mish(x), F.hardsigmoid(x)), X * 3),
    "softmax": (
        lambda c, i: (c.softmax(0), c.log_softmax(-2), c[0, 0, 0].softmax(0), i.softmax(1, torch.float32)),
        CUBE,
        INTS,
    ),
    "factories": (
        lambda i: (torch.full((2,), 3), torch.full_like(i, 2.7), torch.arange(7, 0, -2), i.new_ones(2)),
        INTS,
    ),
    "slices": (lambda c: (c[:, -1], c[:, -100:100:2], c[..., 1:-1], c[..., 1::3], c[:, 5:], c.split([1, 3], -1)), CUBE),
    "views": (lambda c: (c[None].squeeze((0, 1)), c[:, None].expand(3, -1, 5, -1, -1), c.view(-1, 6).t()), CUBE),
    "cat": (lambda x, i: torch.cat([x[:0], x, torch.empty(0), i]), X, INTS),
    "where": (lambda c, i: (torch.where(c, i, 2.5), torch.where(c, 1, 0)), X > 0, INTS),
    "as_strided reads memory": (lambda c: (c * 2)[1].t().as_strided((2, 3), (1, 4)), CUBE),
    "inputs and constants as outputs": (lambda x, unused: (x, x, torch.ones(2)), X, Y),
    "rank 9": (lambda a: (a + a[:, :1, :, :1, :, :1, :, :1]).permute(8, 0, 7, 1, 6, 2, 5, 3, 4)[1:].sum((1, 3)), DEEP),
    "rank 9 layers": (lambda a: (a.softmax(3), a @ a[0], F.pad(a, (1, 1)), torch.cat([a, a], 4) > 0), DEEP),
}


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    assert_converts(*CASES[name])


def test_a_large_fill_is_not_stored():
    assert "BROADCAST_TO" in assert_converts(lambda x: (x, torch.ones(1000, 1000)), X)
