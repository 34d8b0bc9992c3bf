"""Every operator that claims an integer kernel, run on that kernel, with XNNPACK on and off."""

import pytest
import torch

import torch2tfl
from support.converting import RESOLVERS, Function, operators, runner, snr, tensor_types
from support.integer_kernels import CASES, CLAIMS, LAYERS, NEED_A_DYNAMIC_SIZE
from torch2tfl.ir import OPS
from torch2tfl.ops import tfl


@pytest.mark.parametrize(("name", "mode"), CLAIMS)
def test_integer_kernel(name, mode):
    function, shape = CASES[name]
    module = Function(function() if OPS[name].is_layer else function).eval()
    data = [torch.rand(shape) * 6 - 3 for _ in range(4)]
    content = bytes(
        torch2tfl.convert(
            module,
            data[0],
            dynamic_shapes=(({0: torch.export.Dim("n")},),) if name in NEED_A_DYNAMIC_SIZE else None,
            quantize=torch2tfl.Quantization(mode, integer_only=True),
            calibration=data,
            verify=False,
        )
    )
    kernel = next(key for key, code in vars(tfl.Code).items() if code == OPS[name].code)
    types = tensor_types(content)[operators(content).index(kernel)]
    assert ("INT8" if mode == "int8" else "INT16") in types and "FLOAT32" not in types
    with torch.no_grad():
        want = module(data[1])
    for label, resolver in RESOLVERS.items():
        (got,) = runner(content, resolver)(data[1])
        if want.is_floating_point():
            assert snr(got, want) > (30 if mode == "int8" else 40), label
        else:
            assert (got == want).float().mean() > 0.95, label


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("mode", ["fp16", "dynamic-int8", "dynamic-int4"])
@pytest.mark.parametrize("name", LAYERS)
def test_quantized_weights(name, mode, calibrated):
    make, shape = LAYERS[name]
    module, data = make().eval(), [torch.randn(shape) if shape else torch.randint(50, (2, 7)) for _ in range(8)]
    content = bytes(torch2tfl.convert(module, data[0], quantize=mode, calibration=data if calibrated else None))
    stored, least = {"fp16": ("FLOAT16", 60)}.get(mode, ("INT8", 35))
    if mode == "dynamic-int4" and name in ("dense", "rectified", "embedding"):
        stored, least = "INT4", 19
    assert any(stored in types for types in tensor_types(content))
    with torch.no_grad():
        for label, resolver in RESOLVERS.items():
            assert snr(runner(content, resolver)(data[1])[0], module(data[1])) > least, label
