"""Conversions for TFLite Micro, run in the real interpreter with the arena that is reported for them."""

import copy
import itertools
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import torch2tfl
from support.converting import Function, assert_same, operators, runner, snr
from support.made_files import read
from support.micro_interpreter import least_arena, run
from support.random_graphs import program, table
from support.runtimes import ROOT
from torch2tfl import ConversionError, Quantization
from torch2tfl.targets.micro.limits import MICRO

MODELS = ROOT / "models"


def pytest_generate_tests(metafunc):
    exhaustive = metafunc.config.getoption("exhaustive")
    if metafunc.function is test_random_graph:
        metafunc.parametrize("seed", range(400 if exhaustive else 10))
    if metafunc.function is test_opinfo_sample:
        metafunc.parametrize("dtype", [torch.float32, torch.int64] * exhaustive, ids=str)


def convert(source, *args, **options):
    module = source if isinstance(source, nn.Module) else Function(source)
    return torch2tfl.convert(module.eval(), args, target="micro", **{"verify": False} | options)


def in_micro(model, *calls):
    content = bytes(model)
    results = run(content, *calls, arena=MICRO.needs(read(content)).arena_bytes)
    assert results, f"TFLite Micro fails on {operators(content)}"
    return results


def widened(tensors):
    return [x.long() if x.dtype == torch.int32 else x for x in tensors]


def assert_runs(source, *calls, tolerance=1e-4):
    """In TFLite Micro, and in LiteRT, which verifies the file."""
    model, eager = convert(source, *calls[0], verify=True), copy.deepcopy(source)
    lite = runner(bytes(model))
    for args, got in zip(calls, in_micro(model, *calls), strict=True):
        want = widened(x.detach().clone() for x in tree_leaves(eager(*copy.deepcopy(args))))
        assert_same(widened(got), want, tolerance, "TFLite Micro")
        narrow = [x.int() if x.dtype == torch.int64 else x for x in args]
        assert_same(widened(lite(*narrow)), want, tolerance, "LiteRT")


def is_all_integer(model):
    return not any(x.dtype == "float32" for graph in read(bytes(model)).subgraphs for x in graph.tensors)


def floats(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * 2


def integers(*shape, most=2**30):
    return torch.randint(-most, most, shape, generator=torch.Generator().manual_seed(sum(shape) + most))


X, SPECIAL, BIG = floats(3, 7), torch.tensor([-3.0, -2, -1, -0.5, -0.0, 0, 0.5, 1, 2, 3]), integers(3, 7)
INDEX, BYTES = torch.tensor([2, 0, 2, 1]), torch.arange(256, dtype=torch.uint8).view(16, 16)
REWRITTEN = {
    "gelu": (lambda x: (F.gelu(x * 3), F.gelu(x * 3, approximate="tanh")), X),
    "clamps": (lambda x: (x.clamp(-1, 1), x.clamp(0, 1), x.sign()), SPECIAL),
    "pow": (lambda x, y: (x.abs() ** 1.7, 3**x, x[:, None] ** y), SPECIAL, torch.arange(0.0, 5)),
    "atan2": (lambda x: torch.atan2(x[:, None], x), SPECIAL),
    "tile": (lambda x: (x.repeat(2, 3), x.expand(2, 3, 7)), X),
    "reductions": (lambda x: ((x > 3).any(1), (x > -3).all(0), x.prod(1), (x > 0).sum(1), (x > 0).cumsum(1)), X),
    "topk": (lambda x: (*x.topk(3), *x.sort(dim=0)), X),
    "topk of infinities": (lambda x: x.topk(3)[1].sort()[0], torch.tensor([-torch.inf, 1, -torch.inf])),
    "scatter": (lambda x, i: (x.index_add(0, i, table([4, 7])), x.index_add(0, INDEX, x[INDEX])), X, INDEX),
    "segments": (lambda x, i: x[0].scatter_reduce(0, i, x[1, :4], "amax"), X, INDEX),
    "indices": (lambda x, i: (x[i], x[i, i], x.gather(1, i[None].expand(3, 4)), x.argmax(1), x.argmin(0)), X, INDEX),
    "integer moves": (lambda n, i: (n.T, n[i], n.flip(0), torch.where(n > 0, n, -n // 2)), BIG, INDEX),
    "integer division": (lambda n, d: (n // d, n % d, n.abs(), n.sign()), BIG, integers(7, most=9) * 2 + 1),
    "integer reductions": (lambda n: (n.amax(1), n.argmin(1), (n // 8).sum(1), (n // 8).cumsum(1)), BIG),
    "bits": (lambda a: (a & 15, a & a.flip(1), a ^ a.flip(1), a | 5), BIG.int()),
    "bools": (lambda m, i: (m.T, m[i], torch.where(m, m.flip(1), ~m), m.float().bool()), X > 0, INDEX),
    "bytes": (lambda b: (b / 255, b.T, b + 100, b.to(torch.int8), b.bool(), (b * 0.7).to(torch.uint8)), BYTES),
    "many parts": (lambda x: torch.cat([x * i for i in range(2, 14)], 1), X),
    "rank 5": (lambda x: (x[:, ::2, :, ::2, 1::2], F.prelu(x, table([3])), x.mean()), floats(2, 3, 2, 3, 4)),
    "rank 6": (lambda x: (x.permute(5, 3, 1, 4, 2, 0), x + x[:1, :, :1, :, :1]), floats(2, 3, 2, 3, 2, 2)),
    "rank 7": (lambda x: (x.exp(), x.sum((0, 2)), x.argmax(2), x[:, INDEX], x.flip(3)), floats(2, 3, 2, 2, 2, 2, 2)),
    "products": (lambda a, b: (a @ b, a.mT @ a, b[:, 0] @ b.mT, a[0] @ b), floats(2, 3, 4, 5), floats(2, 1, 5, 6)),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_what_micro_lacks_is_rewritten(name):
    function, *args = REWRITTEN[name]
    assert_runs(function, args)


def test_random_graph(seed):
    source, function, arguments = program(seed)
    print(source)
    try:
        assert_runs(function, arguments(), tolerance=1e-3)
    except ConversionError as error:
        assert "2**33" in source and "int64" in str(error)


def test_opinfo_sample(dtype):
    """Each is right, or refused."""
    import opinfo_samples

    tried = converted = 0
    for operator in opinfo_samples.operators(dtype).values():
        for sample in itertools.islice(opinfo_samples.samples(operator, dtype, 0, constants=True), 1):
            if any(x.dtype == torch.int64 and (x.int() != x).any() for x in sample.inputs):
                continue
            tried += 1
            try:
                model = convert(sample, *sample.inputs)
            except ConversionError:
                continue
            converted += 1
            (got,) = in_micro(model, sample.inputs)
            if sample.repeatable:
                assert_same(widened(got), widened(sample.answer(sample.inputs)), 1e-3, sample.summary)
    assert converted > tried / 2


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4)
        self.register_buffer("total", torch.ones(12, 4))
        self.register_buffer("calls", torch.tensor(5))

    def forward(self, x):
        self.total += self.lstm(x)[0].detach()
        self.calls += 1
        return self.total / self.calls


def test_branches():
    def function(x, mask):
        return torch.cond(x.sum() > 0, lambda x, m: (F.gelu(x), m.clone()), lambda x, m: (x.cos(), x < 1), (x, mask))

    assert_runs(function, (X, X > 1), (-X, X > 1))


def test_loops_and_state():
    assert_runs(Streaming(), *[(torch.randn(12, 3),) for _ in range(3)])


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.grouped = nn.Conv2d(4, 8, 3, padding=2, dilation=2, groups=2)
        self.depthwise = nn.Conv2d(8, 16, 3, 2, padding=1, groups=8)
        self.up = nn.ConvTranspose2d(16, 4, 4, 2, padding=1)
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        y = self.up(self.depthwise(self.grouped(x).relu()).clamp(-1, 1)).relu()
        return self.head((F.max_pool2d(x + y, 2) * F.avg_pool2d(y, 2).sigmoid()).mean((2, 3)) * 4)


IMAGE = (1, 4, 8, 8)
QUANTIZED = {
    "layers": (Layers, IMAGE),
    "gelu": (lambda: nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)), (3, 16)),
    "relu6": (lambda: Function(lambda x: torch.cat([F.relu6(x * 8), x * 8], 1)), (3, 16)),
    "moves": (lambda: Function(lambda x: F.pad(x, (1, 1, 1, 1), "reflect")[:, INDEX].amax(3)), IMAGE),
    "resize": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE),
    "attention": (lambda: Function(lambda x: F.scaled_dot_product_attention(x, x.flip(2), x.tanh())), IMAGE),
}


def quantized_snr(module, samples, quantization):
    model = convert(module, *samples[0], quantize=quantization, calibration=samples, verify=True)
    got = torch.stack([y for (y,) in in_micro(model, *samples)])
    return model, snr(got, torch.stack([module(*args).detach() for args in samples]))


@pytest.mark.parametrize(("mode", "least"), [("int8", 20), ("int16x8", 35)])
@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_layers(name, mode, least):
    make, shape = QUANTIZED[name]
    quantization = Quantization(mode, boundary="int8") if mode == "int8" else mode
    model, ratio = quantized_snr(make(), [(torch.randn(shape),) for _ in range(4)], quantization)
    assert ratio > least
    assert mode != "int8" or is_all_integer(model)


def test_integer_only_makes_tables_of_what_has_no_int8_kernel():
    module = nn.Sequential(nn.Embedding(9, 16), nn.LayerNorm(16), Function(lambda x: (x.exp() + 1).log().sqrt()))
    quantization = Quantization("int8", boundary="uint8", integer_only=True)
    model, ratio = quantized_snr(module, [(torch.randperm(9),) for _ in range(4)], quantization)
    assert ratio > 15 and is_all_integer(model)


def test_integer_only_refuses_what_has_no_int16_kernel():
    with pytest.raises(ConversionError, match="GELU would stay float"):
        convert(F.gelu, X, quantize=Quantization("int16x8", integer_only=True), calibration=[(X,)])


def test_a_faint_layer_before_relu6_loads():
    module = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.ReLU6())
    assert quantized_snr(module, [(torch.randn(1, 3, 4, 4) * 1e-9,) for _ in range(4)], "int8")[1] > 25


def test_a_long_flat_int8_softmax_does_not_abort():
    samples = [(torch.randn(1, 1000) * 4,) for _ in range(4)]
    model, ratio = quantized_snr(nn.Softmax(-1), samples, Quantization("int8", boundary="int8"))
    assert ratio > 15 and is_all_integer(model)
    assert in_micro(model, [torch.zeros(1, 1000)])[0][0].max() <= 1 / 256


@pytest.mark.parametrize("mode", ["float", "dynamic-int8"])
def test_float_islands_get_float_weights(mode):
    module = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), Function(torch.sin))
    module.insert(1, nn.ReLU())
    quantization = Quantization("int8", boundary="uint8", layers={"2": mode})
    assert quantized_snr(module, [(torch.randn(3, 16),) for _ in range(4)], quantization)[1] > 25


@pytest.mark.parametrize("name", ["keyword_spotter", "person_detector", "autoencoder"])
def test_the_example_models_run_as_int8(name):
    source = runpy.run_path(str(MODELS / f"{name}.py"))
    (module, args), samples = source["get_model"](), source["get_calibration"]()
    model = convert(module, *args, quantize=Quantization("int8", boundary="int8"), calibration=samples[6:])
    got = torch.cat([y for (y,) in in_micro(model, *samples[:6])])
    want = torch.cat([module(*sample).detach() for sample in samples[:6]])
    assert is_all_integer(model)
    assert snr(got - want.mean(0), want - want.mean(0)) > 12  # of what differs between the inputs
    assert MICRO.needs(read(bytes(model))).arena_bytes <= 1.03 * least_arena(bytes(model), args)


@pytest.mark.parametrize("mode", ["fp16", "dynamic-int8", "dynamic-int4"])
def test_compressed_weights_are_refused_once(mode):
    with pytest.raises(ConversionError, match="Use int8, int16x8 or no quantization") as caught:
        convert(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)), floats(1, 32), quantize=mode)
    assert len(caught.value.problems) == 1


def test_dynamic_sizes_are_refused_once():
    with pytest.raises(ConversionError, match="no dynamic sizes") as caught:
        convert(lambda x: F.gelu(x).repeat(2, 1), X, dynamic_shapes=(({0: Dim.DYNAMIC},),))
    assert len(caught.value.problems) == 1


def test_a_size_from_the_data_is_refused_in_int8_too():
    with pytest.raises(ConversionError, match="depends on the data"):
        convert(lambda x: x[x > 0].softmax(0), X, quantize="int8", calibration=[(X,)])


def test_a_dynamic_size_hides_no_obstacle_beside_it():
    module = Function(lambda x: (x[x > 0], F.gelu(x).argmax(), x.repeat(1, 20).sort()[0], torch.rand_like(x)))
    problems = torch2tfl.check(module, X, target="micro").problems
    assert sorted(problem.operator for problem in problems) == ["aten.index", "aten.rand_like", "aten.sort"]


def test_several_signatures_are_refused():
    programs = {name: torch.export.export(nn.ReLU().eval(), (X,)) for name in "ab"}
    with pytest.raises(ConversionError, match="first signature"):
        torch2tfl.convert(programs, target="micro")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[x > 0].sum(), "depends on the data"),
        (lambda x: torch.cond(x.sum() > 0, lambda x: x[x > 0].sum(), lambda x: x.sum(), (x,)), "depends on the data"),
        (lambda x: x + torch.rand_like(x), "has no RANDOM_UNIFORM"),
        (lambda x: x.long() * 2**40, "within 32 bits"),
        (lambda x: x.repeat(1, 20).sort()[0], "has no TOPK_V2"),
    ],
)
def test_refusals_name_the_line(function, reason):
    class Net(nn.Module):
        def forward(self, x):
            return function(x)

    with pytest.raises(ConversionError, match=reason) as caught:
        convert(Net(), X)
    assert all(problem.file.endswith("test_target.py") and problem.line for problem in caught.value.problems)


@pytest.mark.parametrize(
    ("function", "warned"),
    [
        (lambda ids: ids * ids, True),
        (lambda ids: torch.zeros(2, dtype=torch.int64).index_add(0, ids % 2, ids), True),
        (lambda ids: ids.clamp(0, 99) * 3, False),
        (lambda ids: torch.linspace(0, 1, 20).view(10, 2)[ids + 2], False),
    ],
)
def test_arithmetic_that_may_wrap_gets_a_warning(function, warned):
    (verdict,) = torch2tfl.check(Function(function), torch.arange(6), target="micro").targets
    assert ["beyond 2**31" in warning.hint for warning in verdict.warnings] == [True] * warned


def test_a_program_without_its_example_gets_the_warning_too():
    program = torch.export.export(Function(lambda ids: ids * ids), (torch.arange(6),))
    program.example_inputs = None
    (verdict,) = torch2tfl.check(program, target="micro").targets
    assert ["beyond 2**31" in warning.hint for warning in verdict.warnings] == [True]
