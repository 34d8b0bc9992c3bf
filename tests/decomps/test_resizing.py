import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch2tfl
from support.converting import assert_converts, convert

IMAGE = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
MODES = {
    "nearest": {"mode": "nearest"},
    "nearest-exact": {"mode": "nearest-exact"},
    "bilinear": {"mode": "bilinear"},
    "bilinear_corners": {"mode": "bilinear", "align_corners": True},
    "bicubic": {"mode": "bicubic"},
    "bicubic_corners": {"mode": "bicubic", "align_corners": True},
    "bilinear_antialias": {"mode": "bilinear", "antialias": True},
    "bicubic_antialias": {"mode": "bicubic", "antialias": True},
    "area": {"mode": "area"},
}
NATIVE = {"nearest": "RESIZE_NEAREST_NEIGHBOR", "bilinear": "RESIZE_BILINEAR"}


def images(*sizes):
    return [(torch.randn(1, 2, *size),) for size in sizes]


def resizes(mode, *targets):
    return lambda x: [F.interpolate(x, **target, **MODES[mode]) for target in targets]


@pytest.mark.parametrize("mode", MODES)
def test_static_sizes(mode):
    scales = [{"scale_factor": scale} for scale in (2, 0.5, 1.5, 0.6, 1.1, 2.1)]
    assert_converts(resizes(mode, {"size": (1, 20)}, {"size": (7, 4)}, *scales), torch.randn(2, 2, 7, 9))


@pytest.mark.parametrize("mode", MODES)
def test_enlarging_any_size(mode):
    resize = resizes(mode, {"size": (5, 6)}, {"scale_factor": 2}, {"scale_factor": (1.5, 1.25)})
    assert_converts(resize, torch.randn(2, 2, 12, 14), dynamic=IMAGE, also=images((1, 1), (2, 3), (5, 6), (33, 17)))


@pytest.mark.parametrize("scale", [2, 0.5, 1.5])
@pytest.mark.parametrize("mode", NATIVE)
def test_a_scale_stays_on_the_kernel_at_any_size(mode, scale):
    others = images((2, 3), (5, 4), (7, 9), (41, 22))
    names = assert_converts(
        resizes(mode, {"scale_factor": scale}), torch.randn(2, 2, 8, 12), dynamic=IMAGE, also=others
    )
    assert NATIVE[mode] in names


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_to_the_size_of_another_tensor(mode):
    def resize(x, like):
        return F.interpolate(x, like.shape[2:], mode=mode)

    sizes = [((1, 1), (3, 4)), ((14, 26), (46, 22)), ((6, 4), (74, 82)), ((5, 9), (1, 1)), ((2, 10), (82, 47))]
    others = [(torch.randn(1, 2, *size), torch.randn(1, 2, *like)) for size, like in sizes]
    args = torch.randn(2, 2, 5, 6), torch.randn(2, 2, 9, 11)
    names = assert_converts(resize, *args, dynamic=IMAGE * 2, also=others)
    assert NATIVE.get(mode, "GATHER") in names


def test_a_scaled_size_rounds_as_in_python():
    def resize(x):
        sizes = [math.ceil(x.shape[2] * 1.1), math.floor(x.shape[2] * 1.15)]
        return F.interpolate(x, scale_factor=0.7), *(F.interpolate(x, size) for size in sizes)

    others = [(torch.randn(1, 1, size),) for size in (*range(10, 400, 10), 91, 1003, 44100)]
    assert_converts(resize, torch.randn(1, 1, 23), dynamic=[{2: Dim.DYNAMIC}], also=others)


def test_a_long_signal_needs_no_matrix():
    def resize(x):
        return F.interpolate(x, 7001, mode="area"), F.interpolate(x, scale_factor=0.37, mode="linear")

    x = torch.linspace(0, 30, 16000).sin().view(1, 1, -1)
    assert_converts(resize, x)
    assert len(convert(resize, x)) < 1e6


def test_integers():
    x = torch.randint(255, (1, 2, 5, 6), dtype=torch.uint8)
    assert_converts(resizes("nearest", {"size": (7, 4)}), x)
    with pytest.raises(torch2tfl.ConversionError, match=r"Call \.float\(\) first"):
        convert(resizes("bilinear", {"size": (7, 4)}), x)
