"""The steps that make a graph suit TensorFlow Lite 2.14, in order."""

from dataclasses import replace

from torch2tfl.ops.kernel_speeds import BLOCKWISE, CPU
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.targets.old import fitting
from torch2tfl.targets.old.empty_tensors import without_empty_operands
from torch2tfl.targets.old.limits import OLD
from torch2tfl.targets.old.quantized import with_old_kernels
from torch2tfl.targets.target import Target

# It has no blocks of 4-bit weights, and its XNNPACK takes no dynamic convolution.
_PRODUCTS = {kind: time for kind, time in CPU.products.items() if kind != BLOCKWISE}

TARGET = Target(
    (OLD,),
    before_quantization=(fitting.RULES, without_empty_operands),
    after_quantization=(with_old_kernels,),
    kernels=QuantizedKernels(speeds=replace(CPU, products=_PRODUCTS, dynamic_convolutions=False)),
    streams=False,
)
