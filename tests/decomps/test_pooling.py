import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support.converting import assert_converts

IMAGE = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
SIZES = [(1, 1, 1), (1, 2, 3), (3, 4, 5), (1, 7, 6), (1, 13, 16)]

# Each with the kernel that it stays on.
POOLS = {
    "max": (lambda x: F.max_pool2d(x, 3, 2, 1), "MAX_POOL_2D"),
    "max_ceil": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), "MAX_POOL_2D"),
    "max_ceil_dropping_a_window": (lambda x: F.max_pool2d(x, 2, (2, 3), 1, ceil_mode=True), "MAX_POOL_2D"),
    "max_indices": (lambda x: F.max_pool2d(x.round(), 3, 2, 1, return_indices=True), "MAX_POOL_2D"),
    "max_dilated": (lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 2, 1, 2), None),
    "max_integers": (lambda x: F.max_pool2d((x * 9).long(), 3, 2, 1), None),
    "max_1d": (lambda x: F.max_pool1d(x.flatten(2), 3, 2, 1), "MAX_POOL_2D"),
    "max_3d": (lambda x: F.max_pool3d(x[:, None], 3, 2, 1, return_indices=True), "MAX_POOL_2D"),
    "average": (lambda x: F.avg_pool2d(x, 3, 2, 1), "AVERAGE_POOL_2D"),
    "average_inside": (lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), "AVERAGE_POOL_2D"),
    "average_same": (lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), "AVERAGE_POOL_2D"),
    "average_ceil": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), "AVERAGE_POOL_2D"),
    "average_halving": (lambda x: F.avg_pool2d(x, 2, ceil_mode=True), "AVERAGE_POOL_2D"),
    "average_divisor": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, divisor_override=5), "AVERAGE_POOL_2D"),
    "average_integers": (lambda x: F.avg_pool2d((x * 9).long(), 3, 2, 1, count_include_pad=False), None),
    "window_of_one": (lambda x: F.max_pool2d(x, 1, 2), None),
    "global_average": (lambda x: F.adaptive_avg_pool2d(x, 1), "MEAN"),
    "global_max": (lambda x: F.adaptive_max_pool2d(x, 1), "REDUCE_MAX"),
    "adaptive_average": (lambda x: F.adaptive_avg_pool2d(x, (3, 70)), None),
    "adaptive_strip": (lambda x: F.adaptive_avg_pool2d(x, (None, 1)), "MEAN"),
    "adaptive_max": (lambda x: F.adaptive_max_pool2d(x, (3, 4), return_indices=True), None),
    "local_response_norm": (lambda x: F.local_response_norm(x, 2, alpha=0.5), None),
}


def image(batch, height, width):
    return torch.randn(batch, 3, height, width) - 1


@pytest.mark.parametrize("name", POOLS)
def test_any_size(name):
    pool, kernel = POOLS[name]
    names = assert_converts(pool, image(2, 12, 15), dynamic=IMAGE, also=[(image(*size),) for size in SIZES])
    assert kernel is None or kernel in names


@pytest.mark.parametrize("size", [(7, 8), (9, 4)])
def test_static_sizes(size):
    assert_converts(lambda x: [pool(x) for pool, _ in POOLS.values()], image(1, *size))


@pytest.mark.parametrize("name", ["average_same", "average_halving"])
def test_padding_that_does_not_count_is_left_to_the_kernel(name):
    names = assert_converts(POOLS[name][0], image(2, 9, 7), dynamic=IMAGE)
    assert [name for name in names if name != "TRANSPOSE"] == ["AVERAGE_POOL_2D"]


def test_even_bins_are_a_pool():
    names = assert_converts(lambda x: F.adaptive_avg_pool2d(x, (3, 4)), image(1, 7, 8))
    assert [name for name in names if name != "TRANSPOSE"] == ["AVERAGE_POOL_2D"]


@pytest.mark.parametrize(("pool", "rank"), [(F.fractional_max_pool2d, 2), (F.fractional_max_pool3d, 3)])
def test_fractional(pool, rank):
    def given_draws(x, draws):
        return pool(x, (2, 3, 2)[:rank], (4, 3, 1)[:rank], return_indices=True, _random_samples=draws)

    assert_converts(given_draws, torch.randn(2, 3, *(9, 11, 5)[:rank]), torch.rand(2, 3, rank))


def test_unpooling_at_any_size():
    def there_and_back(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape[2:])

    assert_converts(there_and_back, image(2, 8, 10), dynamic=IMAGE, also=[(image(1, 2, 3),), (image(3, 7, 5),)])


def test_power_average():
    assert_converts(
        lambda x: (F.lp_pool2d(x, 2, 3, 2, ceil_mode=True), F.lp_pool1d(x[0].abs(), 1.5, 2)), image(2, 8, 9)
    )
