import json
import struct
import subprocess
import sys
from collections import Counter

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch2tfl
from support.converting import Function
from support.made_files import RELU, graph, op, table, tensor, written
from torch2tfl.cli import main
from torch2tfl.inspection import description, timing
from torch2tfl.inspection.description import describe
from torch2tfl.results import Needs
from torch2tfl.targets import Consequence, Runtime
from torch2tfl.targets.limits import Finding


@pytest.fixture
def saved(tmp_path):
    def save(model, *args, **options):
        model = model if isinstance(model, nn.Module | dict) else Function(model)
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.tflite"
        torch2tfl.convert(model.eval() if args else model, args, verify=False, **options).save(path)
        return path

    return save


def inspect(path, *flags, status=0):
    result = CliRunner().invoke(main, ["inspect", str(path), *flags])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in flags else result.output


def signature(path, **options):
    return describe(path, **options).to_dict()["signatures"]["serving_default"]


def int32(number):
    return struct.pack("<i", number)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, (3, 2), stride=2, padding=1, groups=2), (2, 4, 9, 7)),
        (lambda: nn.Conv2d(3, 6, 3, groups=3), (1, 3, 8, 7)),
        (lambda: nn.ConvTranspose2d(3, 5, 3, stride=2), (2, 3, 4, 6)),
        (lambda: nn.Conv3d(2, 3, (2, 3, 2)), (1, 2, 4, 5, 6)),
        (lambda: nn.ConvTranspose3d(2, 3, 2, stride=2), (1, 2, 3, 4, 5)),
        (lambda: nn.Linear(5, 7), (2, 3, 5)),
        (lambda: Function(lambda x: (x.mT @ x.sin()) @ x.cos().mT), (2, 3, 5)),
    ],
)
def test_macs_are_half_of_pytorchs_flops(saved, make, shape):
    module, x = make(), torch.randn(shape)
    with FlopCounterMode(display=False) as counter:
        module(x)
    found = signature(saved(module, x))
    assert (found["macs"], found["macs_exact"]) == (counter.get_total_flops() // 2, True)


def test_macs_follow_nested_loops(saved):
    path = saved(nn.LSTM(4, 8), torch.randn(700, 3, 4))
    assert describe(path).to_dict()["operators"]["WHILE"] == 2
    assert (signature(path)["macs"], signature(path)["macs_exact"]) == (700 * 3 * 4 * 8 * (4 + 8), True)


def test_a_branch_counts_as_its_dearest_side(saved):
    path = saved(lambda x: torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x @ x @ x, (x,)), torch.randn(3, 3))
    assert (signature(path)["macs"], signature(path)["macs_exact"]) == (2 * 27, False)
    assert "That is a guide" in inspect(path)


def test_macs_of_other_converters_operators(tmp_path):
    tensors = [tensor([2, 5, 3]), tensor([4, 3]), tensor([4, 4]), tensor([2, 4], isVariable=True), tensor([2, 5, 4])]
    rnn = op("UNIDIRECTIONAL_SEQUENCE_RNN", [0, 1, 2, -1, 3], [4])
    dot = op("STABLEHLO_DOT_GENERAL", [0, 1], [4], "StablehloDotGeneral", lhsContractingDimensions=[2])
    assert signature(written(tmp_path, graph(tensors, [rnn], [0], [4])))["macs"] == 2 * 5 * (12 + 16)
    assert signature(written(tmp_path, graph(tensors, [dot], [0], [4])))["macs"] == 2 * 5 * 4 * 3


@pytest.mark.parametrize("quantize", [None, "fp16"])
def test_peak_memory_leaves_out_weights(saved, quantize):
    layers = nn.Sequential(nn.Linear(10, 100), nn.ReLU(), nn.Linear(100, 50), nn.ReLU(), nn.Linear(50, 10))

    class Residual(nn.Module):
        def forward(self, x):
            return x * layers(x)

    assert signature(saved(Residual(), torch.randn(2, 10), quantize=quantize))["peak_bytes"] == 4 * 2 * (10 + 100 + 50)


def test_peak_memory_adds_what_is_called(tmp_path):
    call = op("STABLEHLO_COMPOSITE", [0], [1], "StableHLOComposite", decompositionSubgraphIndex=1)
    assert signature(written(tmp_path, graph([tensor([10])] * 2, [call], [0], [1]), RELU))["peak_bytes"] == 80 + 8


def test_json_keys_and_named_axes(saved):
    dynamic = [{0: torch.export.Dim("batch")}]
    path = saved(nn.Conv2d(3, 4, 1), torch.randn(2, 3, 5, 6), dynamic_shapes=dynamic, channels_last=True)
    found = inspect(path, "--json")
    keys = ["ok", "file", "bytes", "signatures", "quantization", "operators", "weights", "targets", "notices"]
    assert list(found) == keys
    assert (found["ok"], found["bytes"], found["operators"]) == (True, path.stat().st_size, {"CONV_2D": 1})
    assert found["signatures"]["serving_default"]["inputs"] == [
        {
            "name": "input",
            "dtype": "float32",
            "shape": ["batch", 5, 6, 3],
            "example_shape": [2, 5, 6, 3],
            "channels_last": True,
        }
    ]
    assert found["weights"][0] == {"name": "weight", "dtype": "float32", "shape": [4, 1, 1, 3], "bytes": 48}
    assert "float32[batch, 5, 6, 3]  channels last" in inspect(path)

    path.write_bytes(path.read_bytes().replace(b'"kind":"tensor"', b'"kind":"tonsil"'))
    found = inspect(path, "--json")
    assert found["signatures"]["serving_default"]["inputs"][0]["shape"] == [None, 5, 6, 3]
    assert "record is damaged" in found["notices"][0]


@pytest.mark.parametrize("mode", [None, "fp16", "dynamic-int8", "dynamic-int4", "int8", "int16x8"])
def test_quantization_mode(saved, mode):
    x = torch.randn(2, 64)
    calibration = [(x,)] if mode in ("int8", "int16x8") else None
    path = saved(nn.Linear(64, 64), x, quantize=mode, calibration=calibration)
    assert describe(path).to_dict()["quantization"]["modes"] == ([mode] if mode else [])


def test_scales_at_the_boundary(saved):
    x = torch.randn(2, 8)
    path = saved(nn.Linear(8, 8), x, quantize=torch2tfl.Quantization("int8", boundary="int8"), calibration=[(x,)])
    [spec], [port] = torch2tfl.load(path).signatures["serving_default"].inputs, signature(path)["inputs"]
    assert (port["dtype"], port["scale"], port["zero_point"]) == ("int8", spec.scale, spec.zero_point)


def test_shared_weights_count_once_and_verbose_lists_all(tmp_path):
    tensors = [tensor([i], buffer=i, name=f"{name}{i}") for name in ("first", "again") for i in range(1, 9)]
    path = written(tmp_path, graph(tensors, [], [], []), buffers=[bytes(4 * i) for i in range(1, 9)])
    assert [weight["name"] for weight in describe(path).to_dict()["weights"]] == [f"first{i}" for i in range(8, 0, -1)]
    assert describe(path).to_dict()["quantization"]["weight_bytes"] == {"float32": 4 * 36}
    assert "first1" not in inspect(path)
    assert "first1" in inspect(path, "--verbose")


def test_graph_names_enumerations(saved):
    path = saved(nn.Sequential(nn.Conv2d(2, 3, 3, stride=2), nn.ReLU6()), torch.randn(1, 2, 7, 7), channels_last=True)
    text = inspect(path, "--graph")
    assert "CONV_2D(%0 float32[1, 7, 7, 2], %1 const float32[3, 3, 3, 2], %2 const float32[3]) -> %3" in text
    assert "Padding=VALID StrideW=2 StrideH=2 FusedActivationFunction=RELU6" in text


def test_names_and_numbers_from_the_file_stay_data(tmp_path):
    numbers = table("QuantizationParameters", scale=[float("nan")], zeroPoint=[0])
    x = tensor([1], "INT8", name="\x1b[2J\nforged\r[bold]", quantization=numbers)
    path = written(tmp_path, graph([x, x], [op("SOFTMAX", [0], [1], "Softmax", beta=float("inf"))], [0], [1]))
    text = inspect(path, "--graph", "--verbose")
    assert r"\x1b[2J\nforged\r[bold]" in text
    assert not any(line.startswith("forged") or not line.isprintable() for line in text.split("\n"))
    found = inspect(path, "--graph", "--json")
    assert found["subgraphs"][0]["operators"][0]["options"] == {"Beta": "inf"}
    assert found["signatures"]["serving_default"]["inputs"][0]["scale"] == "nan"


def test_findings_are_grouped_by_cause(tmp_path, monkeypatch):
    def rejections(file):
        return [Finding(one, "No such kernel.") for one in file.operators()]

    strict = Runtime("a", "strict", Consequence.REFUSAL, rejections, lambda file: [Finding(None, "Too large.")])
    roomy = Runtime("b", "roomy", Consequence.REFUSAL, lambda file: (), needs=lambda file: Needs(640, ["AddSin()"]))
    monkeypatch.setattr(description, "RUNTIMES", (strict, roomy))
    tensors = [tensor([1], name=name) for name in ("x", "a/cos", "b/sin", "c/sin")]
    path = written(tmp_path, graph(tensors, [op("COS", [0], [1]), op("SIN", [1], [2]), op("SIN", [2], [3])], [0], [3]))
    first, second = describe(path).to_dict()["targets"]
    assert first["rejected"][0] == {"operator": "SIN", "hint": "No such kernel.", "count": 2, "places": ["b", "c"]}
    assert second["needs"] == {"arena_bytes": 640, "operators": ["AddSin()"]}
    text = inspect(path)
    assert "Strict rejects 3 operators:\n\n  COS, used once\n    a\n    No such kernel.\n" in text
    assert "\n  SIN, used 2 times\n    b\n    c\n    No such kernel.\n" in text
    assert "On strict, the results may be wrong:\n\n    Too large.\n" in text
    assert "arena of 640 bytes" in text

    faulty = Runtime("c", "faulty", Consequence.REFUSAL, lambda file: [one.inputs[1] for one in file.operators()])
    monkeypatch.setattr(description, "RUNTIMES", (faulty,))
    with pytest.raises(IndexError):  # a fault in a rule never passes for a verdict
        describe(path)


def test_real_targets(saved):
    path = saved(lambda x: x.tanh().sort().values, torch.randn(2, 3, 2, 3, 2))
    targets = describe(path).to_dict()["targets"]
    assert "TOPK_V2" in [cause["operator"] for target in targets for cause in target["rejected"]]


def test_a_senseless_operator_is_named(tmp_path):
    path = written(tmp_path, graph([tensor([1])] * 2, [op("CONV_2D", [0], [1])], [0], [1]))
    assert "operator 0 (CONV_2D) of subgraph 0 lacks its input 1" in inspect(path, status=1)
    assert inspect(path, "--json", status=1)["ok"] is False


def test_timing_each_signature_without_torch(saved, tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, 3))

        def forward(self, x):
            before = x * self.total
            self.total.add_(x.tanh())
            return before.cumsum(0).exp()

    one_row = nn.Sequential(nn.Embedding(1, 4), nn.Linear(4, 2))
    programs = {
        "lookup": torch.export.export(one_row, (torch.zeros(3, dtype=torch.int32),)),
        "count": torch.export.export(Counting(), (torch.ones(2, 3),)),
    }
    path = saved(programs)
    # First on the path, of the process that does the timing too.
    (tmp_path / "torch.py").write_text("import os; os._exit(9)")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from torch2tfl.cli import main; main()"
    command = [sys.executable, "-c", script, "inspect", str(path), "--graph", "--time", "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["signatures"]
    lookup, count = found["lookup"]["timing"], found["count"]["timing"]
    assert (lookup["error"], count["error"]) == (None, None)
    assert min(lookup["median_ms"], count["median_ms"]) > 0
    assert Counter(lookup["outside_xnnpack"]) - Counter(CALL_ONCE=1) in ({"GATHER": 1}, {"EMBEDDING_LOOKUP": 1})
    assert count["outside_xnnpack"] == {"CALL_ONCE": 1, "CUMSUM": 1}


def test_a_file_that_the_interpreter_refuses_is_still_described(tmp_path):
    codes = [table("OperatorCode", builtinCode=32, deprecatedBuiltinCode=32, customCode="Mine")]
    path = written(
        tmp_path, graph([tensor([1])] * 2, [table("Operator", inputs=[0], outputs=[1])], [0], [1]), codes=codes
    )
    text = inspect(path, "--time")
    assert "Timing failed: LiteRT cannot" in text
    assert "1 CUSTOM:Mine" in text


def test_a_crash_of_the_interpreter_is_reported(tmp_path):
    # ADD on int8 without scales aborts.
    path = written(tmp_path, graph([tensor([2], "INT8")] * 2, [op("ADD", [0, 0], [1], "Add")], [0], [1]))
    found = signature(path, time=True)["timing"]
    assert found["median_ms"] is None
    assert "crashed" in found["error"]


def test_an_endless_loop_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "PATIENCE", 3)
    loop = op("WHILE", [0], [1], "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    x, flag = tensor([1, 1]), tensor([1], "BOOL")
    zero, one = (tensor([1], "INT32", buffer=i) for i in (1, 2))
    always = graph([x, zero, one, flag], [op("LESS", [1, 2], [3])], [0], [3])
    body = graph([x, x], [op("BATCH_MATMUL", [0, 0], [1], "BatchMatMul")], [0], [1])
    path = written(tmp_path, graph([x, x], [loop], [0], [1]), always, body, buffers=[int32(0), int32(1)])
    found = signature(path, time=True)
    assert not found["macs_exact"]
    assert "stopped after 3 seconds" in found["timing"]["error"]
