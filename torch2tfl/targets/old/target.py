"""The steps that make a graph suit TensorFlow Lite 2.14, in order."""

from torch2tfl.targets.old import fitting
from torch2tfl.targets.old.empty_tensors import without_empty_operands
from torch2tfl.targets.old.limits import OLD
from torch2tfl.targets.old.quantized import with_old_kernels
from torch2tfl.targets.target import Target

TARGET = Target(
    (OLD,), before_quantization=(fitting.RULES, without_empty_operands), after_quantization=(with_old_kernels,)
)
