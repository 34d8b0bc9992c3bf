"""--input and --dim against a model's parameters and own examples."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from support.model_files import folder  # noqa: F401
from torch2tfl import ConversionError
from torch2tfl.errors import WrongUsage
from torch2tfl.sources.arguments import parse_arguments
from torch2tfl.sources.inputs import apply_inputs
from torch2tfl.sources.source import Source


class Three(nn.Module):
    def forward(self, x, ids=None, mask=None):
        return x


class Variadic(nn.Module):
    def forward(self, *xs, **named):
        return xs


def given(*inputs, args=(), dims=(), model=None):
    source = Source(model or Three(), args)
    arguments = parse_arguments("timm:unused", inputs, dims)
    apply_inputs(source, arguments.inputs, arguments.dims)
    return source


def kinds(tensors):
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def test_names_bind_in_any_order_and_the_rest_by_position():
    assert kinds(given("ids=2:long", "3,4").args) == [((3, 4), torch.float32), ((2,), torch.int64)]
    source = given("mask=5:bool", "3")
    assert (kinds(source.args), kinds([source.kwargs["mask"]])) == ([((3,), torch.float32)], [((5,), torch.bool)])


def test_variadic_forward():
    source = given("1", "2", "extra=3", model=Variadic())
    assert ([len(x) for x in source.args], list(source.kwargs)) == ([1, 2], ["extra"])


def test_a_shape_keeps_the_examples_dtype_and_values():
    x, ids = torch.rand(2), torch.tensor([[7, 9]], dtype=torch.int32)
    source = given("ids=3,5", args=(x, ids, "text"))
    assert source.args[0] is x and source.args[2] == "text"
    assert kinds(source.args[1:2]) == [((3, 5), torch.int32)]
    assert source.args[1].unique().tolist() == [7, 9]


def test_invented_inputs_suit_the_model():
    assert given("50:long", model=nn.Embedding(5, 2)).args[0].unique().tolist() == [0, 1, 2, 3, 4]
    assert given("3", model=nn.Linear(3, 1).half()).args[0].dtype == torch.float16


def test_nested_examples():
    source = given("x_b_1=4", args=({"a": torch.ones(1), "b": [torch.ones(2), torch.ones(3)]},))
    assert [len(x) for x in (source.args[0]["a"], *source.args[0]["b"])] == [1, 2, 4]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["y=1"], "y is not an input.*x, ids, mask"),
        (["1"] * 4, "too many"),
        (["x=1", "x=2"], "twice"),
        (["ids=1"], "no example input for x"),
        (["100000,100000,100000"], "limit of 1 GiB"),
        (["200000000", "200000000"], "limit of 1 GiB"),
    ],
)
def test_bad_binding(inputs, message):
    with pytest.raises(WrongUsage, match=message):
        given(*inputs)


def test_named_sizes():
    source = given("batch,3,height,width", "batch,n", dims=["height=32:8..64", "width=..100"])
    assert [tuple(x.shape) for x in source.args] == [(1, 3, 32, 100), (1, 64)]
    x, ids = source.dynamic_shapes["x"], source.dynamic_shapes["ids"]
    assert x[0] is ids[0] and list(x) == [0, 2, 3]
    assert (x[2].__name__, x[2].min, x[2].max) == ("height", 8, 64)


def test_a_named_size_starts_from_the_models_example():
    assert given("n,m", args=(torch.ones(5, 7),)).args[0].shape == (5, 7)


VALUES = np.arange(6).reshape(2, 3)


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (VALUES.astype("float64"), torch.float32),
        (VALUES.astype(">f4"), torch.float32),
        (np.asfortranarray(VALUES.astype("float32")), torch.float32),
        (VALUES.astype(">i4"), torch.int32),
    ],
)
def test_npy(array, dtype):
    np.save("x.npy", array)
    (x,) = given("x.npy").args
    assert (x.tolist(), x.dtype, x.is_contiguous()) == (VALUES.tolist(), dtype, True)


def test_npz():
    np.savez_compressed("named.npz", ids=np.array([4]), x=np.array(1.5))
    np.savez("plain.npz", np.array(1.5), np.array([4]))
    for inputs in (["named.npz"], ["plain.npz"], ["ids=named.npz", "x=named.npz"]):
        assert [x.tolist() for x in given(*inputs).args] == [1.5, [4]]
    with pytest.raises(WrongUsage, match="no array mask, only ids, x"):
        given("mask=named.npz")


def test_a_cast_may_not_change_integers():
    np.save("x.npy", np.array([2**40]))
    with pytest.raises(WrongUsage, match="do not fit"):
        given("x.npy:int32")


def test_a_header_past_the_limit_is_refused_unread():
    with open("x.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    with pytest.raises(WrongUsage, match="limit"):
        given("x.npy")


@pytest.mark.parametrize("damage", ["objects", "truncated", "text"])
def test_bad_array_file(damage):
    path = Path("x.npy")
    np.save(path, np.array([{}]) if damage == "objects" else np.ones(100))
    path.write_bytes({"truncated": path.read_bytes()[:-9], "text": b"1,2,3"}.get(damage, path.read_bytes()))
    with pytest.raises(ConversionError, match=r"cannot read x\.npy"):
        given("x.npy")
