"""Float arithmetic on a dynamic size gives Python's answer, on whichever side of a whole number that falls."""

import math
import operator
import random

import pytest
import torch
from torch.export import Dim

import torch2tfl
from support.converting import Function, assert_converts, convert, operators
from torch2tfl.ir import Builder, Graph, Value
from torch2tfl.ir.interpreter import Interpreter
from torch2tfl.ops.float64 import Float64

pytestmark = pytest.mark.filterwarnings("ignore:The file holds only")

DYNAMIC = [{0: Dim.DYNAMIC}]
LENGTHS = [*range(8, 200), 330, 350, 1003, 44100, 99990]

NUMBERS = {
    "times": lambda n: torch.sym_int(n * 0.7),
    "negative": lambda n: math.floor((100 - n) * 0.7),
    "divided": lambda n: math.floor(n / 1.1),
    "up": lambda n: math.ceil(n / 3.3),
    "nearest": lambda n: round(n * 0.35),
    "plus a half": lambda n: math.floor(n * 0.35 + 0.5),
    "twice": lambda n: math.floor(n * 0.1 * 0.7 * 100),
    "per cent": lambda n: math.floor(n / 100 * 58),
    "reciprocal": lambda n: math.ceil(1 / (1 / n)),
    "irrational": lambda n: math.floor(n * math.pi * 1000),
    "floor division": lambda n: n // 0.1,
    "remainder": lambda n: n % 1.1,
    "comparison": lambda n: n * 0.7 >= 63,
    "equality": lambda n: n * 0.1 * 10 == n,
    "as float32": lambda n: n * 0.3,
    "root": lambda n: math.floor(n**0.5),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_in_a_tensor(name):
    others = [(torch.ones(n),) for n in LENGTHS]
    tolerance = 1e-6 if name == "remainder" else 0
    function = lambda x: x[:1] * NUMBERS[name](x.shape[0])  # noqa: E731
    assert_converts(function, torch.ones(24), dynamic=DYNAMIC, also=others, tolerance=tolerance)


TENSORS = {
    "mask": lambda x: x * (torch.arange(x.shape[0]) < x.shape[0] * 0.3),
    "slice": lambda x: x[: math.floor(x.shape[0] / 1.1)],
    "step": lambda x: torch.arange(0, x.shape[0], 0.7) + x[0],
    "step of one part": lambda x: torch.arange(0, 1, 1 / x.shape[0]) + x[0],
    "end and step": lambda x: torch.arange(0, x.shape[0] * 0.1, 0.1) + x[0],
    "lower quantile": lambda x: x.quantile(0.7, interpolation="lower"),
    "higher quantile": lambda x: x.nanquantile(0.3, interpolation="higher"),
    "nearest quantile": lambda x: x.quantile(0.35, interpolation="nearest"),
    "midpoint": lambda x: x.quantile(torch.tensor([0.3, 0.5]), interpolation="midpoint"),
    "recomputed scale": lambda x: torch.nn.functional.interpolate(
        x[None, None], None, 0.7, recompute_scale_factor=True
    ),
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_size_or_a_position(name):
    others = [(torch.randn(n),) for n in range(8, 200)]
    assert_converts(TENSORS[name], torch.randn(24), dynamic=DYNAMIC, also=others)


def test_a_side_scaled_by_another():
    def resized(x):
        return x.new_ones(math.floor(x.shape[0] * (29 / x.shape[1]))) + x[0, 0]

    others = [(torch.randn(a * b, b),) for a in (1, 2, 3) for b in range(2, 60)]
    assert_converts(resized, torch.randn(9, 7), dynamic=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}], also=others)


@pytest.mark.parametrize("options", [{"target": "gpu"}, {"min_runtime": "2.14"}, {"quantize": "int8"}])
@pytest.mark.filterwarnings("ignore")
def test_no_target_or_mode_disturbs_it(options):
    module = Function(lambda x: (x[: math.floor(x.shape[0] / 1.1)] * 2, torch.full((1,), round(x.shape[0] * 0.35))))
    options = options | ({"calibration": list(torch.randn(4, 33))} if "quantize" in options else {})
    model = torch2tfl.convert(module, torch.randn(24), dynamic_shapes=(tuple(DYNAMIC),), **options)
    for x in map(torch.randn, (33, 55, 90, 170)):
        assert (len(model(x)[0]), model(x)[1]) == (len(module(x)[0]), module(x)[1])


@pytest.mark.parametrize("function", [lambda n: n * 0.75, lambda n: n / 3, lambda n: n * 0.3, lambda n: n * 0.7])
def test_the_usual_forms_stay_short(function):
    content = convert(lambda x: x[: math.floor(function(x.shape[0]))], torch.ones(24), dynamic=DYNAMIC)
    assert len(operators(content)) < 25


@pytest.mark.parametrize("step", [operator.add, operator.mul, operator.truediv, operator.mod])
def test_float64_has_pythons_bits(step):
    rng = random.Random(0)
    for _ in range(12):
        a, b = (rng.choice([1, -1]) * rng.choice([0.1, 0.7, 1.0, 3.3, rng.random(), 1e-3]) for _ in range(2))
        with Builder() as builder:
            n = Value((), torch.int32)
            result = step(Float64.of(n) * Float64.of(a), Float64.of(b))
            parts = [part.value for part in (result.sign, result.mantissa, result.exponent)]
            run = Interpreter(Graph([n], builder.nodes, parts).pruned())
        for size in (0, 1, 10, rng.randrange(1000), rng.randrange(2**31)):
            sign, mantissa, exponent = map(int, run([torch.tensor(size, dtype=torch.int32)]))
            assert math.ldexp(sign * mantissa, exponent) == step(size * a, b), (size, a, b)
