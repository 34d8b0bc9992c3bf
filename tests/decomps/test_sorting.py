import pytest
import torch
from torch.export import Dim

from support.converting import assert_converts

ANY = Dim.DYNAMIC
EXTREMES = torch.tensor([[2**63 - 1, -(2**63), 2**53 + 1, 2**53, 0, -(2**63), 2**53]])


@pytest.mark.parametrize("x", [EXTREMES, torch.rand(3, 40) > 0.5, torch.tensor([255, 0, 7, 0], dtype=torch.uint8)])
def test_order_is_stable_and_exact(x):
    def order(x):
        return [x.sort(stable=True, descending=flag) for flag in (False, True)], x.cummax(-1), x.cummin(-1)

    assert_converts(order, x)


def test_the_largest_along_the_last_axis_is_one_kernel():
    assert assert_converts(lambda x: x.topk(100).values, torch.randn(2, 50000)) == ["TOPK_V2"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sort(1), x.msort(), x.topk(1, 0, largest=False), x.topk((x.shape[1] + 1) // 2)),
        lambda x: (x.median(1), x.median(), x.kthvalue(1), x.round().mode().values),
        lambda x: x.quantile(torch.tensor([0.0, 0.3, 1.0]), 1),
        lambda x: (x.cumprod(1), x.round().cummax(1), x.cummin(0), x.logcumsumexp(1)),
        lambda x: (
            torch.searchsorted(x.round().sort().values, x.round(), right=True),
            torch.bucketize(x, x[0].msort()),
        ),
        lambda x: (torch.isin(x.round(), x[0].round()), x.histc(5), x.histc(4, -1, 1)),
    ],
)
def test_at_any_size(function):
    also = [(torch.randn(1, 1),), (torch.randn(3, 37),)]
    assert_converts(function, torch.randn(4, 6), dynamic=[{0: ANY, 1: ANY}], also=also)


def test_statistics_that_skip_nan():
    x = torch.tensor([[torch.nan, 3, 1, torch.nan, 2], [torch.nan, 5, 4, 7, 6]])
    assert_converts(lambda x: (x.nanmedian(1), x.nanmedian(), x.nanquantile(0.4, 1)), x)


def test_long_scans_and_searches_take_few_operators():
    def function(x, y):
        return x.cummax(0).values, torch.searchsorted(x.sort().values, y), torch.isin(y, x)

    x = torch.randint(10**6, (100_000,))
    assert len(assert_converts(function, x, torch.cat([x[:50], torch.randint(-9, 10**6 + 9, (5000,))]))) < 400


def test_logcumsumexp_far_from_zero():
    assert_converts(lambda x: x.logcumsumexp(0), torch.tensor([-500.0, -501.0, 300.0, 299.0, -torch.inf, 0.0]))


def test_histograms():
    def function(x):
        return torch.histogramdd(x, [3, 2], density=True), x.histogram(4, range=(-1, 1), weight=x * x)

    assert_converts(function, torch.randn(30, 2))


def test_nan_is_both_the_largest_and_the_smallest():
    assert_converts(lambda x: (x.argmax(), x.argmin(1)), torch.tensor([[1, torch.nan, 3], [2, -1, torch.nan]]))
