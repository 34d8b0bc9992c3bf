"""Each case checks the numbers, and names every operator that remains."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from support.converting import assert_converts, convert, lively

torch.manual_seed(0)
IMAGE, ROWS, IDS = torch.randn(1, 4, 8, 8), torch.randn(2, 5, 8), torch.randint(9, (2, 5))
LINEAR, CONV = nn.Linear(8, 8), nn.Conv2d(4, 4, 3, padding=1)


def layers(*modules):
    return lively(nn.Sequential(*modules))


def on_pixels(names):
    return ["TRANSPOSE", *names.split(), "TRANSPOSE"]


def windows_and_back(x):
    windows = x.view(1, 4, 2, 4, 2, 4).permute(0, 2, 4, 3, 5, 1).reshape(4, 16, 4).tanh()
    return windows.view(1, 2, 2, 4, 4, 4).permute(0, 5, 1, 3, 2, 4).reshape(x.shape)


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))


CASES = {
    "norm, bias and relu": (layers(CONV, nn.BatchNorm2d(4), nn.ReLU6()), IMAGE, on_pixels("CONV_2D")),
    "depthwise": (layers(nn.Conv2d(4, 8, 3, groups=4), nn.BatchNorm2d(8)), IMAGE, on_pixels("DEPTHWISE_CONV_2D")),
    "transposed": (
        layers(nn.ConvTranspose2d(4, 2, 3, 1, 1), nn.BatchNorm2d(2), nn.ReLU()),
        IMAGE,
        on_pixels("TRANSPOSE_CONV"),
    ),
    "residual": (lambda x: (CONV(x) + x).relu(), IMAGE, on_pixels("CONV_2D ADD")),
    "uneven padding stays": (nn.Conv2d(4, 4, 3, 2, 1), IMAGE, on_pixels("PAD CONV_2D")),
    "even padding folds": (nn.Conv2d(4, 4, 3, 2, 1), IMAGE[..., :7, :7], on_pixels("CONV_2D")),
    "pool after relu": (layers(CONV, nn.ReLU(), nn.MaxPool2d(3, 2, 1)), IMAGE, on_pixels("CONV_2D PAD MAX_POOL_2D")),
    "shift stays out of padding": (lambda x: CONV(x + 1), IMAGE, ["ADD", *on_pixels("CONV_2D")]),
    "transposes cancel": (windows_and_back, IMAGE, ["TANH"]),
    "constant matrix": (lambda x: (x @ LINEAR.weight * 2 + LINEAR.bias).relu(), ROWS, ["FULLY_CONNECTED"]),
    "scale and shift before": (lambda x: LINEAR(x * LINEAR.bias + 1), ROWS, ["FULLY_CONNECTED"]),
    "large shift stays": (lambda x: LINEAR(x - 1e4), ROWS + 1e4, ["SUB", "FULLY_CONNECTED"]),
    "adjoint": (lambda x: x @ x.mT, ROWS, ["BATCH_MATMUL"]),
    "neutral and dead": (lambda x: ((x * 1 + 0).exp(), x.sin())[0], ROWS, ["EXP"]),
    "repeated work": (lambda x: x.exp() + x.exp(), ROWS, ["EXP", "ADD"]),
    "constants": (lambda x: x + torch.arange(8).float().cos().flip(0), ROWS, ["ADD"]),
    "broadcast": (lambda x: x + x[:, :1].expand(2, 5, 8).exp(), ROWS, ["SLICE", "EXP", "ADD"]),
    "tanh gelu": (tanh_gelu, ROWS, ["GELU"]),
    "erf gelu": (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), ROWS, ["GELU"]),
    "hard swish": (lambda x: x * F.relu6(x + 3) / 6, ROWS, ["HARD_SWISH"]),
    "hard swish by sigmoid": (lambda x: x * F.hardsigmoid(x), ROWS, ["HARD_SWISH"]),
    "silu": (lambda x: x / (1 + (-x).exp()), ROWS, ["LOGISTIC", "MUL"]),
    "rms norm": (
        lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(),
        ROWS,
        ["SQUARE", "MEAN", "ADD", "RSQRT", "MUL"],
    ),
    "all-pass mask": (lambda ids: torch.where((ids > 3).long() >= 0, ids * 2, -1), IDS, ["MUL"]),
    "index arithmetic": (lambda x: x.argmax(-1) // 3, IDS.int(), ["ARG_MAX", "FLOOR_DIV", "CAST"]),
    "strided slice": (lambda x: x[..., 1::2], ROWS, ["RESHAPE", "SLICE", "RESHAPE"]),
}


@pytest.mark.parametrize("name", CASES)
def test_what_remains(name):
    function, x, expected = CASES[name]
    assert assert_converts(function, x) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tanh_gelu(x, cubic=0.0448),
        lambda x: tanh_gelu(x).clamp(max=1e4) * 1.0,
        lambda x: x * F.relu6(x + 3) / 6.01,
    ],
)
def test_a_near_miss_keeps_its_own_values(function):
    assert_converts(function, torch.tensor([-3.0, -1.5, 0.2, 1.5, 2e4]), tolerance=1e-5)


def test_norm_folds_into_a_1d_convolution():
    remaining = assert_converts(layers(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.ReLU()), ROWS)
    assert set(remaining) == {"TRANSPOSE", "RESHAPE", "CONV_2D"}


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"kernel_size": 7, "padding": 3}, (1, 4, 9, 8)),
        ({"kernel_size": 7, "padding": 3}, (1, 4, 2, 3)),
        ({"kernel_size": 7, "padding": 3, "stride": 2}, (2, 4, 9, 12)),
        ({"kernel_size": (2, 31), "padding": (0, 30), "dilation": (3, 2)}, (1, 4, 5, 40)),
        ({"kernel_size": 6}, (1, 4, 8, 7)),
    ],
)
@pytest.mark.parametrize("dynamic", [None, [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]])
def test_large_depthwise_filter(options, shape, dynamic):
    network, x = layers(nn.Conv2d(4, 4, groups=4, **options), nn.ReLU()), torch.randn(shape)
    others = [(torch.randn(*shape[:2], shape[2] + 3, shape[3] + 1),)] if dynamic else []
    remaining = assert_converts(network, x, also=others, dynamic=dynamic)
    assert remaining.count("DEPTHWISE_CONV_2D") > 1 or (shape[2:] == (2, 3) and not dynamic)


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("padding", [5, 8, 9])
def test_taps_that_never_reach_the_image(stride, padding):
    assert_converts(nn.Conv2d(4, 4, (3, 5), stride, (padding, 2), (8, 1)), IMAGE[..., :2])


def test_dropped_taps_are_not_stored():
    layer = nn.Conv2d(32, 32, 3, padding=8, dilation=8)
    assert len(convert(layer, torch.randn(1, 32, 8, 8))) < layer.weight.nbytes / 4


@pytest.mark.parametrize("escapes", [False, True])
def test_channel_shuffles_go_into_the_weights(escapes):
    stem, branches = nn.Conv2d(4, 12, 1), [nn.Conv2d(6, 6, 3, padding=1) for _ in range(3)]
    tail = nn.Sequential(nn.Conv2d(12, 12, 3, 2, 1, groups=12), nn.Conv2d(12, 2, 1))

    def network(x):
        x = stem(x)
        for branch in branches:
            kept, changed = x.chunk(2, 1)
            x = torch.cat([kept, branch(changed)], 1).view(1, 2, 6, 8, 8).transpose(1, 2).reshape(1, 12, 8, 8)
        return x if escapes else tail(x)

    assert (assert_converts(network, IMAGE).count("TRANSPOSE") == 2) != escapes


def test_wide_concatenation_is_nested():
    assert assert_converts(lambda x: torch.cat([x, -x] * 4, 1), ROWS).count("CONCATENATION") == 3


def test_strided_padding_does_not_fold_for_a_dynamic_size():
    others = [(IMAGE,), (IMAGE[..., :1, :2],)]
    dynamic = [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    assert "PAD" in assert_converts(nn.Conv2d(4, 4, 3, 2, 1), torch.randn(1, 4, 7, 7), also=others, dynamic=dynamic)


@pytest.mark.parametrize("tied", [True, False])
def test_equal_weights_are_stored_once(tied):
    embedding, head = nn.Embedding(500, 64), nn.Linear(64, 500, bias=False)
    head.weight = embedding.weight if tied else nn.Parameter(embedding.weight.clone())
    network = layers(embedding, nn.LayerNorm(64) if tied else nn.Tanh(), head)
    assert_converts(network, IDS)
    assert len(convert(network, IDS)) < 1.1 * embedding.weight.nbytes


def test_a_tied_layer_with_its_own_shift_is_stored_once():
    embedding, norm, shift = nn.Embedding(500, 64), lively(nn.RMSNorm(64)), torch.randn(500)

    def network(ids):
        return F.linear(norm(embedding(ids)), embedding.weight) + shift

    assert_converts(network, IDS)
    assert len(convert(network, IDS)) < 1.1 * embedding.weight.nbytes


def test_no_recursion_limit():
    def chain(x):
        for _ in range(600):
            x = x.t().sin()
        return x

    assert assert_converts(chain, ROWS[0]) == ["SIN"] * 600


def test_rewrites_that_step_back_along_a_chain_stop_in_time():
    def chains(x):
        joined = shifted = x
        for step in range(200):
            joined, shifted = torch.cat([joined, x + step]), shifted + 0.01
        return joined[:1], LINEAR(shifted)

    assert_converts(chains, ROWS[0, :1], tolerance=1e-3)


def test_a_slice_that_ends_at_zero_is_empty():
    assert_converts(
        lambda x: (x[:, :0], x[:, :0].sum(1) + x[:, 0]), ROWS, also=[(ROWS[:1],)], dynamic=[{0: Dim.DYNAMIC}]
    )


def test_scale_and_shift_of_no_images():
    x, mask = torch.randn(2, 3, 3, 8), torch.tensor([True, False])
    assert_converts(lambda x, mask: x[mask] * LINEAR.weight[0] + LINEAR.bias, x, mask, also=[(x, mask & False)])


@pytest.mark.parametrize("groups", [1, 4])
def test_filter_of_a_dynamic_size(groups):
    small, large = torch.randn(4, 4 // groups, 3, 3), torch.randn(4, 4 // groups, 6, 5)
    assert_converts(
        lambda x, taps: F.conv2d(x, taps, padding=1, groups=groups),
        IMAGE,
        small,
        also=[(IMAGE, large)],
        dynamic=[None, {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}],
    )


def test_a_long_stride_takes_a_tile_past_the_image():
    shared = nn.Sequential(nn.ZeroPad2d((2, 3, 2, 3)), nn.Conv2d(4, 4, 9, stride=4, groups=4))
    assert_converts(lambda x: (shared(x), shared(-x)), IMAGE[..., :4, :4])


def test_shuffle_of_parts_with_dynamic_widths():
    def network(x):
        return LINEAR(x.roll(x.shape[0], 1).view(-1, 2, 4).transpose(1, 2).reshape(-1, 8))

    assert_converts(network, ROWS[0], also=[(ROWS[0, :2],)], dynamic=[{0: Dim.DYNAMIC}])


@pytest.mark.parametrize(
    "function",
    [lambda x: (LINEAR(x * 9) + 3 * 2.0**22) - 3 * 2.0**22, lambda x: F.linear(x * 1e-30, LINEAR.weight * 1e9) * 1e31],
)
def test_extreme_constants_stay_out_of_the_weights(function):
    assert_converts(function, ROWS)


def test_remainder_of_the_least_int32():
    assert_converts(lambda x, y: x.long() % y.long(), torch.tensor([-(2**31), 5]).int(), torch.tensor([-1, 3]).int())


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("dynamic", [None, [{0: Dim.DYNAMIC}]])
def test_a_kernel_that_works_in_place_spares_other_readers(dtype, dynamic):
    def network(x):
        shared = 5 - x.cumsum(0, dtype=dtype)
        return (shared.view(-1, 4) * x.view(-1, 4)).cumsum(0), shared.cumsum(1)

    assert_converts(network, (ROWS[0] * 9).to(dtype), dynamic=dynamic)


@pytest.mark.parametrize(
    ("shape", "dynamic"), [((512, 512), None), ((512, 512), [{2: Dim.DYNAMIC}]), ((200_001,), None)]
)
def test_statistics_of_a_large_flat_input(shape, dynamic):
    count = len(shape)
    network = nn.Sequential(getattr(nn, f"Conv{count}d")(1, 4, 1), getattr(nn, f"InstanceNorm{count}d")(4))
    assert_converts(network, 0.7 + 0.01 * torch.randn(1, 1, *shape), dynamic=dynamic, tolerance=2e-3)


@pytest.mark.parametrize(
    ("perm", "columns", "absorbed"),
    [((0, 3, 1, 2), 60, True), ((0, 1, 3, 2), 60, True), ((0, 1, 3, 2), 20, True), ((0, 2, 1, 3), 15, False)],
)
def test_a_transpose_within_flattened_axes_goes_into_the_weights(perm, columns, absorbed):
    layer = nn.Linear(columns, 7)
    remaining = assert_converts(lambda x: layer(x.permute(perm).reshape(-1, columns)), torch.randn(2, 3, 4, 5))
    assert ("TRANSPOSE" not in remaining) == absorbed
