"""`min_runtime="2.14"` in the real tflite-runtime 2.14, with XNNPACK on and off, against eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves
from torchvision.ops import nms

import torch2tfl
from support.converting import Function, assert_same, operators, runner, snr
from support.fork_server import Failed
from support.integer_kernels import CASES, CLAIMS, LAYERS, NEED_A_DYNAMIC_SIZE
from support.old_interpreter import old_interpreter
from support.random_graphs import program
from support.runtimes import program as environment
from torch2tfl.fileformat.reader import read_file
from torch2tfl.ir import OPS
from torch2tfl.ops import tfl
from torch2tfl.targets.old.limits import OLD

BATCH = ({0: Dim.DYNAMIC},)
NO_KERNEL = {("sqrt", "int8"), ("sqrt", "int16x8"), ("log", "int8"), ("log", "int16x8"), ("rsqrt", "int16x8")}


def pytest_generate_tests(metafunc):
    exhaustive = metafunc.config.getoption("exhaustive")
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(400 if exhaustive else 12))
    if "claim" in metafunc.fixturenames:
        changed = ("fully_connected", "conv_2d", "gelu", "dynamic_update_slice", "sqrt")
        metafunc.parametrize("claim", [c for c in CLAIMS if exhaustive or c[0] in changed], ids="-".join)


@pytest.fixture(scope="module")
def old():
    """Gives, for XNNPACK on and for off, the outputs of each call."""
    run = old_interpreter(environment("old"))

    def both_ways(model, *calls):
        arrays = [[x.numpy() for x in call] for call in calls]
        answers = [run(bytes(model), arrays, xnnpack) for xnnpack in (True, False)]
        return [[list(map(torch.from_numpy, outputs)) for outputs in way] for way in answers]

    return both_ways


def converted(module, args, min_runtime="2.14", **options):
    return torch2tfl.convert(module.eval(), args, min_runtime=min_runtime, verify=False, **options)


def assert_runs(old, module, *calls, tolerance=1e-4, **options):
    answers = old(converted(module, calls[0], **options), *calls)
    with torch.no_grad():
        wanted = [[y.clone() for y in tree_leaves(module(*copy.deepcopy(call)))] for call in calls]
    for way in answers:
        for got, want in zip(way, wanted, strict=True):
            assert_same(got, want, tolerance)


def assert_plain_file_fails(old, module, args, **options):
    """Else the test of its rewrite would prove nothing."""
    model = converted(module, args, min_runtime=None, **options)
    assert list(OLD.rejections(read_file(model._file.path)))
    with pytest.raises(Failed):
        old(model, args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("rank", [5, 6])
def test_broadcasting_over_many_axes(old, rank, dtype):
    def arguments(batch):
        return [torch.randint(-9, 9, shape[:rank]).to(dtype) for shape in ((batch, 1, 2, 1, 2, 1), (1, 3, 1, 3, 1, 3))]

    module = Function(torch.mul)
    assert_plain_file_fails(old, module, tuple(arguments(2)))
    assert_runs(old, module, *(tuple(arguments(n)) for n in (2, 5, 1)), dynamic_shapes=((*BATCH, None),))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_bitwise_operators_are_exact(old, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    edges = torch.tensor([low, low + 1, -(2**22), -2, -1, 0, 1, 2**22 - 1, 2**30, high - 1, high])
    x = torch.cat([edges, torch.randint(low, high, (60,))]).to(dtype)
    module, args = Function(lambda x, y: (x & y, x | y, x ^ y)), (x[:, None].clone(), x)
    assert_plain_file_fails(old, module, args)
    assert_runs(old, module, args)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.PReLU(1, -0.5),
        lambda: nn.Conv2d(4, 4, (1, 3), 2, (0, 1)),
        lambda: nn.Conv2d(4, 4, (1, 3), 2, (0, 1), groups=4),
        lambda: nn.Conv2d(4, 4, (3, 5), 2, (8, 2), (8, 1)),
        lambda: nn.Conv2d(4, 4, 1, 2),
    ],
)
def test_what_xnnpack_gets_wrong(old, make):
    module, args = nn.Sequential(nn.Conv2d(4, 4, 1), make()), (torch.randn(1, 4, 8, 5),)
    assert_runs(old, module, args)
    plain = converted(module, args, min_runtime=None)
    right = torch.allclose(old(plain, args)[0][0][0], module(*args), atol=1e-4)
    assert right != bool(list(OLD.rejections(read_file(plain._file.path))))


def test_nothing_is_selected(old):
    def function(x):
        rows = x[x[:, 0, 0] > 0]
        return rows.permute(2, 0, 1) * 2, (rows > 0).nonzero().sum(0)

    x = torch.randn(6, 3, 4)
    assert_runs(old, Function(function), (x,), (x - 100,), (x + 100,))


def test_no_box_is_left_to_suppress(old):
    def function(corners, scores):
        boxes, good = torch.cat([corners, corners + 0.5], 1), scores > 0.5
        return torch.cat([nms(boxes[good], scores[good], 0.3), torch.tensor([-1])])

    corners, scores = torch.rand(20, 2), torch.rand(20)
    assert_runs(old, Function(function), (corners, scores), (corners, scores / 2))


def test_no_kernel_overwrites_what_is_still_needed(old):
    def function(x):
        y = x.sin() + 1
        return y * y.reshape(4, 6).softmax(-1).square().sum()

    assert_runs(old, Function(function), (torch.randn(2, 3, 4),), quantize="dynamic-int8")


def test_resizing_a_loop_gets_a_warning(old):
    def function(x):
        return torch.while_loop(lambda i, y: i < x.shape[0], lambda i, y: (i + 1, y + x * i), (0, x * 2))[1]

    with pytest.warns(UserWarning, match="an interpreter for each size"):
        model = converted(Function(function), torch.ones(3, 4), dynamic_shapes=(BATCH,))
    assert old(model, [torch.ones(5, 4)])[0][0][0].tolist() == [[12] * 4] * 5
    with pytest.raises(Failed):
        old(model, [torch.ones(3, 4)], [torch.ones(5, 4)])


def test_random_graph(old, seed):
    batches = [] if seed % 4 else [{0: length} for length in (5, 8, 2, 1)]
    source, function, arguments = program(seed, sizes=batches or [{}])
    print(source)
    calls = list(map(arguments, batches)) or [arguments(), arguments()]
    shapes = ((*BATCH, *BATCH, None),) if batches else None
    assert_runs(old, Function(function), *calls, dynamic_shapes=shapes, tolerance=1e-3)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 16)
        self.register_buffer("total", torch.zeros(16))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.total.add_(self.lstm(x)[0][-1])
        self.calls.add_(1)
        return torch.cond((self.calls & 1) == 1, torch.sin, torch.neg, (self.total * 2,))


def test_state_loops_and_branches(old):
    assert_runs(old, Remembering(), *((torch.randn(12, 32),) for _ in range(3)))


def test_rounds_of_several_steps_in_both_directions(old):
    calls = [(torch.randn(length, batch, 4),) for length, batch in [(43, 2), (1, 1), (150, 3)]]
    layer = nn.LSTM(4, 96, bidirectional=True)
    assert_runs(old, layer, calls[0])
    assert_runs(old, layer, *calls, dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))


def assert_as_accurate(old, module, args, margin=2, **options):
    """Within `margin` dB of what the usual file gives in today's runtime."""
    model, usual = converted(module, args, **options), converted(module, args, min_runtime=None, **options)
    with torch.no_grad():
        want = module(*args)
    least = min(snr(runner(bytes(usual))(*args)[0], want) - margin, 55)
    for ((got,),) in old(model, args):
        assert snr(got, want) > least
    assert snr(model(*args), want) > least
    return model


@pytest.mark.parametrize("name", LAYERS)
def test_dynamic_int8_layer(old, name):
    make, shape = LAYERS[name]
    module = make()
    with torch.no_grad():  # so that one scale for all channels would show
        weight = next(module.parameters())
        weight.mul_(torch.logspace(-1, 1, len(weight)).view(-1, *[1] * (weight.ndim - 1)))
    args = (torch.randn(shape) if shape else torch.randint(50, (2, 7)),)
    assert_as_accurate(old, module, args, quantize="dynamic-int8")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(2000, 64), nn.LSTM(64, 64, batch_first=True)

    def forward(self, ids):
        return F.linear(F.gelu(self.lstm(self.table(ids))[0]), self.table.weight)


@pytest.mark.parametrize("mode", ["fp16", "dynamic-int8", "int8", "int16x8"])
def test_tied_weights_and_a_loop(old, mode):
    data = [(torch.randint(2000, (2, 12)),) for _ in range(4)]
    model = assert_as_accurate(old, Tied(), data[0], quantize=mode, calibration=data if "int" in mode[:3] else None)
    assert "WHILE" in operators(bytes(model))
    assert len(bytes(model)) < 2000 * 64 * (3.2 if mode == "fp16" else 1.9)


def test_layers_of_both_integer_widths(old):
    module, data = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8)), list(torch.randn(4, 9, 16))
    options = {"quantize": torch2tfl.Quantization("int8", layers={"2": "int16x8"}), "calibration": data}
    assert_as_accurate(old, module, (data[0],), **options)


def test_int16_over_many_axes(old):
    module, data = Function(lambda x: (x * x.amax(2, True)).softmax(-1)), list(torch.randn(4, 2, 2, 3, 2, 5))
    quantization = torch2tfl.Quantization("int16x8", integer_only=True)
    assert_as_accurate(old, module, (data[0],), quantize=quantization, calibration=data)


def test_integer_kernel(old, claim):
    (name, mode), (function, shape) = claim, CASES[claim[0]]
    module = Function(function() if OPS[name].is_layer else function)
    data = [torch.rand(shape) * 6 - 3 for _ in range(4)]
    options = {"quantize": torch2tfl.Quantization(mode, integer_only=True), "calibration": data}
    options["dynamic_shapes"] = (BATCH,) if name in NEED_A_DYNAMIC_SIZE else None
    if claim in NO_KERNEL:
        assert_plain_file_fails(old, module, (data[0],), **options)
        with pytest.raises(torch2tfl.ConversionError, match=f"no int.* kernel for {name.upper()}"):
            converted(module, data[0], **options)
    elif OPS[name] in (tfl.arg_max, tfl.arg_min):
        for ((got,),) in old(converted(module, data[0], **options), data[:1]):
            assert (got == module(data[0])).float().mean() > 0.95
    else:  # where one rounding is all the error, rounding another way shows
        assert_as_accurate(old, module, (data[0],), margin=4, **options)


def test_int4_is_refused_with_the_line():
    module, args = Tied().eval(), (torch.randint(2000, (2, 3)),)
    with pytest.raises(torch2tfl.ConversionError, match=r"(?s)2\.14.*test_target\.py:\d+.*4-bit.*dynamic-int8"):
        converted(module, args, quantize="dynamic-int4")
    assert not torch2tfl.check(module, args, quantize="dynamic-int4", min_runtime="2.14")
    assert torch2tfl.check(module, args, quantize="dynamic-int8", min_runtime="2.14")
