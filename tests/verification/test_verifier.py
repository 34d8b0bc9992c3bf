import copy
import json
import warnings

import pytest
import torch
from torch import nn

import torch2tfl
from torch2tfl import ConversionError, pipeline
from torch2tfl.options import Options
from torch2tfl.sources.source import Source

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
TIED = torch.tensor([[1.0, 3, 3, 0, 3, 2], [5, 5, 1, 1, 0, 4]])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def file_of(function, *args):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch2tfl.convert(function if isinstance(function, nn.Module) else Apply(function), args, verify=False)


def against(source, in_file, *args, **settings):
    """The report on `source`, for a file that computes `in_file`."""
    return torch2tfl.verify(Apply(source), file_of(in_file, *args), args, **settings)


def statuses(report):
    return [output.status for output in report.outputs]


@pytest.fixture(scope="module")
def layers():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5))
    return module, file_of(module, X)


def test_match_has_figures(layers):
    report = torch2tfl.verify(*layers, X, trials=3)
    (output,) = report.outputs
    assert report and report.trials == 4 and (output.name, output.status) == ("output", "match")
    assert output.max_abs_error < 1e-5 and output.max_rel_error < 1e-4 and output.snr_db > 100
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"]


def test_inputs_come_from_the_file(layers, tmp_path):
    layers[1].save(tmp_path / "layers.tflite")
    assert statuses(torch2tfl.verify(layers[0], tmp_path / "layers.tflite")) == ["match"]
    assert statuses(torch2tfl.verify(Apply(torch.log), file_of(torch.log, X))) == ["match"]


@pytest.mark.parametrize("layer", [0, 2, 4])
def test_one_layer_five_percent_off_fails(layers, layer):
    changed = copy.deepcopy(layers[0])
    changed[layer].weight.data *= 1.05
    report = torch2tfl.verify(changed, layers[1], X)
    assert not report and statuses(report) == ["mismatch"] and "the file gives" in str(report)
    assert torch2tfl.verify(changed, layers[1], X, atol=0.5)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_tolerance_scales_with_the_output(scale):
    assert against(lambda x: x * scale, lambda x: x * (scale * 1.000001), X)
    assert not against(lambda x: x * scale, lambda x: x * (scale * 1.01), X)


def test_mask_values_do_not_loosen_the_tolerance():
    masked = torch.arange(6) > 1
    assert not against(lambda x: x.masked_fill(masked, -1e9), lambda x: (x * 1.05).masked_fill(masked, -1e9), X)


def test_fresh_inputs_find_what_the_example_hides():
    assert against(torch.abs, torch.relu, torch.zeros(9), trials=0)
    assert not against(torch.abs, torch.relu, torch.zeros(9))


def test_seed_sets_the_trials():
    model = file_of(lambda x: x * 1.1, X)
    first, again, other = (torch2tfl.verify(nn.Identity(), model, seed=seed).outputs for seed in (1, 1, 2))
    assert first == again != other


def test_token_ids_cover_the_table_and_masks_stay_masks():
    masks = []

    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(50, 4)

        def forward(self, ids, attention_mask):
            masks.append(attention_mask)
            return self.table(ids) * attention_mask[..., None]

    module, args = Text(), (torch.zeros(2, 16, dtype=torch.long), torch.ones(2, 16, dtype=torch.long))
    model = file_of(module, *args)
    masks.clear()
    assert torch2tfl.verify(module, model, args)
    rows = torch.cat(masks)
    assert rows[:, 0].all() and (rows.diff() <= 0).all() and rows.unique().tolist() == [0, 1]
    module.table.weight.data[25:] += 1
    assert not torch2tfl.verify(module, model, args)


def test_inputs_that_pytorch_rejects_are_no_evidence():
    def picky(x):
        assert torch.equal(x, X)
        return x * 2

    report = against(picky, lambda x: x * 2, X)
    assert report and report.trials == 1 and "only the example" in str(report)


def test_tied_indices_match_in_any_order():
    def from_the_end(x):
        values, indices = x.flip(1).topk(2)
        return values, 5 - indices, torch.arange(6.0)[5 - indices]

    def plain(x):
        values, indices = x.topk(2)
        return values, indices, torch.arange(6.0)[indices]

    assert against(plain, from_the_end, TIED)
    assert against(lambda x: x.argmax(1), lambda x: 5 - x.flip(1).argmax(1), TIED)
    assert against(lambda x: x.argsort(descending=True)[:, :2], lambda x: from_the_end(x)[1], TIED)


def test_near_ties_match():
    tilt = 1 + 2e-7 * torch.arange(6)
    assert against(lambda x: (x / tilt).argmax(1), lambda x: (x * tilt).argmax(1), TIED)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x.topk(3).indices[:, 1:],
        lambda x: x.topk(1).indices.repeat(1, 2),
        lambda x: x.topk(2).indices + 6,
    ],
)
def test_wrong_indices_do_not_match(wrong):
    assert not against(lambda x: x.topk(2).indices, wrong, TIED, trials=0)


def test_rounding_may_flip_a_threshold_but_an_offset_may_not():
    x = torch.randn(200_000)
    report = against(lambda x: (x * 255).long(), lambda x: (x * 255.0001).long(), x)
    assert report and report.outputs[0].max_abs_error == 1
    assert not against(lambda x: (x * 255).long(), lambda x: (x * 255 + 0.05).long(), x)


def test_cancellation_is_rounding():
    assert against(lambda x: (x - x.mean()).sum(), lambda x: x.sum() - x.mean() * 24, X)


@pytest.mark.parametrize(
    ("function", "word"),
    [
        (lambda x: (-x.abs()).relu(), "all zero"),
        (lambda x: x.clamp(50, 60), "constant"),
        (lambda x: x + torch.nan, "NaN"),
    ],
)
def test_outputs_that_show_nothing(function, word):
    report = against(function, function, X)
    assert report and statuses(report) == ["inconclusive"]
    assert word in str(report) and "shows nothing" in str(report)


def test_largest_float_stands_for_infinity():
    largest = torch.finfo().max
    assert against(lambda x: x.masked_fill(x < 0, -torch.inf), lambda x: x.masked_fill(x < 0, -largest), X)
    report = against(lambda x: x, lambda x: x + torch.nan, X)
    assert not report and json.dumps(report.to_dict(), allow_nan=False)


def test_random_outputs_are_named():
    with pytest.warns(UserWarning, match="output_1 is random"):
        model = torch2tfl.convert(Apply(lambda x: (x * 2, x + torch.rand_like(x))), X)
    report = torch2tfl.verify(Apply(lambda x: (x * 3, x + torch.rand_like(x))), model, X)
    assert statuses(report) == ["mismatch", "random"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_widths_are_judged_in_float32(layers, dtype):
    module = copy.deepcopy(layers[0]).to(dtype)
    model = file_of(module, X.to(dtype))
    assert model(X.to(dtype)).dtype == torch.float32
    assert torch2tfl.verify(module, model).outputs[0].snr_db > 100
    module[2].weight.data *= 1.05
    assert not torch2tfl.verify(module, model, X.to(dtype))
    assert module[2].weight.dtype == dtype


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16])
@pytest.mark.parametrize("shape", [(), (1,), (3, 3)])
def test_fresh_inputs_of_any_dtype(dtype, shape):
    example = (5 * torch.rand(shape)).to(dtype)
    report = against(lambda x: x * 0.5, lambda x: x * 0.5, example)
    assert report and report.trials == 3


def test_state_is_compared_over_calls_and_left_alone():
    class Decay(nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.rate = rate
            self.register_buffer("memory", torch.zeros(4, 6))

        def forward(self, x):
            self.memory.mul_(self.rate).add_(x.mul_(2))
            return self.memory + 1

    module, x = Decay(0.5), X.clone()
    model, state = file_of(module, x), torch.get_rng_state()
    assert torch2tfl.verify(module, model, x)
    assert module.training and not module.memory.any() and torch.equal(x, X)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch2tfl.verify(Decay(0.9), model, x)


def test_data_dependent_sizes():
    report = against(lambda x: x[x > 0], lambda x: x[x > 0], torch.zeros(9))
    assert statuses(report) == ["match"]
    assert "has shape" in str(against(lambda x: x[x > 0], lambda x: x[x > 1], X))


def test_control_flow():
    module = Apply(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    assert torch2tfl.verify(module, file_of(module, X), X)


def test_exported_program(layers):
    program = torch.export.export(layers[0], (X,))
    assert statuses(torch2tfl.verify(program, torch2tfl.convert(program))) == ["match"]


def test_file_that_does_not_run_is_a_failure():
    table, rows = torch.randn(3, 2), torch.tensor([0, 7])
    report = against(lambda i: table[i % 3], lambda i: nn.functional.embedding(i, table), rows)
    assert not report and "LiteRT cannot run the file" in str(report)


def test_other_signature(layers):
    module, model = layers
    assert "returns 2 tensors" in str(torch2tfl.verify(Apply(lambda x: (x, x)), model, X))
    for args, expected in (((X, X), "2 example tensors"), (X[:1], r"the file takes \[4, 6\]")):
        with pytest.raises(ConversionError, match=expected):
            torch2tfl.verify(module, model, args)
    with pytest.raises(ConversionError, match="fails in PyTorch"):
        torch2tfl.verify(nn.Linear(2, 2), model)


@pytest.mark.parametrize("settings", [{"trials": -1}, {"rtol": -1.0}, {"atol": float("nan")}, {"seed": 2**70}])
def test_bad_settings(layers, settings):
    with pytest.raises(ConversionError, match="must be"):
        torch2tfl.verify(*layers, X, **settings)


def test_convert_refuses_a_mismatch():
    module = Apply(lambda x: x * (2 if torch.compiler.is_exporting() else 3))
    with pytest.raises(ConversionError, match="does not match Apply"):
        torch2tfl.convert(module, X)
    torch.testing.assert_close(torch2tfl.convert(module, X, verify=False)(X), X * 2)


def test_conversion_reports_its_stages(layers):
    stages = []
    conversion = pipeline.convert(Source(layers[0], (X,)), Options(), lambda stage, *_: stages.append(stage)).outcome
    assert stages == list(conversion.seconds) == ["capture", "lower", "optimise", "serialize", "verify"]
    assert conversion.verification and conversion.lowerings


@pytest.mark.parametrize("example", [(3, 6, 4), (1, 6, 4)])
def test_each_size_is_tried_at_one_alone(example):
    pool = Apply(lambda x: (x.sum(2, True).squeeze().softmax(-1).reshape(x.shape[0], -1, 1) * x).sum(1))
    sizes = (({0: torch.export.Dim("b"), 1: torch.export.Dim("n")},),)
    with pytest.raises(ConversionError, match=r"n = 1|needs"):
        torch2tfl.convert(pool, torch.randn(example), dynamic_shapes=sizes)


@pytest.mark.parametrize("value", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(8), nn.GroupNorm(8, 8)])
def test_a_blank_example_before_a_norm(norm, value):
    module, x = nn.Sequential(nn.Conv2d(3, 8, 3), norm, nn.ReLU()), torch.full((1, 3, 32, 32), value)
    model = torch2tfl.convert(module, x)
    module.append(Apply(lambda y: y + 0.2))
    assert not torch2tfl.verify(module, model, x, trials=0)


@pytest.mark.parametrize("phase", [torch.angle, lambda z: torch.atan2(z.imag, z.real), lambda z: z.angle().sum(1)])
def test_a_phase_is_pi_or_minus_pi(phase):
    def of(change):  # the first frame is symmetric, so its whole spectrum is real
        return lambda x: phase(change(torch.stft(x, 128, 64, window=torch.hann_window(128), return_complex=True)))

    x = torch.randn(8, 500)
    assert against(of(lambda z: z), of(lambda z: z), x)
    assert not against(of(lambda z: z), of(lambda z: z.conj()), x)


def test_near_ties_decide_which_boxes_survive():
    from torchvision.ops import nms

    boxes = torch.arange(40.0)[:, None] + torch.tensor([0, 0, 9, 9])

    def detect(sign, overlap=0.5):
        return lambda x: boxes[nms(boxes, 1 + sign * 1e-6 * x.tanh(), overlap)] * 2

    x = torch.randn(40)
    assert against(detect(1), detect(-1), x)
    assert not against(detect(1), detect(-1, overlap=0.2), x)


def test_a_trial_in_a_functions_tail_may_be_off_by_rounding():
    tail = torch.linspace(-4.8, -4.4, 24).view(4, 6)
    assert against(nn.functional.gelu, nn.functional.gelu, X, calibration=[X, X + 1, tail])
    assert not against(nn.functional.gelu, lambda x: nn.functional.gelu(x) + 1e-5, X, calibration=[X, X + 1, tail])
