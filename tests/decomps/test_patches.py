import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support.converting import assert_converts

IMAGE = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
WINDOWS = [
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": (2, 3), "stride": (2, 3)},
    {"kernel_size": (3, 2), "stride": (2, 3), "padding": (2, 1), "dilation": (2, 1)},
]


@pytest.mark.parametrize("window", WINDOWS)
def test_unfold_and_fold(window):
    def there_and_back(x):
        patches = F.unfold(x, **window)
        return patches, F.fold(patches, x.shape[-2:], **window)

    assert_converts(there_and_back, torch.randn(3, 6, 9))
    others = [(torch.randn(1, 3, 3, 4),), (torch.randn(3, 3, 7, 11),)]
    assert_converts(there_and_back, torch.randn(2, 3, 8, 12), dynamic=IMAGE, also=others)


def test_patches_that_tile_are_only_moved():
    names = assert_converts(
        lambda x: F.fold(F.unfold(x, 2, stride=2).relu(), (4, 6), 2, stride=2), torch.randn(2, 3, 4, 6)
    )
    assert not {"GATHER", "SCATTER_ND"} & set(names)


@pytest.mark.parametrize("channels", [4, 12])
def test_shuffles_at_any_size(channels):
    def shuffles(x):
        large = F.pixel_shuffle(x, 2)
        return large, F.pixel_unshuffle(large.relu(), 2), F.channel_shuffle(x, 2)

    others = [(torch.randn(1, channels, 1, 3),)]
    assert_converts(shuffles, torch.randn(2, channels, 4, 5), dynamic=IMAGE, also=others)
