"""int8 sums at sizes that grow from call to call, in a process of their own, as XNNPACK's may corrupt the heap."""

import sys

import pytest
import torch
from torch.export import Dim

import torch2tfl
from support.converting import Function, snr
from support.made_files import read
from support.old_interpreter import old_interpreter
from torch2tfl import Quantization


@pytest.mark.parametrize("integer_only", [False, True])
@pytest.mark.parametrize("function", [lambda x: x.mean(3), lambda x: x.sum(3), lambda x: x.mean((1, 2))])
def test_they_are_right_at_a_growing_size(function, integer_only):
    inputs = [torch.randn(2, 4, length, 8) for length in (3, 5, 9, 40)]
    model = torch2tfl.convert(
        Function(function),
        (inputs[2],),
        quantize=Quantization("int8", integer_only=integer_only),
        calibration=inputs,
        dynamic_shapes=(({2: Dim("n")},),),
        verify=False,
    )
    results = old_interpreter(sys.executable, "ai_edge_litert")(bytes(model), [[x] for x in inputs], True)
    assert all(snr(torch.from_numpy(y), function(x)) > 20 for (y,), x in zip(results, inputs, strict=True))
    sums = [one for one in read(model).operators() if one.name in ("MEAN", "SUM")]
    assert {one.inputs[0].dtype for one in sums} == {"int16" if integer_only else "float32"}
