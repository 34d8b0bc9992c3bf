"""The rules for the accelerator, held against the real one on files of a few operators."""

import dataclasses
import random
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version
from torch import randn

from support import accelerator
from support.gpu_files import assert_close, written
from support.made_files import read
from torch2tfl.ir import Constant
from torch2tfl.ops import tfl
from torch2tfl.ops.movement import tile
from torch2tfl.targets.gpu.limits import ACCELERATOR, CLASSIC

torch.manual_seed(0)
STEPS = {"stride": [1, 1], "dilation": [1, 1]}
IMAGE, MATRIX, INTEGERS = randn(1, 3, 4, 5), randn(3, 5), torch.randint(1, 3, (1, 3, 4, 5), dtype=torch.int32)


def fixed(*shape):
    return Constant.of(randn(shape))


def padded(x, value, before):
    return tfl.padv2(x, value, before=before, after=[0] * x.ndim)


def pooled(pool, x):
    return pool(x, window=[2, 2], stride=[1, 1])


REJECTED = {
    "five axes": (tfl.tanh, IMAGE[None]),
    "int64": (tfl.neg, INTEGERS.long()),
    "GATHER_ND": (tfl.gather_nd, MATRIX, INTEGERS[0, 0, :, :2]),
    "BROADCAST_TO": (lambda x: tfl.broadcast_to(x, shape=[2, 3, 4, 5]), IMAGE),
    "index with two axes": (lambda x, i: tfl.gather(x, i, axis=0), MATRIX, INTEGERS[0, 0]),
    "CUMSUM of integers": (lambda x: tfl.cumsum(x, axis=3), INTEGERS),
    "TILE of bool": (lambda x: tile(x, multiples=[1, 2]), MATRIX > 0),
    "one operand twice": (lambda x: tfl.sub(x, x), IMAGE),
    "computed number": (tfl.mul, MATRIX, randn(())),
    "narrow branch": (tfl.select, IMAGE > 0, IMAGE, IMAGE[:, :1]),
    "short condition": (tfl.select, IMAGE[0, 0] > 0, IMAGE, -IMAGE),
    "constant on the left": (lambda x: tfl.batch_matmul(fixed(2, 3), x), MATRIX),
    "computed bias": (lambda x, b: tfl.fully_connected(x, fixed(2, 5), b), MATRIX, randn(2)),
    "computed padding": (lambda x, value: padded(x, value, [0, 1, 0, 0]), IMAGE, randn(())),
    "padded matrix": (lambda x: padded(x, 1.0, [0, 1]), MATRIX),
    "version": (
        lambda x: tfl.transpose_conv(x, fixed(2, 1, 1, 5), fixed(2), size=[3, 4], stride=[1, 1], activation="RELU"),
        IMAGE,
    ),
    "constant result": (lambda x: (tfl.tanh(x), fixed(3)), MATRIX),
}

WRONG = {
    "constant that adds an axis": (lambda x: tfl.mul(x, fixed(1, 1, 5)), MATRIX),
    "constant matrix": (lambda x: tfl.add(x, fixed(3, 5)), MATRIX),
    "constant batch": (lambda x: tfl.add(x, fixed(2, 1, 4, 1)), IMAGE),
    "large integer": (lambda x: tfl.add(x, 2**26 + 1), INTEGERS),
    "odd power": (lambda x: tfl.pow(x, 5.0), IMAGE),
    "constant base": (lambda x: tfl.pow(3.0, x), IMAGE),
    "steep slope": (lambda x: tfl.leaky_relu(x, alpha=2.0), IMAGE),
    "wide layer": (lambda x: tfl.fully_connected(x, fixed(32772, 4)), randn(9, 4)),
    "many heads": (tfl.batch_matmul, randn(130, 9, 256), randn(130, 256, 4)),
    "broadcast product": (tfl.batch_matmul, IMAGE, randn(1, 1, 5, 2)),
    "flag on a constant": (lambda x: tfl.batch_matmul(x, fixed(5, 5), adj_y=True), IMAGE),
    "lost bias": (lambda x, w: tfl.fully_connected(x, w, fixed(3)), IMAGE, MATRIX),
    "quotient into a product": (lambda x: tfl.fully_connected(tfl.div(1.0, x), fixed(2, 5)), IMAGE),
    "quotient into a sum": (lambda x: tfl.sum(tfl.div(1.0, x), axes=[3]), IMAGE),
    "odd groups": (lambda x: tfl.conv_2d(x, fixed(4, 1, 1, 3), fixed(4), **STEPS), randn(1, 2, 2, 6)),
    "shared channel": (lambda x: tfl.depthwise_conv_2d(x, fixed(1, 1, 1, 10), fixed(10), **STEPS), IMAGE),
    "transposed convolution": (
        lambda x: tfl.transpose_conv(x, fixed(2, 3, 3, 5), fixed(2), size=[6, 8], stride=[2, 2], padding="SAME"),
        IMAGE,
    ),
    "masked start": (lambda x: tfl.softmax(tfl.add(x, Constant.of((torch.arange(5) // 4).log()))), IMAGE),
    "softmax of a vector": (tfl.softmax, randn(5)),
    "running total": (lambda x: tfl.cumsum(x, axis=0), MATRIX),
    "position": (lambda x: tfl.arg_max(x, axis=3), IMAGE - 9),
    "largest": (lambda x: tfl.topk(x, k=2), IMAGE),
    "reversal": (lambda x: tfl.reverse(x, axis=3), IMAGE),
    "padded batch": (lambda x: padded(x, 1.0, [1, 0, 0, 0]), IMAGE),
    "infinite padding": (lambda x: padded(x, -torch.inf, [0, 1, 0, 0]), IMAGE),
    "padded pool": (lambda x: pooled(tfl.average_pool_2d, padded(x, 0.0, [0, 1, 1, 0])), IMAGE),
    "output before a term": (lambda x: (y := tfl.fully_connected(x, fixed(4, 5)), tfl.add(y, 2.0)), IMAGE),
    "widening factor": (lambda x: tfl.mul(tfl.conv_2d(x, fixed(1, 1, 1, 5), fixed(1), **STEPS), fixed(6)), IMAGE),
    "blocks of a batch": (lambda x: tfl.depth_to_space(x, block=2), randn(2, 2, 2, 4)),
}

MENDED = ("broadcast product", "flag on a constant", "odd groups", "blocks of a batch")  # or rejected, from 2.4 on

RIGHT = {
    "constant row": (lambda x: tfl.add(x, fixed(5)), MATRIX),
    "widest layer": (lambda x: tfl.fully_connected(x, fixed(32768, 4)), randn(9, 4)),
    "wide layer on few rows": (lambda x: tfl.fully_connected(x, fixed(32772, 4)), randn(8, 4)),
    "wider filters": (lambda x: tfl.depthwise_conv_2d(x, fixed(1, 1, 2, 10), fixed(10), **STEPS), IMAGE),
    "one channel": (lambda x: tfl.depthwise_conv_2d(x, fixed(1, 1, 1, 10), fixed(10), **STEPS), IMAGE[..., :1]),
    "flags": (lambda x, y: tfl.batch_matmul(x, y, adj_y=True), IMAGE, -IMAGE),
    "masked end": (lambda x: tfl.softmax(tfl.add(x, Constant.of((torch.arange(5) < 2).log()))), IMAGE),
    "padded maximum": (lambda x: pooled(tfl.max_pool_2d, padded(x, -torch.inf, [0, 1, 1, 0])), IMAGE),
    "logic": (lambda x: tfl.reduce_any(tfl.logical_not(tfl.less(x, 2)), axes=[1]), INTEGERS),
}


@pytest.mark.parametrize("name", REJECTED)
def test_rejections(name):
    content, _ = written(*REJECTED[name])
    assert list(ACCELERATOR.rejections(read(content)))
    assert not accelerator.run(content).whole


@pytest.mark.parametrize("name", WRONG)
def test_faults_are_flagged(name):
    (content, want), args = written(*WRONG[name]), WRONG[name][1:]
    assert ACCELERATOR.warnings(read(content)) and not list(ACCELERATOR.rejections(read(content)))
    if name in MENDED and Version(version("ai-edge-litert")) >= Version("2.4"):
        return
    outcome = accelerator.run(content, args)
    assert outcome.outputs
    with pytest.raises(AssertionError):
        assert_close(outcome.outputs, want, 0.01)


@pytest.mark.parametrize("name", RIGHT)
def test_their_neighbours_are_not(name):
    content, want = written(*RIGHT[name])
    assert not [*ACCELERATOR.warnings(read(content)), *ACCELERATOR.rejections(read(content))]
    assert_close(accelerator.run(content, RIGHT[name][1:]).outputs, want)


@pytest.mark.parametrize(("name", "words"), [("flags", "transposed"), ("logic", "int32")])
def test_the_classic_delegate_is_stricter(name, words):
    assert words in next(iter(CLASSIC.rejections(read(written(*RIGHT[name])[0])))).reason


@pytest.mark.parametrize(
    ("words", "case"),
    [
        ("without axes", (lambda x: tfl.sum(x, axes=[0, 1], keep_dims=False), MATRIX)),
        ("two axes", (tfl.select, MATRIX > 0, MATRIX, -MATRIX)),
        ("whole delegate", (lambda i: tfl.gather(fixed(3, 5), i, axis=0), INTEGERS[0, 0, 0])),
        ("constant condition", (lambda x, y: tfl.select(Constant.of(IMAGE > 0), x, y), IMAGE, -IMAGE)),
        ("masks as floats", (lambda mask: tfl.tanh(tfl.cast(mask, dtype=torch.float32)), IMAGE > 0)),
    ],
)
def test_what_else_the_classic_delegate_s_source_rules_out(words, case):
    (finding,) = CLASSIC.rejections(read(written(*case)[0]))
    assert words in finding.reason


def test_odd_operators_get_a_verdict():
    files = [read(written(*case)[0]) for case in (*REJECTED.values(), *WRONG.values())]
    operators = [operator for file in files for operator in file.operators()]
    tensors, rng = [x for file in files for x in file.subgraphs[0].tensors if x.nbytes < 1000], random.Random(0)
    names, rejected = sorted({*(operator.name for operator in operators), "DEQUANTIZE", "SPLIT", "PRELU", "CAST"}), 0
    for _ in range(5000):
        inputs, outputs = rng.choices([*tensors, None], k=rng.randrange(5)), rng.choices(tensors, k=rng.randrange(3))
        odd = dataclasses.replace(rng.choice(operators), name=rng.choice(names), inputs=inputs, outputs=outputs)
        file = dataclasses.replace(files[0], subgraphs=[dataclasses.replace(files[0].subgraphs[0], operators=[odd])])
        findings = [*ACCELERATOR.rejections(file), *CLASSIC.rejections(file), *ACCELERATOR.warnings(file)]
        assert all(finding.reason.endswith(".") for finding in findings)
        rejected += bool(findings)
    assert 0 < rejected < 5000


def test_the_limits_load_without_torch():
    code = "import sys, torch2tfl.targets.gpu.limits; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
