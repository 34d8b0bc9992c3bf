"""`target="gpu"`, on the real accelerator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randint, randn
from torch.utils._pytree import tree_leaves

import torch2tfl
from support import accelerator, random_graphs
from support.gpu_files import answer, assert_close, assert_whole, convert, module_of
from support.made_files import read
from support.random_layers import random_layer
from torch2tfl.passes import loops
from torch2tfl.targets.gpu import unrolling
from torch2tfl.targets.gpu.limits import ACCELERATOR, CLASSIC

torch.manual_seed(0)
W, TABLE, WIDE = randn(6, 5), randn(9, 5), randn(32772, 4)
LEFT_PADDED = torch.arange(12) >= 7


def six_axes(x, y):
    x, y = x.view(2, 3, 2, 3, 2, 3), y.view(2, 1, 2, 1, 2, 1)
    mixed = (x * y).permute(5, 3, 1, 4, 2, 0).softmax(-1)
    return torch.cat([mixed[:, 1:, :, :, 1:], mixed[:, :1, :, :, :1]], 1).sum((1, 3)), (x @ x.mT).flatten(1)


def logic(x, y):
    a, b = x > 0, y < 0.5
    both = torch.cat([a & ~b, a | b, a ^ b])
    return both.any(0), both.all(1), torch.where(a, x, y), torch.where(a, 1.0, y[:1]), a.float(), x.bool().T


def attention(q, mask):
    return F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], mask[None] > 0, enable_gqa=True)


def padded_windows(x):
    taps, shown = W[:4, :4].reshape(1, 4, 2, 2), F.pad(x.exp().permute(0, 2, 3, 1), (0, 0, 2, 2))
    pools = F.avg_pool2d(x, 3, 1, 1), F.max_pool2d(F.pad(x, (1, 2, 0, 1)), 2)
    convolutions = F.conv2d(F.pad(x, (1, 1), value=2), taps), F.conv2d(shown.permute(0, 3, 1, 2), taps)
    return pools, convolutions, shown, F.pad(x[..., :4], (0, 4), value=2) + x.sum(3, True)


def neighbours(x):
    features, scale = F.linear(x, WIDE[:8].view(4, 8)), TABLE[:8, 0]
    grouped = F.conv2d((x * scale).permute(0, 3, 1, 2), WIDE[:8, :, None, None], groups=2, padding=1)
    return features, features + 2, F.linear(x, scale[None]) * scale, grouped


CASES = {
    "six axes": (six_axes, randn(6, 36), randn(8)),
    "3-D convolution": (
        nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv3d(2, 3, 3, 1, 1), nn.Flatten(1, 2)),
        randn(1, 6, 4, 4),
    ),
    "constants of any rank": (
        lambda x, v: (x * W + W[:, :1], v - W[0], v.sum() * W, v.softmax(0)),
        randn(6, 5),
        randn(5),
    ),
    "constant wider than the batch": (lambda x: x - W.view(6, 1, 5, 1), randn(1, 3, 1, 4)),
    "broadcasts": (lambda x: (x.expand(2, 3, 5), (x > 0).expand(4, 5), x.repeat(2, 2)), randn(1, 5)),
    "embedding": (lambda i: (F.embedding(i, TABLE), TABLE[i, i % 5]), randint(9, (2, 3))),
    "gathers": (lambda x, i: (x.gather(1, i), x[i[0], i[1]], x.flip(1), x[:, i]), randn(4, 5), randint(4, (4, 3))),
    "scatter": (lambda x, i: x.index_add(0, i, TABLE[:3]), randn(4, 5), randint(4, (3,))),
    "integers": (
        lambda i: (i.cumsum(1), F.pad(i, (1, 2)), i // 3 + 2**26 + 1, i[0, 0] - (2**25 + 1)),
        randint(-9, 9, (2, 7)),
    ),
    "narrow integers": (lambda i: i.to(torch.int8).float(), randint(-900, 900, (2, 7), dtype=torch.int32)),
    "logic": (logic, randn(3, 5), randn(3, 5)),
    "positions": (lambda x: (x.argmax(1), x.argmin(0), x.topk(2), x.round().argmax(1)), randn(3, 301) - 9),
    "powers": (lambda x, n: (x**5, x**-3, 3**x, x**n), randn(3, 5), randint(-3, 4, (3, 5)).float()),
    "slopes": (lambda x: (F.leaky_relu(x, 2), F.leaky_relu(x, -1), F.prelu(x, W[0]), x.ceil()), randn(3, 5, 2)),
    "one operand twice": (lambda x: (x / x, x.maximum(x), x @ x, x.log_softmax(0), x.cumsum(0)), randn(2, 2, 3, 3)),
    "pads": (
        lambda x: (F.pad(x, (1, 1), value=-torch.inf), F.pad(x, (1, 0), value=1e-7).sign(), F.pad(x, [1] * 8)),
        randn(1, 2, 3, 3),
    ),
    "padding before its readers": (padded_windows, randn(1, 4, 5, 5) - 1),
    "neighbours of layers": (neighbours, randn(1, 4, 5, 8)),
    "products": (
        lambda x, y: (x @ y, y.mT @ x.mT, W @ y, x[:1, :1] @ y, F.linear(x, x[0, 0], y[0, 0, 0, :4])),
        randn(2, 3, 4, 5),
        randn(2, 1, 5, 6),
    ),
    "quotient into a product": (lambda x, y: (F.linear(x / y, W), (1 / x) @ y.T), randn(20, 5), randn(20, 5).abs() + 1),
    "quotient into a reduction": (lambda x: ((1 / x).sum(1), (2 / x).mean(1), (3 / x).prod(1)), randn(3, 6).abs() + 1),
    "extremes beside infinity": (
        lambda x: (x.amax(1), (-x).amin(1), x.log_softmax(1)),
        randn(8, 8) + (1 - torch.eye(8)).log(),
    ),
    "odd groups": (
        nn.Sequential(nn.Conv2d(6, 9, 3, groups=3), nn.Conv2d(9, 8, 1), nn.Conv2d(8, 8, 1, groups=4)),
        randn(1, 6, 5, 5),
    ),
    "computed filters": (lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], groups=2), randn(1, 4, 5, 5), randn(6, 2, 3, 3)),
    "transposed convolution": (nn.Sequential(nn.ConvTranspose2d(3, 4, 8, 4, 2), nn.ReLU()), randn(1, 3, 5, 6)),
    "pixel shuffles of a batch": (
        nn.Sequential(nn.Conv2d(3, 8, 1), nn.PixelShuffle(2), nn.Conv2d(2, 2, 1)),
        randn(2, 3, 2, 2),
    ),
    "wide layer": (lambda x: F.linear(x, WIDE), randn(9, 4)),
    "deep layer": (lambda x: F.linear(x, WIDE.T / 180).relu(), randn(9, 32772)),
    "many heads": (torch.matmul, randn(130, 9, 256) / 16, randn(130, 256, 4)),
    "masked start of a row": (lambda x: x.masked_fill(~LEFT_PADDED, -torch.inf).softmax(-1), randn(3, 12)),
    "mask as an input": (lambda x, m: (x + m).softmax(-1), randn(3, 12), LEFT_PADDED.float().log()),
    "attention": (attention, randn(2, 4, 12, 8), LEFT_PADDED.float()),
    "NaN": (
        lambda x: (x.isnan(), x.argmax(1), x.nan_to_num(0, 0, 0)),
        torch.tensor([[1, torch.nan, 3], [1, -torch.inf, 3]]),
    ),
    "NaN of a masked row": (
        lambda x: x.masked_fill(x < 0, -torch.inf).softmax(1).nan_to_num(0, 0, 0),
        torch.arange(-17.0, 3).view(2, 10),
    ),
    "one tap on a shared channel": (nn.Conv2d(8, 16, 1, groups=8), randn(1, 8, 3, 3)),
    "transposed on a shared channel": (nn.ConvTranspose2d(2, 8, 2, 2, groups=2), randn(1, 2, 3, 3)),
    "LSTM": (nn.LSTM(3, 4, bidirectional=True), randn(10, 2, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_whole_and_right(name):
    assert_whole(*CASES[name])


@pytest.mark.parametrize("name", ["six axes", "3-D convolution", "attention", "LSTM", "slopes", "odd groups"])
def test_the_classic_delegate_s_limits_are_met_too(name):
    assert not list(CLASSIC.rejections(read(convert(*CASES[name]))))


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_random_graphs_are_right_or_flagged(target, request):
    for seed in range(300) if request.config.getoption("--exhaustive") else range(1, 6):
        source, function, arguments = random_graphs.program(seed)
        args = arguments()
        model, want = convert(function, *args, target=target), answer(function, *args)
        file, runnable = read(model), all(y.dtype != torch.int16 for y in want)  # the client has no int16 buffers
        runnable &= all(x.dtype != "int64" for x in file.subgraphs[0].inputs)
        outcome = accelerator.run(bytes(model), args if runnable else None)
        assert_close(tree_leaves(model(*args)), want, label=source)
        assert outcome.whole == (not list(ACCELERATOR.rejections(file))), source
        if outcome.whole and runnable and (target == "gpu" or not ACCELERATOR.warnings(file)):
            assert_close(outcome.outputs, want, label=source)


def test_loops_within_loops_unroll_and_long_ones_stay(monkeypatch):
    rnn, x = nn.RNN(2, 2).eval(), randn(2 * loops.BLOCK + 3, 1, 2)
    model = convert(rnn, x)
    assert_close(model(x), answer(rnn, x))
    assert not list(ACCELERATOR.rejections(read(model)))
    monkeypatch.setattr(unrolling, "MOST_NODES", 50)
    findings = torch2tfl.check(rnn, (x,), target="gpu")
    assert not findings and "loops" in str(findings)


def test_tied_weights_are_split_alike_and_stored_once():
    file = assert_whole(lambda i: F.linear(F.embedding(i, WIDE), WIDE), torch.tensor([0, 32767, 32768, 32771] * 3))
    assert file.size < 1.1 * WIDE.numel() * 4


def test_int64_becomes_int32_at_the_boundary():
    graph = assert_whole(lambda i, x: (i % 4, x.argmax(0)), randint(9, (3,)), randn(3, 2)).subgraphs[0]
    assert [x.dtype for x in graph.inputs + graph.outputs] == ["int32", "float32", "int32", "int32"]


@pytest.mark.parametrize("function", [lambda i: i + 2**40, lambda i: i * 1_000_003 % 97])
def test_what_needs_64_bits_keeps_them(function):
    ids = torch.tensor([5, 70_000])
    assert torch.equal(convert(function, ids)(ids).long(), function(ids))
    findings = torch2tfl.check(module_of(function), (ids,), target="gpu")
    assert not findings and "int64" in str(findings)


class Product(nn.Module):
    def forward(self, i):
        return i * i


@pytest.mark.parametrize("function", [Product(), lambda i: TABLE[i + 1], lambda i: (i != 0).cumsum(0)])
def test_narrowing_warns_only_where_a_result_may_not_fit(function):
    findings = torch2tfl.check(module_of(function), (randint(8, (4,)),), target="gpu")
    assert findings
    assert [one.code for one in findings.targets[0].warnings] == ["return i * i"] * isinstance(function, Product)


class Rejected(nn.Module):
    def forward(self, i):
        return i & 5


def test_what_remains_is_named_with_its_line():
    args = (randint(9, (4,)),)
    findings = torch2tfl.check(Rejected().eval(), args, target="gpu")
    assert [problem.code for problem in findings.problems] == ["return i & 5"]
    assert not accelerator.run(bytes(convert(Rejected(), *args))).whole


def test_a_dynamic_batch_stays_whole():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 6), nn.LayerNorm(6), nn.GLU()).eval()
    shapes = ({0: torch.export.Dim("batch")},)
    assert_whole(network, randn(3, 3, 4, 4), dynamic_shapes=shapes)
    model = convert(network, randn(3, 3, 4, 4), dynamic_shapes=shapes)
    for x in (randn(1, 3, 4, 4), randn(5, 3, 4, 4)):
        assert_close([model(x)], answer(network, x))


def test_random_layers_are_right(request):
    for seed in range(600 if request.config.getoption("--exhaustive") else 20):
        module, args = random_layer(seed)
        if max(x.ndim for x in (*args, module(*args))) <= 4:
            assert_whole(module, *args)


def test_the_classic_delegate_has_no_int8_padding_value():
    x = randn(1, 3, 4, 4)
    model = convert(lambda x: F.pad(x.tanh(), (1, 1, 1, 1), value=0.5), x, quantize="int8", calibration=[x])
    assert any("value of a padding" in finding.reason for finding in CLASSIC.rejections(read(model)))


def detector(image):
    scores = image.mean(1)[0] + torch.arange(image.shape[3])
    places = (scores > 1).nonzero()
    return places[scores[scores > 1].argsort()] * 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_dynamic_size_is_one_cause(dynamic):
    shapes = (({3: torch.export.Dim("width")},),) if dynamic else None
    findings = torch2tfl.check(module_of(detector), randn(1, 3, 4, 5), target="gpu", dynamic_shapes=shapes)
    for verdict in findings.targets:
        assert ("axis 3" if dynamic else "depends on the data") in verdict.rejected[0].hint
    assert not findings and len(str(findings).splitlines()) < 45


def test_a_dynamic_size_hides_no_obstacle_beside_it():
    problems = torch2tfl.check(module_of(lambda x: (torch.rand_like(x), x[x > 0])), randn(8), target="gpu").problems
    assert [problem.operator for problem in problems] == ["aten.index", "aten.rand_like"]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(2**31 - 2))

    def forward(self, i):
        self.count += 1
        return torch.cond(i.sum() > 0, lambda: i + self.count, lambda: i * 2, ())


def test_state_and_branches_stay_right_on_the_cpu():
    ones = torch.ones(2, dtype=torch.int64)
    model = convert(Counter(), ones)
    assert [model(x).tolist() for x in (ones, -ones, ones)] == [[2**31] * 2, [-2] * 2, [2**31 + 2] * 2]
    reasons = " ".join(finding.reason for finding in ACCELERATOR.rejections(read(model)))
    assert "variables" in reasons and "branches" not in reasons and not accelerator.run(bytes(model)).whole


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(70, 32), nn.Linear(32, 64)
        self.grow = nn.ConvTranspose1d(32, 32, 2, 2)
        self.prefix = nn.Parameter(randn(1, 32, 32))

    def forward(self, ids):
        x = self.grow(torch.cat([self.prefix, self.table(ids)], 1).mT).mT
        return self.head(F.scaled_dot_product_attention(x, x, x, is_causal=True))


@pytest.mark.parametrize("mode", ["fp16", "dynamic-int8", "int8", "int16x8"])
def test_quantized_files(mode):
    module, ids = Mixed().eval(), randint(70, (1, 6))
    model = convert(module, ids, quantize=mode, calibration=[(ids,)] if mode.startswith("int") else None)
    outcome, (want,) = accelerator.run(bytes(model), [ids]), answer(module, ids)
    assert outcome.whole == (not list(ACCELERATOR.rejections(read(model)))) == (mode != "int16x8")
    for got in (model(ids), *map(torch.from_numpy, outcome.outputs or ())):
        assert (got - want).norm() < (0.002 if mode == "fp16" else 0.06) * want.norm()


def test_int4_is_refused_since_the_accelerator_cannot_load_it():
    module, ids = Mixed().eval(), randint(70, (1, 6))
    with pytest.raises(torch2tfl.ConversionError, match="dynamic-int4 crashes"):
        convert(module, ids, quantize="dynamic-int4")
    assert "dynamic-int4 crashes" in str(torch2tfl.check(module, ids, quantize="dynamic-int4", target="gpu"))
    for_cpu = torch2tfl.convert(module, ids, quantize="dynamic-int4")
    assert any("int4" in finding.reason for finding in ACCELERATOR.rejections(read(for_cpu)))
    assert not accelerator.run(bytes(for_cpu), [ids]).whole


@pytest.mark.parametrize("options", [{"stride": 2}, {"groups": 2}])
def test_int8_filters_of_one_tap(options):
    layer, x = nn.Conv2d(8, 8, 1, **options), randn(1, 8, 5, 6)
    (want,) = answer(layer, x)
    for target in ("gpu", "cpu"):
        model = convert(layer, x, target=target, quantize="int8", calibration=[(x,)])
        (got,) = accelerator.run(bytes(model), [x]).outputs
        assert bool(ACCELERATOR.warnings(read(model))) == (target == "cpu")
        assert target == "cpu" or (torch.from_numpy(got) - want).norm() < 0.03 * want.norm()
