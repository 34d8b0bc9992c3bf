import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.export import Dim

import torch2tfl
from support.converting import Apply, Function
from support.model_files import folder, write  # noqa: F401
from torch2tfl import pipeline
from torch2tfl.cli import main
from torch2tfl.options import Options
from torch2tfl.sources.source import Source
from torch2tfl.verification import way_search

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


def either(condition, x, then=torch.sin, otherwise=torch.cos):
    return torch.cond(condition, lambda x: then(x), lambda x: otherwise(x), (x,))


def file_of(module, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch2tfl.convert(module, args, verify=False, **options)


def converted(module, *args, **options):
    return pipeline.convert(Source(module, args, {}), Options(**options)).outcome.verification


def counts(report):
    return report.ways.reached, report.ways.total


def test_a_file_without_branches_has_no_ways():
    report = converted(Apply(torch.sin), X)
    assert report.ways is None and report.to_dict()["ways"] is None and report.trials == 3


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: x.max() > 500,
        lambda x: x.abs().max() < 0.01,
        lambda x: x.min() > 0,
        lambda x: (x == 0).all(),
        lambda x: (x.mean() > 20) & (x.mean() < 22),
    ],
)
def test_floats_are_found_for_the_other_way(condition):
    report = converted(Apply(lambda x: either(condition(x), x, torch.tanh, torch.neg)), X)
    assert report and counts(report) == (2, 2) and report.trials == 4 and not report.notices
    assert "2 of 2 ways reached" in str(report)


@pytest.mark.parametrize(
    ("flag", "condition"),
    [
        (torch.tensor(True), lambda flag: flag),
        (torch.tensor(0), lambda mode: mode == 37),
        (torch.tensor([[3, 4, 4, 5]]), lambda ids: (ids == 99).any()),
        (torch.tensor([9, 200], dtype=torch.uint8), lambda pixels: pixels.int().sum() == 0),
    ],
)
def test_other_integers_and_flags_are_found(flag, condition):
    report = converted(Function(lambda x, flag: either(condition(flag), x)), X, flag)
    assert report and counts(report) == (2, 2)


def test_a_fault_on_a_way_that_the_example_does_not_take_is_found():
    source, faulty = (Apply(lambda x, by=by: either(x.max() > 10, x, lambda x: x / by)) for by in (255, 256))
    report = torch2tfl.verify(source, file_of(faulty, X), X)
    assert not report and "On the example input with x times 3, output differs" in report.failures[0]
    assert report.divergence
    assert counts(torch2tfl.verify(source, file_of(faulty, X), X, trials=0)) == (1, 2)


def test_a_way_on_which_only_the_file_fails_is_a_fault():
    def lookup(x, offset):
        return either(x.max() > 10, x, lambda x: x[(x[:, 0] > 1e9).long() + offset])

    report = torch2tfl.verify(Apply(lambda x: lookup(x, 0)), file_of(Apply(lambda x: lookup(x, 7)), X), X)
    assert not report and "with x times 3: LiteRT cannot run" in report.failures[0]


class Unreachable(nn.Module):
    def forward(self, x):
        def inner(x):
            return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))

        return torch.cond(x.tanh().max() > 2, inner, lambda x: x * 2, (x,))


def test_ways_that_no_input_takes_are_named():
    module = nn.Sequential(nn.Tanh(), Unreachable())
    report = converted(module, X)
    assert report and counts(report) == (1, 4) and report.ways.inputs_tried == way_search.MOST_TRIES
    outer, *inner = report.ways.missed
    assert outer.condition and outer.module == "1" and "x.tanh().max() > 2" in outer.code
    assert [way.condition for way in inner] == [True, False]
    assert f"test_ways.py:{outer.line}" in report.notices[0] and "come out true" in report.notices[0]
    assert json.loads(json.dumps(report.to_dict()))["ways"]["missed"][0]["line"] == outer.line

    alone = torch2tfl.verify(module, file_of(module, X))
    assert counts(alone) == (1, 4) and (alone.ways.missed[0].module, alone.ways.missed[0].line) == ("1", 0)
    assert "never compared" in alone.notices[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: either(x.min() < 0, x, torch.log),
        lambda x: either(x.max() > 95, x, torch.exp),
        lambda x: either(x.sqrt().clamp(min=1).max() > 0, x),
    ],
)
def test_inputs_that_give_nan_or_overflow_are_no_evidence(function):
    report = converted(Apply(function), X.abs())
    assert report and counts(report) == (1, 2)


def test_larger_sizes_are_tried():
    report = converted(Apply(lambda x: either(x.shape[0] > 40, x)), X, dynamic_shapes=({0: Dim("rows")},))
    assert report and counts(report) == (2, 2) and {"rows": 64} in report.sizes


class Counter(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.then = then
        self.register_buffer("calls", torch.zeros((), dtype=torch.int32))
        self.register_buffer("level", torch.zeros(16))

    def forward(self, x):
        self.calls += 1
        self.level.mul_(0.5).add_(x.sqrt().mean(0))  # so that some of the inputs that are tried are left out
        return either(self.calls == 12, self.level, self.then)


def test_state_goes_on_until_the_way_is_reached():
    file = file_of(Counter(torch.tanh), X.abs())
    report = torch2tfl.verify(Counter(torch.tanh), file, X.abs())
    assert report and counts(report) == (2, 2) and report.trials == 12 and report.ways.inputs_tried > 9
    wrong = torch2tfl.verify(Counter(torch.neg), file, X.abs())
    assert not wrong and wrong.divergence


def test_a_branch_in_a_loop_counts_only_if_the_loop_ran():
    def shrink(x):
        def body(x):
            return (either(x.sum() > 0, x, lambda x: x / 2, lambda x: x / 3),)

        return torch.while_loop(lambda x: x.abs().max() > 10, body, (x,))[0]

    file = file_of(Apply(shrink), X)
    assert counts(torch2tfl.verify(Apply(shrink), file, X, trials=0)) == (0, 2)
    report = torch2tfl.verify(Apply(shrink), file, X)
    assert report and counts(report) == (2, 2)


def test_an_input_on_which_a_loop_never_ends_is_left_out(monkeypatch):
    def grow(x):
        y = torch.while_loop(lambda x: x.abs().max() < 1, lambda x: (x * 2,), (x,))[0]
        return either((x == 0).all(), y)

    monkeypatch.setattr(way_search, "LEAST_PATIENCE", 0.2)
    monkeypatch.setattr(way_search, "PATIENCE", 0)
    report = converted(Apply(grow), X)
    assert report and counts(report) == (1, 2)


def test_a_decision_on_its_threshold_may_go_either_way():
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    level = float(x.max())
    below, above, far = (Apply(lambda x, by=by: either(x.max() > level * by, x)) for by in (0.999999, 1.000001, 1.001))
    file = file_of(below, x)
    assert torch2tfl.verify(above, file, x) and not torch2tfl.verify(far, file, x)


class Gated(nn.Module):
    def __init__(self, condition):
        super().__init__()
        torch.manual_seed(0)
        self.condition = condition
        self.first, self.left, self.right = nn.Linear(16, 128), nn.Linear(128, 64), nn.Linear(128, 64)

    def forward(self, x):
        y = self.first(x)
        return torch.cond(self.condition(y), lambda y: self.left(y), lambda y: self.right(y), (y,))


def data(count):
    return list(torch.randn(count, 4, 16, generator=torch.Generator().manual_seed(1)))


def test_calibrated_ranges_are_judged_on_real_data_alone():
    module, samples = Gated(lambda y: y.mean(0).abs().max() > 2), data(32)
    report = converted(module, X, quantize="int8", calibration=samples)
    assert report and counts(report) == (1, 2) and report.trials == report.real_inputs == 8
    assert "Give calibration data" in report.notices[0]

    samples[13] = samples[13] + 3  # not among the usual 8
    report = converted(module, X, quantize="int8", calibration=samples)
    assert report and counts(report) == (2, 2) and report.trials == report.real_inputs == 9


def test_quantized_weights_are_compared_on_the_other_way():
    module = Gated(lambda y: y.max() > 10)
    file = file_of(module, X, quantize="dynamic-int8")
    report = torch2tfl.verify(module, file, X)
    assert report and counts(report) == (2, 2) and not report.notices
    other, off = copy.deepcopy(module), copy.deepcopy(module)
    other.left.reset_parameters()
    assert not torch2tfl.verify(other, file, X)
    off.left.weight.data *= 2
    report = torch2tfl.verify(off, file, X)
    assert report and "does not decide" in report.notices[0]
    assert not torch2tfl.verify(off, file, X, min_snr=20)


@pytest.mark.parametrize("mode", ["fp16", "dynamic-int8", "int8", "dynamic-int4"])
def test_a_decision_that_quantization_flips_is_no_fault(mode):
    module, samples = Gated(lambda y: y.sum() > 0), data(8)
    with torch.no_grad():  # half of the samples come to lie on the threshold
        slope = module.first.weight.sum(0)
        samples[:4] = [x - module.first(x).sum() * slope / slope.square().sum() / len(x) for x in samples[:4]]
        samples += [-2 * module.first.bias.sum() * slope / slope.square().sum() - x for x in samples[:4]]
    samples = samples[:2] + samples[4:10]
    report = converted(module, X, quantize=mode, calibration=samples)
    assert report and any("decide otherwise" in notice for notice in report.notices)


class Shuffling(nn.Module):
    """Each decision moves the values in a way of its own."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.votes, self.head = nn.Linear(128, 16, bias=False), nn.Linear(128, 64)
        self.orders = [torch.randperm(64) for _ in range(16)]

    def forward(self, x):
        y = self.head(x)
        for order, vote in zip(self.orders, self.votes(x)[0].unbind(), strict=True):
            y = either(vote > 0, y, lambda y, order=order: y[:, order], torch.neg)
        return y


def test_a_trial_with_many_flips_is_left_out_unless_most_have_them():
    module, samples = Shuffling(), torch.randn(8, 1, 128, generator=torch.Generator().manual_seed(0))
    votes = module.votes.weight.detach()
    on_every_threshold = samples - samples @ votes.pinverse() @ votes
    clear = on_every_threshold + (samples @ votes.T).sign() @ votes.pinverse().T
    file = file_of(module, clear[0], quantize="dynamic-int8")
    report = torch2tfl.verify(module, file, calibration=[*clear[:7], on_every_threshold[7]], trials=0)
    assert report and "On real input 8, the file differs" in report.notices[0]
    assert not torch2tfl.verify(module, file, calibration=list(on_every_threshold), trials=0)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rest = nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(16, 16), nn.Tanh())))

    def forward(self, x):
        if x.max() < 10:
            return -x
        if x.tanh().max() > 2:
            return x
        return self.rest(x)


def test_a_fault_is_located_within_its_way():
    module = Deep()
    file = file_of(module, X)
    module.rest[4].weight.data *= 1.1
    report = torch2tfl.verify(module, file, X)
    assert not report and [place.module for place in report.divergence.places] == ["rest.4"]


def test_a_plain_if_is_named_by_its_line():
    report = converted(Deep(), X)
    (way,) = report.ways.missed
    assert report and counts(report) == (3, 4) and (way.condition, way.code) == (True, "if x.tanh().max() > 2:")


def test_the_commands_and_the_page_tell_the_ways():
    source = write("""
class Net(nn.Module):
    def forward(self, x):
        return torch.cond(x.tanh().min() < -2, torch.sin, torch.cos, (x,))
""")
    converting = CliRunner().invoke(main, ["convert", source, "out.tflite", "--input", "2,3", "--report", "page.html"])
    assert "1 of 2 ways reached" in converting.stdout and "x.tanh().min() < -2" in converting.stderr
    assert all(text in Path("page.html").read_text() for text in ("1 of 2 ways reached", "x.tanh().min() &lt; -2"))
    ways = json.loads(CliRunner().invoke(main, ["verify", source, "out.tflite", "--json"]).stdout)["verification"][
        "ways"
    ]
    assert ways["missed"] == [{"condition": True, "module": "", "file": "", "line": 0, "code": ""}]


def test_each_signature_counts_its_own_ways():
    functions = {"plain": torch.sin, "one": lambda x: either(x.max() > 10, x), "two": lambda x: either(x.min() > 1, x)}
    programs = {key: torch.export.export(Apply(function), (X,)) for key, function in functions.items()}
    report = converted(programs)
    assert report and counts(report) == (4, 4)
