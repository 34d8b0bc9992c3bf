"""Forms of a convolution with less arithmetic. Each is forced on small, odd cases. Then the cost model chooses."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch2tfl
from support.converting import Apply, assert_converts, convert, operators, snr
from torch2tfl.fileformat.reader import read_file
from torch2tfl.inspection.macs import macs
from torch2tfl.passes import filters, polyphase, resampling, winograd
from torch2tfl.passes.cost_model import CostModel
from torch2tfl.transforms import RuleSet

pytestmark = pytest.mark.filterwarnings("ignore:Optimising for speed")
ANY_SIZE = [{2: Dim("height", min=1), 3: Dim("width", min=1)}]


@pytest.fixture
def force(monkeypatch):
    """Applies the forms whatever they cost, each within the one before. Returns the nodes that they have replaced."""

    def only(*forms):
        rules, replaced = RuleSet(), []
        for form in forms:

            def noting(node, form=form):
                result = form.rewrite(node)
                replaced.extend([node] * (result is not None))
                return result

            rules.rule(*form.ops, once=True)(noting)
        monkeypatch.setattr(CostModel, "cheapest", lambda _, offered: rules if forms[0] in offered else RuleSet())
        return replaced

    return only


def side_by_side(functions):
    return lambda x: [function(x) for function in functions]


def random_convolution(draw, sizes=(1, 2, 3, 3, 4, 5, 7), strides=(1, 1, 2), gaps=(1, 1, 2, 3), groups=(1, 1, 2)):
    size, stride, gap = ([draw.choice(choices) for _ in "hw"] for choices in (sizes, strides, gaps))
    padding = [draw.choice([(count - 1) // 2 * apart] * 3 + [0, apart]) for count, apart in zip(size, gap, strict=True)]
    layer = nn.Conv2d(4, 6, size, stride, padding, gap, draw.choice(groups), bias=draw.random() < 0.8)
    return nn.Sequential(layer, draw.choice([nn.Identity(), nn.ReLU()]))


@pytest.mark.parametrize("seed", range(4))
def test_winograd(force, seed):
    torch.manual_seed(seed)
    replaced, draw = force(*winograd.FORMS[:: (-1) ** seed]), random.Random(seed)
    layers = [random_convolution(draw) for _ in range(8)]
    assert_converts(side_by_side(layers), torch.randn(2, 4, 19 + seed, 22 - seed), tolerance=2e-4, optimize="speed")
    assert len(replaced) >= len(layers)


@pytest.mark.parametrize("size", [(1, 1), (2, 5), (3, 4)])
def test_winograd_on_less_than_a_tile_with_a_dynamic_batch(force, size):
    replaced = force(*winograd.FORMS)
    layers = [nn.Conv2d(4, 6, 3, stride, gap, gap) for stride, gap in ((1, 1), (2, 1), (1, 2))]
    x, dynamic = torch.randn(3, 4, *size), [{0: Dim("batch")}]
    assert_converts(side_by_side(layers), x[:2], also=[(x,), (x[:1],)], dynamic=dynamic, optimize="speed")
    assert replaced or size == (1, 1)


@pytest.mark.parametrize("dynamic", [None, ANY_SIZE])
def test_skipping_the_padding(force, dynamic):
    replaced = force(*filters.FORMS)
    causal = nn.Sequential(nn.ZeroPad2d((8, 0, 0, 0)), nn.Conv2d(4, 6, (1, 3), dilation=4))
    layers = [
        nn.Conv2d(4, 6, 3, 1, 4, 4),
        nn.Sequential(nn.Conv2d(4, 6, (3, 5), 1, (3, 4), (3, 2), 2), nn.ReLU()),
        causal,
    ]
    others = [(torch.randn(1, 4, *size),) for size in ((1, 1), (4, 3), (5, 20))] if dynamic else ()
    assert_converts(side_by_side(layers), torch.randn(1, 4, 7, 9), also=others, dynamic=dynamic)
    assert len(replaced) >= len(layers)


@pytest.mark.parametrize("shape", [(1, 4, 2, 5, 5), (2, 4, 5, 4, 6)])
def test_skipping_the_padded_frames(force, shape):
    replaced = force(filters.FORMS[-1])
    causal = nn.Sequential(nn.ConstantPad3d((0, 0, 0, 0, 1, 0), 0), nn.Conv3d(4, 6, (2, 1, 1)))
    layers = [
        nn.Sequential(nn.Conv3d(4, 6, 3, (1, 2, 1), 1), nn.ReLU()),
        nn.Conv3d(4, 6, (3, 1, 1), padding=(1, 0, 0)),
        causal,
    ]
    for layer in layers:
        assert_converts(nn.Sequential(nn.Conv3d(4, 4, 1), nn.Tanh(), layer), torch.randn(shape))
    assert len(replaced) == len(layers)


def test_several_pixels_at_once(force):
    torch.manual_seed(0)
    replaced, draw = force(polyphase.NARROW), random.Random(0)
    layers = [random_convolution(draw, gaps=(1,), groups=(1,)) for _ in range(8)] + [nn.Conv2d(4, 1, 3, 1, 1)]
    assert_converts(side_by_side(layers), torch.randn(2, 4, 9, 13))
    assert len(replaced) > 4


def test_transposed_convolutions_by_phases(force):
    replaced = force(polyphase.TRANSPOSED)
    shapes = [(2, 2, 0, 0), (4, 2, 1, 0), (3, 2, 1, 1), (3, 2, 0, 0), (5, 3, 2, 1), ((1, 16), (1, 8), (0, 4), 0)]
    layers = [nn.Sequential(nn.ConvTranspose2d(4, 3, *shape, bias=i % 2), nn.ReLU()) for i, shape in enumerate(shapes)]
    for size in ((5, 6), (1, 2)):
        assert "TRANSPOSE_CONV" not in assert_converts(side_by_side(layers), torch.randn(2, 4, *size))
    assert len(replaced) == 2 * len(layers)


@pytest.mark.parametrize("dynamic", [None, ANY_SIZE])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_sub_pixel_convolution(force, mode, dynamic):
    force(polyphase.SUB_PIXEL)
    shapes = [(2, 3, 1, 1), (3, 5, 2, 1), ((1, 2), 3, 2, 2), (4, (2, 3), 0, 1)]
    layers = [
        nn.Sequential(nn.Upsample(scale_factor=factor, mode=mode), nn.Conv2d(4, 3, size, 1, padding, gap), nn.ReLU())
        for factor, size, padding, gap in shapes
    ]
    others = [(torch.randn(1, 4, *size),) for size in ((1, 1), (2, 7))] if dynamic else ()
    names = assert_converts(side_by_side(layers), torch.randn(1, 4, 5, 3), also=others, dynamic=dynamic)
    assert "RESIZE_NEAREST_NEIGHBOR" not in names


@pytest.mark.parametrize("dynamic", [None, ANY_SIZE])
@pytest.mark.parametrize("how", [{"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}, {}])
def test_a_filter_goes_before_the_resize_tap_by_tap(force, how, dynamic):
    replaced = force(*resampling.REGROUPINGS[1:])
    layers = [nn.Conv2d(4, 6, 3, 1, 1), nn.Sequential(nn.Conv2d(4, 6, (3, 5), 1, (2, 2), (2, 1), 2), nn.ReLU())]
    others = [(torch.randn(1, 4, *size),) for size in ((1, 1), (2, 7))] if dynamic else ()

    def enlarged(x):
        return side_by_side(layers)(F.interpolate(x, scale_factor=2, **how))

    assert_converts(enlarged, torch.randn(1, 4, 5, 3), also=others, dynamic=dynamic)
    assert len(replaced) == 2 * (1 + 3)


class Joined(nn.Module):
    """The convolution of an image beside an enlarged copy of a small one."""

    def __init__(self, small, size, **how):
        super().__init__()
        self.small, self.how, self.layer = small, how, nn.Conv2d(128, 64, size, padding=size // 2)

    def forward(self, x):
        large = F.interpolate(self.small(x), x.shape[2:], **self.how)
        return self.layer(torch.cat([large, x], 1)).relu()


def chain(*modules):
    return nn.Sequential(*modules).eval()


def mixing(inputs=64, outputs=64):
    return nn.Conv2d(inputs, outputs, 1)


BILINEAR = nn.Upsample(scale_factor=2, mode="bilinear")
# With the share of the multiplications that is left, on an image of 64 channels and 32 by 32.
CHOSEN = {
    "before a bilinear resize": (chain(BILINEAR, mixing(), nn.ReLU()), 1 / 4),
    "before a nearest resize": (chain(nn.Upsample(scale_factor=2), mixing(), nn.ReLU()), 1 / 4),
    "after an average": (chain(mixing(), nn.AvgPool2d(2), nn.ReLU()), 1 / 4),
    "after shrinking": (chain(mixing(), nn.Upsample(scale_factor=0.5, mode="bilinear")), 1 / 4),
    "after a global average": (chain(mixing(), nn.AdaptiveAvgPool2d(1)), 1 / 1024),
    "not across an activation": (chain(mixing(), nn.ReLU(), nn.AvgPool2d(2)), 1),
    "not across a maximum": (chain(mixing(), nn.MaxPool2d(2)), 1),
    "a joined part": (Joined(nn.MaxPool2d(2), 1), 5 / 8),
    "a joined global average": (Joined(nn.AdaptiveAvgPool2d(1), 1, mode="bilinear"), 1025 / 2048),
    "two layers in a row": (chain(mixing(64, 256), mixing(256, 64), nn.ReLU()), 1 / 8),
    "a bottleneck stays": (chain(mixing(64, 16), mixing(16, 256)), 1),
    "a plain filter stays": (nn.Conv2d(64, 64, 3, 1, 1), 1),
}


def multiplications(module, x, tmp_path, **options):
    (path := tmp_path / "model.tflite").write_bytes(convert(module, x, **options))
    return sum(map(macs, read_file(path).operators()))


@pytest.mark.parametrize("name", CHOSEN)
def test_the_cost_model_chooses(name, tmp_path):
    (module, share), x = CHOSEN[name], torch.randn(1, 64, 32, 32)
    assert_converts(module, x)
    plain = multiplications(module, x, tmp_path, target="gpu")
    assert multiplications(module, x, tmp_path) / plain == pytest.approx(share, rel=1e-3)


def test_dilated_taps_skip_the_padding(tmp_path):
    module, x = nn.Conv2d(512, 32, 3, 1, 12, 12), torch.randn(1, 512, 16, 16)
    assert_converts(module, x)
    assert multiplications(module, x, tmp_path) == 512 * 32 * (4 + 16 + 4) ** 2


@pytest.mark.parametrize("pool", [nn.Identity(), nn.MaxPool2d(3, 2)])
def test_a_narrowing_layer_reads_the_parts_as_they_are(pool):
    wide, narrow = nn.Conv2d(4, 128, 3), mixing(256, 16)
    names = assert_converts(lambda x: narrow(pool(torch.cat([wide(x).relu(), wide(-x)], 1))), torch.randn(1, 4, 57, 57))
    assert "CONCATENATION" not in names


def test_a_narrowing_layer_goes_before_a_padded_average():
    module = chain(nn.AvgPool2d(3, 1, 1), mixing(256, 16), nn.ReLU())
    names = assert_converts(module, torch.randn(1, 256, 16, 16))
    assert names.index("CONV_2D") < names.index("AVERAGE_POOL_2D")


@pytest.mark.parametrize("corners", [False, True])
def test_an_enlarged_output_is_transposed_while_it_is_small(corners):
    module = chain(mixing(4, 3), nn.Upsample((23, 30), mode="bilinear", align_corners=corners))
    names = [name for name in assert_converts(module, torch.randn(2, 4, 5, 6)) if name != "RESHAPE"]
    assert names[-3:] == ["RESIZE_BILINEAR", "TRANSPOSE", "RESIZE_BILINEAR"]


def test_a_layer_stays_whole_in_integers():
    module = chain(nn.ConvTranspose2d(64, 64, 4, 2, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, 1, 24, 24))
    samples = list(torch.randn(4, 1, 64, 16, 16))
    model = torch2tfl.convert(module, (samples[0],), quantize="int8", calibration=samples)
    names = operators(bytes(model))
    assert "ADD" not in names and "TRANSPOSE_CONV" not in names
    assert snr(model(samples[1]), module(samples[1])) > 30


def test_speed_spends_size_and_says_how_much():
    module, x = Apply(chain(nn.Conv2d(128, 128, 3, 1, 1), nn.ReLU())).eval(), torch.randn(1, 128, 28, 28)
    plain = torch2tfl.convert(module, (x,))
    with pytest.warns(UserWarning, match=r"speed added 1\.8 MB to the file"):
        fast = torch2tfl.convert(module, (x,), optimize="speed")
    assert len(bytes(fast)) - len(bytes(plain)) == pytest.approx(1.8e6, rel=0.05)
    assert operators(bytes(fast)).count("CONV_2D") == 36
    assert snr(fast(x), module(x)) > 110
    assert bytes(fast) == bytes(torch2tfl.convert(module, (x,), optimize="speed", verify=False))


@pytest.mark.parametrize(
    ("channels", "options", "notice"),
    [
        (16, {}, "added nothing"),
        (128, {"quantize": "fp16"}, "only float files"),
        (128, {"target": "gpu"}, "only float"),
    ],
)
def test_speed_says_when_it_changes_nothing(channels, options, notice):
    module, x = nn.Conv2d(channels, channels, 3, 1, 1), torch.randn(1, channels, 28, 28)
    with pytest.warns(UserWarning, match=notice):
        fast = convert(module, x, optimize="speed", **options)
    assert fast == convert(module, x, **options)


def test_an_unknown_aim_is_refused():
    with pytest.raises(torch2tfl.ConversionError, match="optimize must be 'speed' or None, not 'size'"):
        convert(nn.ReLU(), torch.ones(1), optimize="size")
