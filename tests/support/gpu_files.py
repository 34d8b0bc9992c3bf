"""Files for the GPU's tests: converted with the target or without, or written operator by operator."""

import tempfile
import warnings

import torch
from torch.utils._pytree import tree_leaves

import torch2tfl
from support import accelerator
from support.converting import Function, assert_same
from support.made_files import read
from torch2tfl.ir import Builder, Graph, Interpreter, Value
from torch2tfl.serialize import NamedGraph, write
from torch2tfl.targets.gpu.limits import ACCELERATOR


def module_of(function):
    return (function if isinstance(function, torch.nn.Module) else Function(function)).eval()


def convert(function, *args, target="gpu", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch2tfl.convert(module_of(function), args, target=target, verify=False, **options)


def answer(function, *args):
    with torch.no_grad():
        return tree_leaves(function(*(x.clone() for x in args)))


def assert_close(got, want, tolerance=1e-3, label=""):
    got = [torch.as_tensor(x) for x in got]
    assert_same(
        [x.long() if y.dtype == torch.int64 else x for x, y in zip(got, want, strict=True)], want, tolerance, label
    )


def assert_whole(function, *args, tolerance=1e-3, **options):
    """The file is right on the CPU and on the accelerator, which takes all of it, as the rules say."""
    model, want = convert(function, *args, **options), answer(module_of(function), *args)
    assert_close(tree_leaves(model(*args)), want, tolerance, "CPU")
    file, outcome = read(model), accelerator.run(bytes(model), args)
    assert outcome.whole, outcome.log
    assert_close(outcome.outputs, want, tolerance, "GPU")
    assert not [*ACCELERATOR.rejections(file), *ACCELERATOR.warnings(file)]
    return file


def written(function, *args):
    """The file of exactly the operators that the function calls, and what it should give."""
    inputs = [Value(x.shape, x.dtype) for x in args]
    with Builder() as builder:
        outputs = tree_leaves(function(*inputs))
    graph = Graph(inputs, builder.nodes, outputs)
    names = [[f"{side}{i}" for i in range(len(values))] for side, values in (("x", inputs), ("y", outputs))]
    with tempfile.TemporaryFile() as file:
        write(file, {"serving_default": NamedGraph(graph, *names)}, {})
        file.seek(0)
        return file.read(), Interpreter(graph)(args)
