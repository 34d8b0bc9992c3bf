import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support.converting import RESOLVERS, convert, runner

COUNT = 20000
WEIGHTS = torch.tensor([1.0, 0.0, 5.0, 2.0])


def distance(a, b):
    """Kolmogorov and Smirnov's. For equal distributions, it is above 0.035 about once in 10**10 times."""
    a, b = (x.flatten().double().sort().values for x in (a, b))
    below = [torch.searchsorted(x, torch.cat([a, b]), right=True) / len(x) for x in (a, b)]
    return (below[0] - below[1]).abs().max()


DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "randn": lambda x: torch.randn(x.shape),
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "wide randint": lambda x: torch.randint(2**40, x.shape) % 10,
    "randint_like": lambda x: torch.randint_like(x, 1000),
    "random_": lambda x: x.long().random_(),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "normal_": lambda x: x.clone().normal_(1, 3),
    "normal": lambda x: torch.normal(x, x * 2),
    "exponential_": lambda x: x.clone().exponential_(2),
    "log_normal_": lambda x: x.clone().log_normal_(),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: x.clone().bernoulli_() + 2 * x.clone().bernoulli_(x),
    "poisson": lambda x: torch.poisson(x * 10) + torch.poisson(x * 500),
    "dropout": lambda x: F.dropout(x, 0.75),
    "dropout1d": lambda x: F.dropout1d(x[None, :, None], 0.75),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x[:, None] * WEIGHTS, hard=True).argmax(1),
    "two draws": lambda x: torch.rand_like(x) - torch.rand_like(x),
    "with replacement": lambda x: (x[0] * WEIGHTS).multinomial(x.shape[0], replacement=True),
    "without replacement": lambda x: ((x[:, None] * WEIGHTS).multinomial(3) * torch.tensor([16, 4, 1])).sum(1),
}


@pytest.mark.parametrize("name", DRAWS)
def test_distribution(name):
    x = torch.full([COUNT], 0.25)
    content, want = convert(DRAWS[name], x[:9].clone(), dynamic=[{0: Dim.DYNAMIC}]), DRAWS[name](x)
    for resolver in RESOLVERS.values():
        run = runner(content, resolver)
        (first,), (second,) = run(x), run(x)
        assert (first.shape, first.dtype) == (want.shape, want.dtype)
        assert not first.equal(second)
        assert distance(first, want) < 0.035


def test_randperm_takes_every_order_equally_often():
    run = runner(convert(lambda x: x[torch.randperm(3)], torch.arange(3)))
    orders, counts = torch.stack([run(torch.arange(3))[0] for _ in range(3000)]).unique(dim=0, return_counts=True)
    assert orders.sort().values.equal(torch.arange(3).expand(6, 3))
    assert (counts - 500).abs().max() < 130


def test_a_draw_of_rank_0_is_not_folded():
    run = runner(convert(lambda x: x + torch.rand(()) + torch.ones(2).normal_(), torch.zeros(2)))
    assert not run(torch.zeros(2))[0].equal(run(torch.zeros(2))[0])
