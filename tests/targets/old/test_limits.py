"""Our account of tflite-runtime 2.14 against the real one: it rejects a file just if that fails, or is wrong, there."""

import sys

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import BuiltinOperator

from support.fork_server import Failed
from support.made_files import read
from support.old_interpreter import old_interpreter
from support.runtimes import program
from support.single_operators import DTYPES, cases, ints, layers, single
from torch2tfl.targets.old import kernels
from torch2tfl.targets.old.limits import OLD

FLOATS = (2, 3, 4), "float32"
NAMES = [name for name in vars(BuiltinOperator) if name.isupper() and name != "CUSTOM"]


@pytest.fixture(scope="module")
def old():
    return old_interpreter(program("old"))


def reasons(content):
    return [finding.reason for finding in OLD.rejections(read(content))]


@pytest.fixture(scope="module")
def today():
    return old_interpreter(sys.executable, "ai_edge_litert")


@pytest.fixture
def disagreements(old, today):
    def alike(got, want):
        slack = 1 if want.dtype.itemsize == 1 and want.dtype != bool else 0.02 * np.abs(want.astype(float)).max()
        return got.shape == want.shape and np.allclose(got.astype(float), want.astype(float), 0, slack)

    def disagrees(case):
        content, inputs = single(*case)
        try:
            (wanted,) = today(content, [inputs], False)
        except Failed:  # no converter writes it
            return False
        try:
            works = all(all(map(alike, old(content, [inputs], xnnpack)[0], wanted)) for xnnpack in (False, True))
        except Failed:
            works = False
        # Kernels that need a scale may run without one, to no purpose.
        unscaled = any(x[1] in ("int8", "uint8", "int16") for x in case[1] if isinstance(x, tuple))
        return (works and not unscaled) if reasons(content) else not works

    return lambda some: [(case[0], [x[:2] for x in case[1]]) for case in some if disagrees(case)]


def test_operators_and_versions(old, pytestconfig):
    def loads(content):
        try:
            old(content, [], False)
        except Failed as error:
            return not ("Didn't find op" in str(error) or "out of range" in str(error))
        return True

    for name in NAMES[:: 1 if pytestconfig.getoption("exhaustive") else 3]:
        newest = kernels.KERNELS[name].version if name in kernels.KERNELS else 1
        for version in (newest, newest + 1):
            content, _ = single(name, [], [], version=version)  # nor may an operator without tensors upset the rules
            assert loads(content) != bool(reasons(content)), (name, version)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(disagreements, dtype, pytestconfig):
    step = 1 if pytestconfig.getoption("exhaustive") else len(DTYPES)
    assert not disagreements(list(cases(dtype, 4))[DTYPES.index(dtype) % step :: step])


@pytest.mark.parametrize("rank", [5, 6, 7])
@pytest.mark.parametrize("dtype", ["float32", "int32", "qint8", "qint16"])
def test_ranks(disagreements, dtype, rank, pytestconfig):
    step = 1 if pytestconfig.getoption("exhaustive") else 11
    assert not disagreements(list(cases(dtype, rank))[rank % step :: step])


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "qint8", "qint16"])
def test_weights(disagreements, dtype, by_channel):
    assert not disagreements(layers(dtype, by_channel))


def test_a_depthwise_filter_with_one_scale_beside_floats():
    (case,) = [case for case in layers("float32", False, undefined=True) if case[0] == "DEPTHWISE_CONV_2D"]
    (reason,) = reasons(single(*case)[0])
    assert "a scale for each channel" in reason


@pytest.mark.parametrize(
    "case",
    [
        ("REVERSE_V2", [FLOATS, ints(0, 1)], [FLOATS]),
        ("TRANSPOSE", [FLOATS, np.array([0, 2, 1])], [((2, 4, 3), "float32")]),
        ("DYNAMIC_UPDATE_SLICE", [FLOATS, ((1, 1, 1), "float32"), np.array([1, 1, 1])], [FLOATS]),
        ("QUANTIZE", [((4,), "qint8")], [((4,), "qint16")]),
        ("MUL", [((2, 1, 2, 1, 2), "float32"), ((2, 1, 2, 1), "float32")], [((2,) * 5, "float32")]),
    ],
    ids=lambda case: case[0],
)
def test_traps(disagreements, case):
    assert reasons(single(*case)[0])
    assert not disagreements([case])
