import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support.converting import assert_converts

MODES = ["constant", "reflect", "replicate", "circular"]
IMAGE = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]


@pytest.mark.parametrize("mode", MODES)
def test_any_size(mode):
    def pads(x):
        return F.pad(x, (1, 2, 0, 1), mode), F.pad(x, (-1, 2, 1, -1), mode)

    assert_converts(pads, torch.randn(2, 3, 8, 9), dynamic=IMAGE, also=[(torch.randn(1, 3, 5, 6),)])


@pytest.mark.parametrize("mode", MODES)
def test_one_and_three_axes(mode):
    def pads(x):
        return (
            F.pad(x, (1, 2, -1, 1, 2, 0), mode),
            F.pad(x[0], (2, 1, 0, 0, 1, 1), mode),
            F.pad(x[0, 0, 0], (3, -2), mode),
        )

    assert_converts(pads, torch.randn(2, 2, 3, 4, 6))


@pytest.mark.parametrize("value", [0, None])
def test_zeros_are_one_operator(value):
    assert assert_converts(lambda x: F.pad(x, (1, 2), value=value), torch.randn(2, 3)) == ["PAD"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64])
def test_constant_keeps_the_dtype(dtype):
    assert_converts(lambda x: F.pad(x, (1, -1, 2, 0), value=1), torch.tensor([[0, 1, 0], [1, 0, 0]]).to(dtype))


@pytest.mark.parametrize("mode", ["constant", "replicate"])
def test_up_to_a_multiple(mode):
    def pad(x):
        return F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4), mode)

    others = [(torch.randn(1, 3, 8, 1),), (torch.randn(3, 3, 4, 4),)]
    assert_converts(pad, torch.randn(2, 3, 7, 9), dynamic=IMAGE, also=others)
