"""PyTorch's own operator samples, converted and run with XNNPACK on and off. `--exhaustive` takes all operators.

Set OPINFO_SEED to draw other samples.
"""

import itertools
import os
import random
import re
import zlib

import pytest
import torch
from torch.export import Dim

import torch2tfl
from support.converting import RESOLVERS, Function, assert_converts, assert_same, runner
from support.opinfo_gaps import DYNAMIC_GAPS, GAPS
from support.opinfo_samples import operators, samples
from torch2tfl.fileformat import metadata

pytestmark = pytest.mark.filterwarnings("ignore")

SEED = int(os.environ.get("OPINFO_SEED", "0"))
DTYPES = {"float32": torch.float32, "int64": torch.int64}
OPERATORS = {name: operators(dtype) for name, dtype in DTYPES.items()}
SLICE = {"test_static": 6, "test_dynamic": 10}  # by default, one operator in so many
SEARCHED = 40  # samples, for one that shows a gap
NOT_CAPTURED = re.compile("torch.export cannot capture|a tensor's value|hands a tensor to NumPy")
TOLERANCE = 1e-3
OUR_BUG = re.compile("cannot take these arguments|bug in torch2tfl")


def pytest_generate_tests(metafunc):
    test = metafunc.function.__name__
    if test in SLICE:
        every = 1 if metafunc.config.getoption("exhaustive") else SLICE[test]
        cases = [(name, dtype) for dtype, found in OPERATORS.items() for name in found]
        if test == "test_dynamic":  # sizes seldom depend on the dtype
            cases = [(name, dtype) for name, dtype in cases if dtype == "float32" or name not in OPERATORS["float32"]]
        chosen = [case for case in cases if zlib.crc32(f"{test} {case} {SEED}".encode()) % every == 0]
        metafunc.parametrize(("name", "dtype"), chosen)


def test_static(name, dtype):
    found = samples(OPERATORS[dtype][name], DTYPES[dtype], SEED, constants=True)
    for sample, model in converted(found, 2, gap_in(GAPS, name, dtype)):
        check(model, sample, [sample.inputs])


def test_dynamic(name, dtype):
    """A file is right at every size that it claims. The share that holds is passed / (passed + xfailed)."""
    if gap_in(GAPS, name, dtype):
        pytest.skip("a gap at static sizes")
    found = samples(OPERATORS[dtype][name], DTYPES[dtype], SEED + 1, constants=False)
    found = (sample for sample in found if any(size > 1 for size in sample.inputs[0].shape))
    resized = False
    for sample, model in converted(found, 1, gap_in(DYNAMIC_GAPS, name, dtype), dynamic=True):
        interface = model._file.signatures[metadata.DEFAULT_SIGNATURE].interface
        others = list(itertools.islice(other_inputs(sample, interface), 4))
        check(model, sample, [sample.inputs, *others])
        resized |= bool(others)
    if not resized:
        pytest.skip("export or the operator allows no other size")


def test_gaps_name_operators():
    known = {key for dtype, found in OPERATORS.items() for name in found for key in (name, f"{name}-{dtype}")}
    newest = torch.__version__ >= "2.14"  # an older torch lacks some
    assert not newest or {*GAPS, *DYNAMIC_GAPS} <= known


def gap_in(table, name, dtype):
    return table.get(name) or table.get(f"{name}-{dtype}")


def converted(found, count, gap, dynamic=False):
    """`count` samples with their models. Of an operator with a gap, all those before the refusal that must come."""
    done = 0
    for sample in itertools.islice(found, SEARCHED if gap else count + 3):
        # An axis of length 1 stays static, as it mostly broadcasts.
        axes = tuple({axis: Dim.AUTO for axis, size in enumerate(x.shape) if size > 1} for x in sample.inputs)
        if sample.operator.name.startswith("nn.functional.conv"):  # nor does a filter's size vary
            axes = (axes[0], *[None] * (len(axes) - 1))
        try:
            module, shapes = Function(sample).eval(), (axes,) if dynamic else None
            model = torch2tfl.convert(module, sample.inputs, dynamic_shapes=shapes, verify=False)
        except torch2tfl.ConversionError as error:
            if NOT_CAPTURED.search(error.summary):
                continue
            assert gap and not OUR_BUG.search(str(error)), f"{error}\n{sample.summary}"
            pytest.xfail(gap)
        yield sample, model
        done += 1
        if done == count and not gap:
            return
    if not done:
        pytest.skip("no sample that export takes and a file can hold")
    assert not gap, "this converts: take it out of the table of gaps"


def check(model, sample, trials):
    content, answers = bytes(model), list(map(sample.answer, trials))
    for label, resolver in RESOLVERS.items():
        run = runner(content, resolver)
        for inputs, want in zip(trials, answers, strict=True):
            where = f"{label} at {[list(x.shape) for x in inputs]} of {sample.summary}"
            try:
                got = run(*inputs)
            except RuntimeError as error:
                pytest.fail(f"{where}: {error}")
            if sample.repeatable:
                assert_same(got, want, TOLERANCE, where)
            else:
                exposed = [x.float() if x.is_floating_point() else x for x in want]  # every float is float32 in a file
                assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in exposed], where


def other_inputs(sample, interface):
    """Inputs of other sizes that both the file's record and eager PyTorch take: larger, smaller and the least."""
    generator, seen = random.Random(SEED), {tuple(x.shape for x in sample.inputs)}
    # Export records no guard for an axis that would be squeezed at length 1. Verification is what catches that.
    least = 2 if sample.operator.name.startswith("squeeze") else 1
    for turn in range(40):
        moves = [(1, 2, 3), (-1, -2, 0), (-99, -99, 0), (-99, -1, 0, 0, 1, 4)][min(turn, 3)]
        # Equal sizes move together at first, as an operator may need them equal without export noticing.
        shared = {size.example: generator.choice(moves) for size in interface.sizes}
        sizes = {}
        for size in interface.sizes:
            move = shared[size.example] if turn < 20 else generator.choice(moves)
            sizes[size.name] = max(size.low, least, size.example + move)
        shapes = {
            leaf.name: torch.Size(n if isinstance(n, int) else max(n.length(sizes[n.size]), 1) for n in leaf.shape)
            for leaf in interface.inputs.tensors
        }
        try:
            interface.sizes_of(shapes)
        except torch2tfl.ConversionError:
            continue
        if (key := tuple(shapes.values())) not in seen:
            seen.add(key)
            inputs = sample.resized(key)
            if inputs is not None and sample.answer(inputs) is not None:
                yield inputs


def trained_batch_norm(x, mean, variance):
    mean, variance = mean.clone(), variance.exp()
    return torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5), mean, variance


def noisy_rrelu(x):
    noise = torch.zeros_like(x)
    return torch.ops.aten.rrelu_with_noise(x, noise, 0.25, 0.25, True), noise


def flash_attention(query, key, mask):
    mask = mask.index_fill(0, torch.tensor([1]), -torch.inf)
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, key, attn_mask=mask)


def bags_without_the_last_row(table):
    return torch.nn.functional.embedding_bag(torch.tensor([4, 1, 4, 2]), table, torch.tensor([0, 2]), padding_idx=-1)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (trained_batch_norm, [(4, 3, 2), (3,), (3,)]),
        (noisy_rrelu, [(9,)]),
        (flash_attention, [(1, 2, 3, 8), (1, 2, 4, 8), (3, 4)]),
        (bags_without_the_last_row, [(5, 3)]),
    ],
)
def test_what_few_samples_reach(function, shapes):
    assert_converts(function, *map(torch.randn, shapes))
