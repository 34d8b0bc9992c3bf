"""Quantized models, run in the real interpreter against eager PyTorch."""

import itertools
import json
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn
from torch.export import Dim
from torch.utils.data import DataLoader, TensorDataset

import torch2tfl
from support.converting import RESOLVERS, Function, inputs_of, operators, runner, snr, tensor_types
from support.model_files import NET, folder, write  # noqa: F401
from torch2tfl import ConversionError, Quantization
from torch2tfl.cli import main
from torch2tfl.options import MODES

INTEGERS = Quantization("int8", integer_only=True)


def dense_types(model):
    """The input's and the filter's type, for each dense layer."""
    pairs = zip(operators(bytes(model)), tensor_types(bytes(model)), strict=True)
    return [tuple(types[:2]) for name, types in pairs if name == "FULLY_CONNECTED"]


def assert_close(model, module, trials, least):
    """The trials are consecutive calls."""
    with torch.no_grad():
        wanted = [module(*args) for args in trials]
    for label, resolver in RESOLVERS.items():
        run = runner(bytes(model), resolver)
        for args, want in zip(trials, wanted, strict=True):
            assert snr(run(*args)[0], want[0] if isinstance(want, tuple) else want) > least, label


def rows(*shape, count=16):
    return [(torch.randn(shape),) for _ in range(count)]


def mlp(*widths):
    layers = [part for a, b in itertools.pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


def cnn():
    convolutions = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*convolutions, nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10)).eval()


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.qkv = nn.Embedding(512, 64), nn.LayerNorm(64), nn.Linear(64, 192)
        self.head = nn.Linear(64, 512, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, mask):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        return self.head(x + F.scaled_dot_product_attention(q, k, v, mask[:, None].bool()))


def sentences(lengths):
    return [(torch.randint(512, (2, n)), (torch.arange(n) <= n // 2).long().repeat(2, 1)) for n in lengths]


@pytest.mark.parametrize("quantize", [*MODES, INTEGERS], ids=str)
def test_a_language_model_with_dynamic_sizes_and_tied_weights(quantize):
    module, data = Language().eval(), sentences(range(6, 22))
    sizes = [{0: Dim("batch"), 1: Dim("length")}] * 2
    model = torch2tfl.convert(module, data[0], dynamic_shapes=sizes, quantize=quantize, calibration=data)
    assert_close(model, module, sentences([3, 40]), {"fp16": 60, "dynamic-int4": 18}.get(str(quantize), 28))
    bytes_each = {"fp16": 2, "dynamic-int4": 0.57}.get(str(quantize), 1)
    assert len(bytes(model)) < (512 + 192) * 64 * bytes_each + 24_000  # the table is there once


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min, -torch.inf])
@pytest.mark.parametrize("how", ["added", "filled"])
def test_a_mask_ruins_no_range_even_if_calibration_never_sees_it(how, fill):
    def attend(x, keep):
        scores = x @ x.mT / 4
        scores = scores + torch.where(keep, 0, fill) if how == "added" else scores.masked_fill(~keep, fill)
        return scores.softmax(-1) @ x

    data = [(x, torch.ones(8, dtype=torch.bool)) for (x,) in rows(2, 8, 8)]
    model = torch2tfl.convert(Function(attend), data[0], quantize=INTEGERS, calibration=data)
    assert_close(model, attend, [(data[1][0], torch.arange(8) < 5)], 25)


@pytest.mark.parametrize("fill", [-1e4, -1e9])
@pytest.mark.parametrize("quantize", ["int8", Quantization("dynamic-int4", min_snr=35)], ids=["int8", "budget"])
def test_masked_scores_in_an_output_drown_nothing(quantize, fill):
    def policy():
        return nn.Sequential(nn.Linear(32, 8), Function(lambda y: y.masked_fill(torch.arange(8) > 5, fill))).eval()

    module, data = policy(), rows(8, 32)
    model, (x,) = torch2tfl.convert(module, data[0], quantize=quantize, calibration=data), data[0]
    assert snr(model(x)[:, :6], module(x)[:, :6]) > 33 and (model(x)[:, 6:] == fill).all()
    assert not torch2tfl.verify(policy(), model, x)


def test_a_large_temperature_is_no_mask():
    module, data = Function(lambda x: (x * 1e4).softmax(-1)), [(x / 1e4,) for (x,) in rows(8, 4)]
    assert_close(torch2tfl.convert(module, data[0], quantize="int8", calibration=data), module, data[:2], 30)


def test_a_table_keeps_the_rows_that_calibration_never_reads():
    table = nn.Embedding.from_pretrained(torch.tensor([[1.0, -1], [2, 0], [9, -7]]))
    model = torch2tfl.convert(table, torch.tensor([0]), quantize="int8", calibration=[torch.tensor([0, 1])])
    assert_close(model, table, [(torch.tensor([2]),)], 35)


def test_a_mask_that_is_an_input():
    class Masked(nn.Module):
        def forward(self, x, mask):
            return (x + mask).softmax(-1)

    data = [(x, torch.tensor([0, 0, 0, -torch.inf])) for (x,) in rows(8, 4)]
    assert_close(torch2tfl.convert(Masked(), data[0], quantize="int8", calibration=data), Masked(), data[:2], 30)


@pytest.mark.parametrize("quantize", ["fp16", "dynamic-int8", "int8", "int16x8", INTEGERS], ids=str)
def test_a_loop(quantize):
    module, data = nn.LSTM(8, 16).eval(), rows(12, 2, 8)
    model = torch2tfl.convert(module, data[0], quantize=quantize, calibration=data)
    content = bytes(model)
    assert "WHILE" in operators(content)
    assert any({"INT8", "FLOAT16"} & set(types) for graph in (1, 2) for types in tensor_types(content, graph))
    assert_close(model, module, data[1:3], 22)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("memory", torch.ones(4, 8))

    def forward(self, x, flag):
        y = torch.cond(flag, lambda x: self.left(x), lambda x: self.right(x), (x,))
        self.memory.copy_(self.memory / 2 + y)
        return self.memory * 2


@pytest.mark.parametrize("quantize", ["dynamic-int8", "int8", "int16x8", INTEGERS], ids=str)
def test_state_and_branches(quantize):
    module, data = Stateful().eval(), [(x, torch.tensor(i % 2 == 0)) for i, (x,) in enumerate(rows(4, 8))]
    model = torch2tfl.convert(module, data[0], quantize=quantize, calibration=data)
    assert {"IF", "ASSIGN_VARIABLE"} <= set(operators(bytes(model)))
    assert_close(model, module, data[:4], 30)


def test_a_branch_that_calibration_never_takes_keeps_float_activations():
    module, data = Stateful().eval(), [(x, torch.tensor(True)) for (x,) in rows(4, 8)]
    model = torch2tfl.convert(module, data[0], quantize="int8", calibration=data)
    assert "never reaches" in model.summary
    assert_close(model, module, [(data[0][0], torch.tensor(False))], 30)


@pytest.mark.parametrize(("mode", "boundary"), [("int8", "int8"), ("int8", "uint8"), ("int16x8", "int16")])
def test_an_integer_boundary(mode, boundary):
    module, data = cnn(), rows(2, 3, 8, 8)
    options = Quantization(mode, boundary=boundary, integer_only=True)
    torch2tfl.convert(module, data[0], quantize=options, calibration=data).save("model.tflite")
    model, (x,) = torch2tfl.load("model.tflite"), data[1]
    assert not any("FLOAT32" in types for types in tensor_types(bytes(model)))
    assert snr(model(x), module(x)) > 28 and torch2tfl.verify(module, model, x)
    (given,), (taken,) = model.signatures["serving_default"].inputs, model.signatures["serving_default"].outputs
    limits = np.iinfo(boundary)
    integers = (x / given.scale + given.zero_point).round().clamp(limits.min, limits.max).to(getattr(torch, boundary))
    for resolver in RESOLVERS.values():
        (y,) = runner(bytes(model), resolver)(integers)
        assert snr((y.float() - taken.zero_point) * taken.scale, module(x)) > 28


def test_patterns_and_block_size():
    module, data = mlp(64, 64, 64, 64, 8), rows(4, 64)
    options = Quantization("int8", layers={"[246]": "float", "4": "dynamic-int4", "6": "int16x8"}, block_size=64)
    model = torch2tfl.convert(module, data[0], quantize=options, calibration=data)
    assert dense_types(model) == [("INT8", "INT8"), ("FLOAT32", "FLOAT32"), ("FLOAT32", "INT4"), ("INT16", "INT8")]
    assert "the pattern '[246]' says so" in model.summary
    assert_close(model, module, data[:2], 20)
    with pytest.raises(ConversionError, match="'haed' matches no module"):
        torch2tfl.convert(module, data[0], quantize=Quantization("fp16", layers={"haed": "float"}))


def test_what_stays_float_is_told_or_refused():
    module, data = nn.Sequential(nn.Linear(8, 8), Function(torch.sin), nn.Linear(8, 8)).eval(), rows(4, 8)
    summary = torch2tfl.convert(module, data[0], quantize="int16x8", calibration=data).summary
    for text in ("float weights became", "SNR", "top-1", "no int16 kernel", "1 SIN", "for accelerators"):
        assert text in summary
    with pytest.raises(ConversionError, match=r"(?s)integer-only.*SIN would stay float"):
        torch2tfl.convert(module, data[0], quantize=INTEGERS, calibration=data)


def test_a_classifier_that_ends_in_argmax_can_be_integer_only():
    module, data = nn.Sequential(nn.Linear(8, 4), Function(lambda y: y.argmax(-1))).eval(), rows(32, 8)
    model = torch2tfl.convert(module, data[0], quantize=INTEGERS, calibration=data)
    for resolver in RESOLVERS.values():
        assert (runner(bytes(model), resolver)(*data[0])[0] == module(*data[0])).float().mean() > 0.8


def test_large_constants_that_stay_float_are_told():
    weights = torch.randn(2, 16, 64)
    model = torch2tfl.convert(Function(lambda x: x @ weights), torch.randn(2, 4, 16), quantize="dynamic-int8")
    assert "1 BATCH_MATMUL" in model.summary


def test_dead_channels_and_infinite_outputs():
    layer, data = nn.Linear(8, 4), rows(4, 8)
    with torch.no_grad():
        layer.weight[0], layer.weight[1], layer.bias[:2] = 0, 1e-12, 1.5
    assert_close(torch2tfl.convert(layer, data[0], quantize="int8", calibration=data), layer, data[:2], 35)
    module = nn.Sequential(layer, Function(lambda y: y.masked_fill(torch.arange(4) == 2, -torch.inf)))
    assert (torch2tfl.convert(module, data[0], quantize="int8", calibration=data)(*data[0])[:, 2] < -1e30).all()


def test_data_makes_4_bits_better():
    module, mixing = mlp(128, 128), torch.randn(16, 128)
    data = [(torch.randn(32, 16) @ mixing + 0.2 * torch.randn(32, 128) + 1,) for _ in range(17)]
    (x,) = data.pop()
    blind, informed = (torch2tfl.convert(module, x, quantize="dynamic-int4", calibration=c) for c in (None, data))
    assert snr(informed(x), module(x)) > snr(blind(x), module(x)) + 5


def test_uneven_channels_are_evened_out():
    module, data = mlp(32, 32, 8), rows(16, 32)
    with torch.no_grad():
        module[0].weight[0] *= 300
        module[2].weight[:, 0] /= 300
    assert_close(torch2tfl.convert(module, data[0], quantize="int8", calibration=data), module, data[:2], 30)


@pytest.mark.parametrize("calibrated", [False, True])
def test_outliers_are_spread_before_wide_dynamic_layers(calibrated):
    module = nn.Sequential(nn.RMSNorm(64), nn.Linear(64, 256)).eval()
    data = [(x * (1 + 50 * torch.eye(64)[torch.randint(64, (len(x),))]),) for (x,) in rows(16, 64)]
    model = torch2tfl.convert(
        module,
        data[0],
        dynamic_shapes=[{0: Dim("n")}],
        quantize="dynamic-int8",
        calibration=data if calibrated else None,
    )
    assert operators(bytes(model)).count("BATCH_MATMUL") == 1
    assert_close(model, module, [data[1], (data[2][0][:5],)], 42)


class Fragile(nn.Module):
    """The last row is huge in the middle, and its result is dropped: one range cannot serve it and the others."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = mlp(32, 32, 32), nn.Linear(32, 32, bias=False), mlp(32, 32, 32)

    def forward(self, x):
        gain = torch.tensor([1, 1, 1, 3000.0])[:, None]
        return self.last(self.middle(self.first(x) * gain) / gain + x / 20)


def test_the_error_budget():
    module, data = Fragile().eval(), rows(4, 32, count=24)
    with torch.no_grad():
        module.last[0].bias.zero_(), module.last[2].bias.zero_()
    with pytest.raises(ConversionError, match="--min-snr"):
        torch2tfl.convert(module, data[0], quantize="int8", calibration=data)
    model = torch2tfl.convert(module, data[0], quantize=Quantization("int8", min_snr=22), calibration=data)
    assert_close(model, module, rows(4, 32, count=3), 21)
    assert [types[0] for types in dense_types(model)] == ["INT8", "INT8", "FLOAT32", "INT8", "INT8"]
    assert "budget met" in model.summary and "in middle" in model.summary.replace(",", " in")
    for options in (Quantization("int8", min_snr=200), Quantization("int8", min_snr=22, integer_only=True)):
        with pytest.raises(ConversionError, match="cannot be met"):
            torch2tfl.convert(module, data[0], quantize=options, calibration=data)


@pytest.mark.parametrize(("mode", "least"), [("dynamic-int4", 30), ("int8", 50)])
def test_the_budget_raises_weights_when_it_must(mode, least):
    module, data = mlp(64, 64, 64, 64, 64), rows(8, 64)
    model = torch2tfl.convert(module, data[0], quantize=Quantization(mode, min_snr=least), calibration=data)
    assert_close(model, module, rows(8, 64, count=2), least - 1)
    assert "the error budget needs it" in model.summary


@pytest.mark.parametrize("mode", MODES)
def test_verify_tells_other_weights_and_the_module_is_untouched(mode):
    module, data = nn.Sequential(mlp(32, 32, 8), nn.Sigmoid()), rows(8, 32)
    state, weights = torch.get_rng_state(), module[0][0].weight.clone()
    model, again = (torch2tfl.convert(module, data[0], quantize=mode, calibration=data) for _ in range(2))
    assert bytes(model) == bytes(again)
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(weights, module[0][0].weight)
    report = torch2tfl.verify(module, model, data[0])
    assert report and report.outputs[0].snr_db > report.min_snr_db and report.outputs[0].agreement > 0.7
    assert not torch2tfl.verify(module, model, data[0], min_snr=120)
    assert not torch2tfl.verify(nn.Sequential(mlp(32, 32, 8), nn.Sigmoid()), model, data[0])


def test_calibration_sources_agree():
    module, x = mlp(8, 4), torch.randn(12, 8)
    sources = [
        x.split(2),
        x,
        (piece.numpy() for piece in x.split(4)),
        [{"input": piece, "label": 3} for piece in x.split(2)],
        DataLoader(TensorDataset(x, torch.arange(12)), batch_size=5),
    ]
    assert len({bytes(torch2tfl.convert(module, x[:2], quantize="int8", calibration=data)) for data in sources}) == 1


def test_calibration_matches_a_nested_dict_by_its_keys():
    module = Function(lambda x, more: x + more["small"] + more["large"] / 100)
    data = [(x, {"large": 100 * torch.randn(4, 8), "small": torch.randn(4, 8)}) for (x,) in rows(4, 8)]
    x, more = data[0][0], dict(reversed(data[0][1].items()))
    model = torch2tfl.convert(module, (x, more), quantize="int8", calibration=data)
    assert snr(model(x, more), module(x, more)) > 30


def test_calibration_keeps_no_samples():
    alive = weakref.WeakSet()

    def stream():
        for _ in range(50):
            alive.add(x := torch.randn(2, 8))
            assert len(alive) < 4
            yield x

    assert dense_types(torch2tfl.convert(mlp(8, 4), torch.ones(2, 8), quantize="int8", calibration=stream()))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "needs calibration data"),
        ([], "is empty"),
        ("data.npz", "must be an iterable"),
        ([torch.ones(2, 8), torch.ones(2, 9)], r"sample 2: input input has shape \[2, 9\]"),
        ([torch.full((2, 8), torch.nan)], "NaN or infinity"),
        ([torch.ones(2, 8).long()], "is int64"),
        ([{"image": torch.ones(2, 8)}], "lacks the input"),
        (["text"], "has 0 tensors"),
        (torch.tensor(1.0), "must be an iterable"),
        ([torch.ones(2, 8, device="meta")], "not a tensor of numbers"),
        ([torch.zeros(2, 8)] * 3, "one value throughout"),
    ],
)
def test_bad_calibration_data(data, message):
    with pytest.raises(ConversionError, match=message):
        torch2tfl.convert(mlp(8, 4), torch.ones(2, 8), quantize="int8", calibration=data)


@pytest.mark.parametrize(
    "options",
    [{"mode": "int7"}, {"boundary": "int8"}, {"block_size": 48}, {"min_snr": -1}, {"integer_only": True}],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ConversionError):
        Quantization(**{"mode": "dynamic-int4"} | options)


def command(*words, status=0):
    result = CliRunner().invoke(main, list(words), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_the_command_line(tmp_path):
    net = write(NET, "def get_model(): return Net(), (torch.randn(2, 3),)")
    convert, x = ("convert", net, "out.tflite", "--quantize", "int8"), torch.randn(16, 3).numpy()
    assert "needs calibration data" in command(*convert, status=1).stderr
    np.savez("all.npz", x=x, label=np.arange(16))
    np.savez_compressed("stacked.npz", x.reshape(8, 2, 3))
    (tmp_path / "each").mkdir()
    for i in range(8):
        np.savez(f"each/{i}.npz", x=x[2 * i : 2 * i + 2])
    files = set()
    for source in ("all.npz", "stacked.npz", "each"):
        assert "top-1 agreement" in command(*convert, "--calibration", source).stdout
        files.add((tmp_path / "out.tflite").read_bytes())
    assert len(files) == 1
    command(*convert, "--calibration", "all.npz", "--min-snr", "200", status=1)
    assert files == {(tmp_path / "out.tflite").read_bytes()}
    assert "judged as quantized" in command("verify", net, "out.tflite", "--calibration", "each").stdout
    assert "--min-snr" in command("convert", net, "out.tflite", "--min-snr", "20", status=2).stderr

    write(
        NET, "def get_model(): return Net(), (torch.randn(2, 3),)", "def get_calibration(): return torch.randn(32, 3)"
    )
    result = json.loads(command(*convert, "--boundary", "uint8", "--integer-only", "--json").stdout)
    assert result["quantization"]["kept"] == [] and result["signatures"]["serving_default"]["inputs"][0]["scale"] > 0


def test_errors_name_the_calibration_file():
    net = write("import torch", "def get_model(): return torch.nn.Bilinear(3, 3, 2), (torch.ones(1, 3),) * 2")
    np.savez("uneven.npz", np.ones((4, 3)), np.ones((3, 3)))
    np.savez("nan.npz", np.ones((2, 3)), np.array([[1, 2, 3], [1, 2, np.nan]]))
    for file, message in {"uneven.npz": "4 of arr_0, 3 of arr_1", "nan.npz": "sample 2 of nan.npz"}.items():
        result = command("convert", net, "out.tflite", "--quantize", "int8", "--calibration", file, status=1)
        assert message in result.stderr


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_pt2e_model_keeps_its_scales(per_channel, training):
    flow = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=per_channel, is_qat=training)
    data = rows(2, 3, 8, 8, count=4)
    layers = [x for x in cnn() if not (training and isinstance(x, nn.BatchNorm2d))]  # torchao takes minutes over it
    exported = torch.export.export(nn.Sequential(*layers).train(training), data[0]).module()
    prepared = (flow.prepare_qat_pt2e if training else flow.prepare_pt2e)(
        exported, xnnpack.XNNPACKQuantizer().set_global(config)
    )
    for args in data:
        prepared(*args)
    module = flow.convert_pt2e(prepared)
    model = torch2tfl.convert(module, data[0], quantize=INTEGERS)
    content = bytes(model)
    assert content == bytes(torch2tfl.convert(module, data[0]))
    assert [operators(content).count(name) for name in ("QUANTIZE", "DEQUANTIZE")] == [1, 1]
    theirs = [node.args[1] for node in module.graph.nodes if "dequantize" in str(node.target)]
    theirs = torch.cat([torch.tensor([x]) if isinstance(x, float) else getattr(module, x.target) for x in theirs])
    for name, tensors in zip(operators(content), inputs_of(content), strict=True):
        for x in tensors[:2] if name in ("CONV_2D", "FULLY_CONNECTED") else ():
            ours = torch.tensor(x.Quantization().ScaleAsNumpy())
            assert torch.isclose(ours[:, None], theirs.float(), rtol=1e-6, atol=0).any(1).all()
    assert_close(model, module, data[:2], 38)
    with pytest.raises(ConversionError, match="already quantized"):
        torch2tfl.convert(module, data[0], quantize="fp16")


@pytest.mark.parametrize("mode", ["fp16", "dynamic-int8", "dynamic-int4"])
def test_no_kernel_overwrites_what_is_still_needed(mode):
    shift = torch.randn(24)

    def function(x):
        y = x.sin() + shift
        z = y.reshape(4, 6).softmax(-1)
        return y * z.square().sum(), z.cos()

    trials = rows(24, count=2)
    assert_close(torch2tfl.convert(Function(function), trials[0], quantize=mode), function, trials, 50)
