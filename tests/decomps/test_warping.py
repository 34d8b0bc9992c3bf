import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support.converting import assert_converts

ANY = Dim.DYNAMIC


def inputs(batch, size, points):
    return torch.randn(batch, 2, *size), 2 * torch.randn(batch, *points, len(size))


@pytest.mark.parametrize(
    ("mode", "padding", "align_corners"),
    [
        ("bilinear", "zeros", False),
        ("bilinear", "reflection", True),
        ("nearest", "reflection", False),
        ("bicubic", "border", True),
    ],
)
def test_grid_sample_at_any_size(mode, padding, align_corners):
    def sample(x, grid):
        return F.grid_sample(x, grid, mode, padding, align_corners)

    dynamic = [{0: ANY, 2: ANY, 3: ANY}, {0: ANY, 1: ANY, 2: ANY}]
    others = [inputs(1, (1, 1), (3, 4)), inputs(3, (2, 7), (1, 1))]
    assert_converts(sample, *inputs(2, (5, 6), (7, 8)), dynamic=dynamic, also=others)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("rank", [2, 3])
def test_spatial_transformer(rank, align_corners):
    def transform(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, x.shape, align_corners), align_corners=align_corners)

    def sample(batch, *size):
        return torch.randn(batch, 2, *size[:rank]), torch.randn(batch, rank, rank + 1)

    assert_converts(transform, *sample(2, 5, 6, 3), dynamic=[{0: ANY}] * 2, also=[sample(1, 5, 6, 3)])
