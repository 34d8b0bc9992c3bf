"""A quantized file is judged by its worst part, trial and size, and a sound one is not refused."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim
from torchvision.ops import nms

import torch2tfl
from torch2tfl import ConversionError


class Net(nn.Module):
    def __init__(self, after=lambda y, x: y, inputs=64, outputs=64):
        super().__init__()
        self.dense, self.after = nn.Linear(inputs, outputs), after

    def forward(self, x):
        return self.after(self.dense(x), x)


def report_on(source, in_file, x=None, outputs=64, **settings):
    """For a file whose layer is the source's, and whose last step is another."""
    x, module = torch.randn(16, 64) if x is None else x, Net(in_file, outputs=outputs)
    model = torch2tfl.convert(module, x, quantize="dynamic-int8", verify=False)
    module.after = source
    return torch2tfl.verify(module, model, x, **settings)


def noisy(decibels, offset=0):
    return lambda y, x: y + offset + x.flip(1) * 0.58 * 10 ** (-decibels / 20)


def test_a_ruined_part_fails():
    scale = torch.tensor([640.0] * 60 + [1] * 4)
    report = report_on(lambda y, x: y * scale, lambda y, x: y * scale * (scale > 1))
    assert not report and "at 60 to 63 of axis 1" in report.failures[0] and report.outputs[0].snr_db < 1


def test_noise_in_one_nearly_constant_logit_is_no_fault():
    quiet = torch.arange(1000) == 7
    report = report_on(lambda y, x: y.where(~quiet, y / 1e4), lambda y, x: y.where(~quiet, y / 100), outputs=1000)
    assert report and not report.notices and report.outputs[0].snr_db > 35


def test_an_offset_does_not_flatter():
    report = report_on(lambda y, x: y + 4, noisy(25, offset=4))
    assert report and report.outputs[0].snr_db == pytest.approx(25, abs=1.5)


def test_nor_does_one_for_each_row_of_logits():
    offsets = torch.arange(16.0)[:, None] * 10
    assert not report_on(lambda y, x: y + offsets, lambda y, x: y.flip(1) + offsets, outputs=5000)


@pytest.mark.parametrize(("decibels", "passes", "warns"), [(8, False, False), (15, True, True), (25, True, False)])
def test_between_sound_and_ruined_is_a_warning(decibels, passes, warns):
    report = report_on(lambda y, x: y, noisy(decibels))
    assert (bool(report), any("--min-snr" in notice for notice in report.notices)) == (passes, warns)
    own = report_on(lambda y, x: y, noisy(decibels), min_snr=5)
    assert own and not own.notices


def test_one_ruined_trial_fails():
    data = [torch.randn(16, 64) + (i == 5) for i in range(8)]
    report = report_on(lambda y, x: y, lambda y, x: y * (x.mean() < 0.5), calibration=data)
    assert not report and "On real input 6" in report.failures[0]


def test_a_loud_trial_does_not_hide_quiet_ones():
    module, data = nn.Linear(64, 64, bias=False), [torch.randn(8, 64) * (1000 if i < 2 else 1) for i in range(8)]
    with pytest.raises(ConversionError, match="On real input"):
        torch2tfl.convert(module, data[0], quantize="int8", calibration=data)


@pytest.mark.parametrize(("mode", "factor"), [("dynamic-int8", 0.5), ("dynamic-int8", 0.95), ("dynamic-int4", 0.7)])
def test_one_wrong_size_fails(mode, factor):
    module = Net(lambda y, x: y * (1 if x.shape[0] > 1 else factor))
    with pytest.raises(ConversionError, match="b = 1"):
        torch2tfl.convert(module, torch.randn(4, 64), quantize=mode, dynamic_shapes=({0: Dim("b")},))


def test_the_report_says_when_its_data_is_random():
    data = torch.randn(4, 16, 64)
    made_up, real = (torch2tfl.convert(Net(), data[0], quantize="dynamic-int8", calibration=x) for x in (None, data))
    assert "random data alone" in made_up.summary and "random" not in real.summary


@pytest.mark.parametrize("by_hand", [False, True])
def test_trials_follow_the_models_own_statistics(by_hand):
    spread, norm, seen = torch.logspace(-2, 3, 8), nn.BatchNorm1d(8), []
    norm.running_mean, norm.running_var = 5 * spread, spread**2

    class Normalised(nn.Module):
        def forward(self, x):
            return (x - 5 * spread) / spread if by_hand else norm(x)

    module, x = Normalised(), torch.randn(200, 8)
    model = torch2tfl.convert(nn.Sequential(copy.deepcopy(norm)), x)
    norm.eval(), module.register_forward_hook(lambda _, args, y: seen.append(y))
    torch2tfl.verify(module, model, x)
    assert any(y.mean(0).abs().max() < 0.4 and (y.std(0) - 1).abs().max() < 0.3 for y in seen)


def detections(threshold=0.0, jumble=0.0):
    def after(y, x):
        boxes, scores = torch.cat([100 * y[:, :2], 100 * y[:, :2] + 20 + jumble * y[:, 2:4]], 1), y[:, 4]
        boxes, scores = boxes[scores > threshold], scores[scores > threshold]
        kept = nms(boxes, scores, 0.5)
        return boxes[kept], scores[kept]

    return after


def test_detections_may_change_places_but_not_vanish():
    x = torch.randn(400, 64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sound = report_on(detections(), detections(), x)
        assert sound and not sound.notices and [y.status for y in sound.outputs] == ["match"] * 2
        assert "nly 0 of" in report_on(detections(), detections(threshold=100), x).failures[0]
        assert not report_on(detections(), detections(jumble=300), x)


def test_a_mask_of_background_alone_fails():
    report = report_on(lambda y, x: y > 1, lambda y, x: y > 100)
    assert not report and report.outputs[0].agreement < 0.1


@pytest.mark.parametrize("ranking", [lambda y: y.topk(3)[0], lambda y: y[y[:, 0] > -9], lambda y: y.argmax(1)])
@pytest.mark.parametrize("mode", ["fp16", "dynamic-int8"])
def test_neither_a_ranking_nor_integers_excuse_a_wrong_size(ranking, mode):
    module = Net(lambda y, x: ranking(y if x.shape[0] > 1 else -5 * y))
    with pytest.raises(ConversionError, match="b = 1"):
        torch2tfl.convert(module, torch.randn(4, 64), quantize=mode, dynamic_shapes=({0: Dim("b")},))


def test_a_ranking_excuses_neither_wrong_rows_nor_the_opposite_order():
    factors = torch.ones(16, 1).index_fill(0, torch.tensor([2, 5, 9]), -5)
    assert not report_on(lambda y, x: (y, y.sort(0)[0]), lambda y, x: (y * factors, y.sort(0)[0]))
    assert not report_on(lambda y, x: y[0].sort()[0], lambda y, x: y[0].sort(descending=True)[0])


@pytest.mark.parametrize(
    "after",
    [
        lambda y, x: (y.sigmoid() * 255).to(torch.uint8),
        lambda y, x: (y > 0.3).float(),
        lambda y, x: y.masked_fill(y < y.topk(20)[0][:, -1:], -torch.inf),
    ],
    ids=["pixels", "mask", "best scores"],
)
def test_rounding_may_flip_a_threshold(after):
    report = report_on(after, after)
    assert report and not report.notices
    assert not report_on(after, lambda y, x: after(y.flip(1), x))


def test_a_pattern_that_all_outputs_share_does_not_flatter():
    table, data = 300 * torch.randn(16, 64), torch.randn(8, 16, 64)
    with pytest.warns(UserWarning, match="What changes with the input"):
        torch2tfl.convert(Net(lambda y, x: y + table), data[0], quantize="int8", calibration=data)


def test_few_samples_verify_only_themselves():
    with pytest.warns(UserWarning, match="only 2 samples"):
        torch2tfl.convert(Net(), torch.randn(1, 64), quantize="int8", calibration=torch.randn(2, 1, 64))


def test_parts_along_a_dynamic_axis_bring_a_warning():
    module, data = Net(lambda y, x: torch.cat([500 * y, y.sigmoid()])), [torch.randn(3 + i, 64) for i in range(8)]
    options = {"quantize": torch2tfl.Quantization("int8", boundary="int8"), "dynamic_shapes": ({0: Dim("n")},)}
    with pytest.warns(UserWarning, match="at 3 to 5 of axis 0"):
        torch2tfl.convert(module, data[0], calibration=data, **options)


def test_a_constant_output_is_not_judged_by_its_variation():
    data = torch.randn(8, 16, 64)
    torch2tfl.convert(Net(lambda y, x: y.softmax(1).sum(1)), data[0], quantize="int16x8", calibration=data)
