"""Faults planted at known layers, and where `verify` says that they are."""

import copy
import dataclasses
import json
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import torch2tfl
from support.converting import Function
from torch2tfl import ConversionError, pipeline, runtime
from torch2tfl.fileformat import metadata, reader
from torch2tfl.options import VerifyOptions
from torch2tfl.sources.source import Source
from torch2tfl.verification import divergence, verifier

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.norm, self.relu = nn.BatchNorm2d(16), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.conv2(self.relu(self.norm(self.conv1(x))))
        y += x
        return self.relu(y)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 16, 3), nn.Sequential(Residual(), Residual())
        self.head = nn.Linear(16 * 8 * 8, 20)

    def forward(self, x):
        x = self.blocks(self.stem(x))
        return self.head(x.flatten(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.proj = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.norm2, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks, self.head = nn.Embedding(50, 32), nn.Sequential(Block(), Block()), nn.Linear(32, 50)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))


def made(kind):
    """With weights that keep the signal's size, and norms that have a gain to fold."""
    torch.manual_seed(0)
    module = kind().eval().requires_grad_(False)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.LayerNorm | nn.BatchNorm2d):
            layer.weight.uniform_(0.5, 1.5)
            layer.bias.normal_(0, 0.2)
    return module, [(torch.randn(2, 3, 10, 10) if kind is Cnn else torch.randint(50, (2, 16)),) for _ in range(4)]


def changed(module, path, change=lambda weight: weight * 1.05):
    module = copy.deepcopy(module)
    layer = module.get_submodule(path)
    layer.weight.data = change(layer.weight.data)
    return module


def shuffled(weight):
    return weight.flatten()[torch.randperm(weight.numel(), generator=torch.Generator().manual_seed(0))].view_as(weight)


def blamed(report):
    assert not report and report.divergence.places, report
    return list(dict.fromkeys(place.module for place in report.divergence.places))


def file_of(source, *args, **options):
    return torch2tfl.convert(source, args, verify=False, **options)


# Each layer, and all that may be named with it because the file fuses them or moves factors between them.
PLANTED = {
    Cnn: {
        "stem": set(),
        "blocks.0.conv1": {"blocks.0.norm", "blocks.0.relu", "blocks.0.conv2"},
        "blocks.1.conv2": {"blocks.1.conv1", "blocks.1.norm", "blocks.1.relu"},
        "head": set(),
    },
    Transformer: {
        "embed": set(),
        "blocks.0.proj": {"blocks.0"},
        "blocks.1.up": {"blocks.1.norm2"},
        "blocks.1.down": set(),
        "head": set(),
    },
}


@pytest.mark.parametrize("mode", [None, "dynamic-int8", "int8"])
@pytest.mark.parametrize("kind", PLANTED)
def test_changed_weights(kind, mode):
    module, samples = made(kind)
    file = file_of(module, *samples[0], quantize=mode, calibration=samples if mode == "int8" else None)
    for path, fused in PLANTED[kind].items():
        for change in (shuffled, lambda weight: weight * (3 if mode else 1.01)):
            report = torch2tfl.verify(changed(module, path, change), file, samples[0], trials=0)
            assert {path} <= set(blamed(report)) <= {path} | fused, str(report)


class Classifier(Transformer):
    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids))[:, -1])


@pytest.mark.parametrize("path", ["blocks.1.proj", "blocks.1.up", "blocks.1.down"])
def test_a_block_of_which_one_token_is_computed(path):
    module, samples = made(Classifier)
    file = file_of(module, *samples[0])
    slight, gross = (torch2tfl.verify(changed(module, path, *f), file, samples[0], trials=0) for f in ([], [shuffled]))
    assert {path} <= set(blamed(slight)) <= {path} | PLANTED[Transformer].get(path, set()), str(slight)
    assert path in blamed(gross) and len(blamed(gross)) <= 4, str(gross)


@pytest.mark.parametrize("mode", ["fp16", "dynamic-int4", "int16x8"])
def test_the_other_modes(mode):
    module, samples = made(Transformer)
    file = file_of(module, *samples[0], quantize=mode, calibration=samples if mode == "int16x8" else None)
    assert blamed(torch2tfl.verify(changed(module, "blocks.0.down", shuffled), file, samples[0])) == ["blocks.0.down"]


@pytest.fixture(scope="module")
def cnn():
    module, samples = made(Cnn)
    return module, samples[0], file_of(module, *samples[0])


def test_the_report_has_the_line_and_the_layers(cnn):
    module, args, file = cnn
    report = torch2tfl.verify(changed(module, "blocks.1.conv2"), file, args)
    (place,) = report.divergence.places
    assert place.module == "blocks.1.conv2" and place.file.endswith("test_divergence.py")
    assert place.code == "y = self.conv2(self.relu(self.norm(self.conv1(x))))"
    assert f"The first divergence is in blocks.1.conv2.\n  {place.place}" in str(report)
    layers = json.loads(json.dumps(report.to_dict(), allow_nan=False))["layers"]
    (at,) = (i for i, layer in enumerate(layers) if layer["diverges"])
    assert layers[at]["module"] == "blocks.1.conv2" and layers[at]["snr_db"] == pytest.approx(26.4, abs=1.5)
    assert at > 3 and all(layer["snr_db"] is None or layer["snr_db"] > 100 for layer in layers[:at])
    assert pickle.loads(pickle.dumps(report)) == report


def test_the_first_of_two_faults_is_named(cnn):
    module, args, file = cnn
    twice = changed(changed(module, "blocks.0.conv2", lambda weight: weight * 1.002), "head", shuffled)
    assert blamed(torch2tfl.verify(twice, file, args)) == ["blocks.0.conv2"]


@pytest.mark.parametrize("mode", [None, "int8"])
def test_damaged_buffer(mode, tmp_path):
    module, samples = made(Cnn)
    file = file_of(module, *samples[0], quantize=mode, calibration=mode and samples)
    (weights,) = (
        x for x in reader.read_file(file._file.path).subgraphs[0].tensors if x.name == "blocks.1.conv1.weight"
    )
    damaged = bytes(file).replace(bytes(weights.data), np.roll(weights.array(), 5).tobytes())
    (tmp_path / "damaged.tflite").write_bytes(damaged)
    assert "blocks.1.conv1" in blamed(torch2tfl.verify(module, tmp_path / "damaged.tflite", samples[0]))[-3:]


@torch.library.custom_op("divergence::mirror", mutates_args=())
def mirror(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


mirror.register_fake(torch.empty_like)


class Mirrored(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3)

    def forward(self, x):
        x = self.first(x).tanh()
        x = mirror(x)
        return self.last(x.sin())


def test_a_wrong_decomposition_that_only_moves_values():
    torch2tfl.register_decomp(torch.ops.divergence.mirror.default)(lambda x: x.flip(-2))
    with pytest.raises(ConversionError, match=r"x = mirror\(x\)") as caught:
        torch2tfl.convert(Mirrored(), torch.randn(1, 3, 8, 8))
    assert blamed(caught.value.report) == [""]
    assert caught.value.report.divergence.places[0].code == "x = mirror(x)"


def test_an_exported_program(cnn):
    module, args, file = cnn
    report = torch2tfl.verify(torch.export.export(changed(module, "blocks.0.conv2"), args), file)
    assert blamed(report) == ["blocks.0.conv2"] and "self.conv2(" in report.divergence.places[0].code


def test_channels_last(cnn):
    module, args, _ = cnn
    assert blamed(torch2tfl.verify(changed(module, "stem"), file_of(module, *args, channels_last=True), args)) == [
        "stem"
    ]


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.between = nn.Linear(8, 8), nn.Linear(8, 8)
        self.again = self.twice

    def forward(self, x):
        x = self.between(self.twice(x).tanh())
        return self.again(x.tanh()).sin()


@pytest.mark.parametrize("path", ["twice", "between"])
def test_a_module_that_is_called_twice(path):
    module, x = Shared(), torch.randn(4, 8)
    assert blamed(torch2tfl.verify(changed(module, path), file_of(module, x), x)) == [path]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.reads, self.writes = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("memory", torch.zeros(4, 8))

    def forward(self, x):
        y = self.reads(x + self.memory)
        self.memory[:2] = self.writes(x)[:2]
        return y


def test_wrong_state_is_traced_to_the_call_that_wrote_it():
    module, x = Stateful(), torch.randn(4, 8)
    assert blamed(torch2tfl.verify(changed(module, "writes"), file_of(module, x), x)) == ["writes"]


class BranchOnSize(nn.Module):
    def forward(self, x):
        return x.sin() if x.shape[0] > 1 else x.cos()


def test_a_fault_at_one_dynamic_size():
    module, x = nn.Sequential(nn.Linear(8, 8), BranchOnSize(), nn.Tanh()), torch.randn(4, 8)
    file = file_of(module, x, dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert blamed(torch2tfl.verify(module, file, x)) == ["1"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.loop, self.after = nn.Linear(8, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 8)

    def forward(self, x):
        return self.after(self.loop(self.before(x).tanh())[0])


def test_a_loop():
    module, x = Recurrent(), torch.randn(2, 12, 8)
    file, other = file_of(module, x), copy.deepcopy(module)
    other.loop.weight_hh_l0.data *= 1.1
    assert blamed(torch2tfl.verify(other, file, x)) == ["loop"]
    assert blamed(torch2tfl.verify(changed(module, "after"), file, x)) == ["after"]


def test_rounding_alone_is_no_divergence():
    module, samples = made(Cnn)
    report = torch2tfl.verify(module, file_of(module, *samples[0], quantize="dynamic-int8"), samples[0], min_snr=60)
    assert not report and not report.divergence.places and "gradually" in str(report) and report.layers


def test_another_converters_file_is_not_guessed_at(cnn, tmp_path):
    module, args, file = cnn
    (tmp_path / "foreign.tflite").write_bytes(bytes(file).replace(metadata.KEY.encode(), metadata.KEY.upper().encode()))
    report = torch2tfl.verify(changed(module, "stem"), tmp_path / "foreign.tflite", args)
    assert not report and not report.divergence.places and "cannot be located" in str(report)


def test_a_fault_of_one_xnnpack_kernel():
    """Its EXP gives 0 for NaN."""
    steps = (
        nn.Linear(8, 8),
        Function(torch.log),
        Function(torch.exp),
        Function(lambda x: x.nan_to_num(5.0)),
        nn.Linear(8, 8),
    )
    module, x = nn.Sequential(*steps), torch.randn(32, 8)
    report = torch2tfl.verify(module, file_of(module, x), x)
    assert blamed(report) == ["2"] and "XNNPACK" in report.divergence.summary


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.inside, self.after = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.choice = Function(lambda x: torch.cond(x.abs().sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)))

    def forward(self, x):
        x = self.choice(self.before(x))
        with torch.no_grad():
            x = self.inside(x).tanh()
        return self.after(x)


def test_nested_graphs_and_several_signatures():
    module, x = Branches(), torch.randn(32, 8)
    programs = {"right": torch.export.export(Shared(), (x,)), "wrong": torch.export.export(module, (x,))}
    file, other = file_of(programs), changed(module, "inside")
    assert blamed(torch2tfl.verify(programs | {"wrong": torch.export.export(other, (x,))}, file)) == ["inside"]
    assert blamed(torch2tfl.verify(other, file_of(module, x), x)) == ["inside"]


def test_inputs_that_the_target_narrows():
    module, samples = made(Transformer)
    file = file_of(module, *samples[0], target="gpu")
    assert blamed(torch2tfl.verify(changed(module, "blocks.0.down"), file, samples[0])) == ["blocks.0.down"]


def test_a_fault_that_only_the_usual_interpreter_has(cnn, monkeypatch):
    run = runtime.Session.run

    def spoilt(self, *args):
        return {name: -y if type(self) is runtime.Session else y for name, y in run(self, *args).items()}

    monkeypatch.setattr(runtime.Session, "run", spoilt)
    report = torch2tfl.verify(cnn[0], cnn[2], cnn[1])
    assert not report and not report.divergence.places and "XNNPACK" in report.divergence.summary


def test_a_failure_of_locating_hides_nothing(cnn, monkeypatch):
    module, args, file = cnn
    whole = torch2tfl.verify(changed(module, "stem"), file, args)
    too_large = mock.Mock(side_effect=MemoryError)
    for name, value, reason in (("MOST_BYTES", 100, "smaller input"), ("Probes", too_large, "MemoryError")):
        monkeypatch.setattr(divergence, name, value)
        report = torch2tfl.verify(changed(module, "stem"), file, args)
        assert reason in report.divergence.summary
        assert dataclasses.replace(report, divergence=whole.divergence, layers=whole.layers) == whole
    monkeypatch.setattr(divergence, "Probes", None)
    with pytest.raises(TypeError):  # a bug of ours is not passed off as a property of the file
        torch2tfl.verify(changed(module, "stem"), file, args)


def test_a_match_looks_inside_only_on_request(cnn, monkeypatch):
    module, args, file = cnn
    report = pipeline.verify(Source(module, args), file._file, VerifyOptions(by_layer=True))
    assert report and not report.divergence and all(layer.snr_db > 100 for layer in report.layers)
    assert {"stem", "blocks.0.relu", "blocks.1.conv2", "head"} <= {layer.module for layer in report.layers}
    monkeypatch.setattr(verifier, "examine", pytest.fail)
    assert torch2tfl.verify(module, file, args).layers == []


def test_a_layer_keeps_its_name_under_a_functional_activation():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.head = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 2, 1)

        def forward(self, x):
            return self.head(self.second(self.first(x).relu()).relu())

    module, x = Net().eval(), torch.randn(1, 3, 12, 12)
    file = torch2tfl.convert(module, x)
    module.second.weight.data *= 1.05
    layers = torch2tfl.verify(module, file, x).layers
    assert [(layer.module, layer.diverges) for layer in layers] == [("first", False), ("second", True), ("head", False)]
