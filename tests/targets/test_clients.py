"""Files in `CompiledModel`, and the notices about what the client libraries cannot do."""

import sys
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves
from torchvision.ops import nms

import torch2tfl
from support import fork_server
from support.converting import Function, assert_same
from torch2tfl import Quantization

X = torch.tensor([1.0, -2, 3, 4, -5, 6, 7, -8])
BOXES = torch.arange(8.0)[:, None] * 3 + torch.tensor([0, 0, 2, 2])


def converted(function, *args, **options):
    """The file, and its notices about clients."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        model = torch2tfl.convert(Function(function).eval(), args, verify=False, **options)
    notices = [str(one.message) for one in seen]
    return bytes(model), [text for text in notices if "CompiledModel" in text or "Swift" in text]


def compiled(content, *args):
    outputs, _ = fork_server.call(sys.executable, "compiled_model", content, [x.numpy() for x in args])
    return list(map(torch.from_numpy, outputs))


def best_with_a_count(x):
    scores = torch.where(x > 0, x, 0).topk(6).values
    return scores, (scores > 0).sum()


WHOLE = {
    "layers": (nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)), torch.randn(1, 3, 4, 4)),
    "token ids": (nn.Embedding(9, 4), torch.tensor([[3, 8, 0]])),
    "a mask": (lambda x: x > 0, X),
    "a size from the data that stays inside": (lambda x: x[x > 0].sum(0, keepdim=True), X),
    "the way out": (best_with_a_count, X),
}


@pytest.mark.parametrize("name", WHOLE)
def test_compiled_model_gives_the_answer_and_there_is_no_notice(name):
    function, x = WHOLE[name]
    content, notices = converted(function, x)
    assert_same(compiled(content, x), [y.detach() for y in tree_leaves(function(x))])
    assert not notices


@pytest.mark.parametrize("function", [torch.tanh, lambda x: torch.cat([x, x]) + torch.arange(2 * x.shape[0])])
def test_a_size_that_follows_the_input_s_is_no_obstacle(function):
    content, notices = converted(function, X[:4], dynamic_shapes=(({0: Dim("n")},),))
    assert_same(compiled(content, X), [function(X)])
    assert not notices


@pytest.mark.parametrize("function", [lambda x: x[x > 0], torch.nonzero, lambda x: BOXES[nms(BOXES, x, 0.5)]])
def test_lost_rows_get_a_notice(function):
    content, (notice,) = converted(function, X)
    assert "output depends on the data" in notice and "Interpreter" in notice
    try:
        rows = len(compiled(content, X)[0])
    except fork_server.Failed:
        rows = 0
    assert rows < len(function(X))


@pytest.mark.parametrize(
    ("mode", "boundary", "target", "client"),
    [
        ("int8", "float32", "cpu", None),
        ("int8", "int8", "cpu", "Swift"),
        ("int8", "uint8", "gpu", "Kotlin"),
        ("int16x8", "int16", "cpu", "Kotlin"),
        ("int8", "int8", "micro", None),
    ],
)
def test_a_dtype_that_a_client_lacks_gets_a_notice(mode, boundary, target, client):
    _, notices = converted(
        torch.tanh, X, quantize=Quantization(mode, boundary=boundary), calibration=[X], target=target
    )
    assert [client in notice and boundary in notice for notice in notices] == [True] * bool(client)
