"""The rules for TFLite Micro against the real interpreter, on files that any converter might write."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from support.made_files import model_bytes, read
from support.micro_interpreter import ask
from support.single_operators import DTYPES, cases, ints, single
from torch2tfl.targets.micro.kernels import KERNELS, registration
from torch2tfl.targets.micro.limits import MICRO

UNCHECKED = {"LOGICAL_AND", "LOGICAL_OR"}  # they read anything as bool


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        every = [(dtype, rank) for dtype in DTYPES for rank in range(1, 7)]
        some = [("float32", 5), ("qint8", 4), ("qint16", 4), ("int32", 4)]
        metafunc.parametrize(("dtype", "rank"), every if metafunc.config.getoption("exhaustive") else some)


def edited(content, uses=1, **fields):
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    for name, value in fields.items():
        setattr(model.subgraphs[0].operators[0].builtinOptions, name, value)
    model.subgraphs[0].operators *= uses
    return model_bytes(model)


def test_what_is_accepted_runs_in_the_reported_arena(dtype, rank):
    for case in cases(dtype, rank):
        content, inputs = single(*case)
        if not list(MICRO.rejections(file := read(content))):
            assert ask(content, [inputs], len(case[2]), MICRO.needs(file).arena_bytes), case[0]
            many = edited(content, uses=12)  # an error in what each needs adds up
            assert ask(many, [], 0, MICRO.needs(read(many)).arena_bytes) == [], case[0]
        elif rank == 4 and dtype not in ("int8", "int16") and case[0] not in UNCHECKED:
            assert not ask(content, [inputs], len(case[2]), 2**14), case[0]


def encoded(array, dtype, scale):
    return array.shape, dtype, (scale, 0), array


PER_ROW = encoded(np.ones((2, 4), np.int8), "qint8", np.array([1.0, 2.0]))
TAPS, PIXEL = encoded(np.ones((1, 1, 1, 2), np.int8), "qint8", 1.0), ((1, 1, 1, 2), "qint16", (1.0, 0))
WINDOW = {"strideW": 1, "strideH": 1, "depthMultiplier": 1}
FAULTS = {
    "RELU6": ([((4,), "qint8", (0.5, 0))], [((4,), "qint8", (0.125, 0))], None, {}),
    "ADD": ([((4,), "int32"), ints(-9)], [((4,), "int32")], "AddOptions", {"fusedActivationFunction": 1}),
    "DEQUANTIZE": ([PER_ROW], [((2, 4), "float32")], None, {}),
    "EMBEDDING_LOOKUP": ([ints(1, 0), PER_ROW], [((2, 4), "float32")], None, {}),
    "DEPTHWISE_CONV_2D": (
        [PIXEL, TAPS, encoded(ints(5, 90), "qint32", 1.0)],
        [PIXEL],
        "DepthwiseConv2DOptions",
        WINDOW,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_runs_but_is_wrong_is_rejected(name):
    inputs, outputs, options, fields = FAULTS[name]
    content, arrays = single(name, inputs, outputs, options)
    content = edited(content, **fields)
    if name == "DEPTHWISE_CONV_2D":  # LiteRT refuses this one
        want = arrays[0] + [5, 90]
    else:
        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
        interpreter.allocate_tensors()
        for detail, x in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(detail["index"], x)
        interpreter.invoke()
        want = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    ((got,),) = ask(content, [arrays], 1, 2**14)
    assert not np.array_equal(got, want)
    assert list(MICRO.rejections(read(content)))


def test_a_long_int8_softmax_gets_a_warning():
    x, y = ((1, 600), "qint8"), ((1, 600), "qint8", (1 / 256, -128))
    content, _ = single("SOFTMAX", [x], [y], "SoftmaxOptions")
    assert not ask(content, [[np.zeros((1, 600), np.int8)]], 1, 2**14)
    assert list(MICRO.warnings(read(content)))


@pytest.mark.parametrize("inputs", [[], [((), "int8")], [((), "float32")] * 2, [((0, 2), "qint16")] * 4])
def test_odd_operands_get_a_verdict(inputs):
    for name in KERNELS:
        for outputs in [], [((), "qint8")]:
            file = read(single(name, inputs, outputs)[0])
            list(MICRO.warnings(file))
            assert list(MICRO.rejections(file)) or MICRO.needs(file).operators == [registration(name)]


def test_the_resolver_has_its_own_spellings():
    names = ["CONV_2D", "BATCH_MATMUL", "CUMSUM", "PADV2", "SELECT_V2", "GATHER_ND", "UNIDIRECTIONAL_SEQUENCE_LSTM"]
    spelt = ["Conv2D", "BatchMatMul", "CumSum", "PadV2", "SelectV2", "GatherNd", "UnidirectionalSequenceLSTM"]
    assert list(map(registration, names)) == [f"Add{name}()" for name in spelt]
