"""The steps that make a graph suit the GPU, in order."""

from torch2tfl.ops.kernel_speeds import FLOATS, HALVES, Speeds
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.targets.float16.activation_overflow import overflows
from torch2tfl.targets.float16.masks import for_float16
from torch2tfl.targets.float16.norms import with_scaled_norms
from torch2tfl.targets.gpu import arithmetic, axis_workarounds, four_axes, indexing, layers, quantized
from torch2tfl.targets.gpu.branches import BOTH_WAYS
from torch2tfl.targets.gpu.fusion_barriers import with_barriers
from torch2tfl.targets.gpu.limits import ACCELERATOR, CLASSIC
from torch2tfl.targets.gpu.logic import in_floats, with_own_comparisons
from torch2tfl.targets.gpu.unrolling import UNROLLING
from torch2tfl.targets.target import Target
from torch2tfl.transforms import RuleSet
from torch2tfl.transforms.narrowing import narrowed
from torch2tfl.transforms.overflow import overflow_risks

# It computes in floats whatever the file holds, so integers would save no time.
_SPEEDS = Speeds("a GPU", {FLOATS: 15, HALVES: 15}, varies=False, slow={})

TARGET = Target(
    (ACCELERATOR, CLASSIC),
    before_fitting=(RuleSet(UNROLLING, BOTH_WAYS), narrowed),
    before_quantization=(
        with_scaled_norms,
        for_float16,
        layers.with_tied_tables_split,
        RuleSet(arithmetic.RULES, indexing.RULES, layers.RULES),
        in_floats,
        RuleSet(four_axes.RULES, axis_workarounds.RULES),
        with_barriers,
    ),
    after_quantization=(quantized.RULES,),
    before_writing=(with_own_comparisons,),
    lints=(overflow_risks, overflows),
    kernels=QuantizedKernels(blockwise=False, speeds=_SPEEDS),
    xnnpack=False,
)
