"""The steps that make a graph suit TFLite Micro, in order, and how its integer kernels differ from LiteRT's."""

import functools
from dataclasses import replace

from torch2tfl.ir import OPS, IntegerKernel, Op, Scale
from torch2tfl.ops import tfl
from torch2tfl.ops.kernel_speeds import FLOATS, INTEGERS, WIDE, Speeds
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.targets.kernel_table import takes
from torch2tfl.targets.micro import fitting, quantized, workarounds
from torch2tfl.targets.micro.limits import MICRO
from torch2tfl.targets.micro.scheduling import schedule
from torch2tfl.targets.target import Target
from torch2tfl.transforms.narrowing import narrowed
from torch2tfl.transforms.overflow import overflow_risks


def _integer_kernel(op: Op, declared: IntegerKernel) -> IntegerKernel:
    if op is tfl.relu6:  # it does not rescale
        return replace(declared, scale=Scale.PICKED)
    kernel = fitting.kernel_for(op)
    lacks_int16 = op in quantized.TABULATED or (kernel and not takes(kernel.dtypes, "int16", quantized=True))
    return replace(declared, int16=None) if lacks_int16 else declared


# The reference kernels take four times as long in float as in int8, and one instruction holds half as many int16.
_SPEEDS = Speeds(
    "a microcontroller",
    {FLOATS: 800, INTEGERS: 200, WIDE: 400},
    depthwise=(800, 400),
    element=(1500, 1500),
    conversion=1500,
    channels_at_once=1,
    varies=False,
    slow={},
)

TARGET = Target(
    (MICRO,),
    before_fitting=(functools.partial(narrowed, everywhere=True),),
    before_quantization=(fitting.RULES,),
    after_quantization=(quantized.RULES, workarounds.RULES),
    before_writing=(schedule,),
    lints=(overflow_risks,),
    kernels=QuantizedKernels(
        {op: _integer_kernel(op, op.integer) for op in OPS.values() if op.integer},
        hybrid=False,
        per_channel_dense=False,
        speeds=_SPEEDS,
    ),
    xnnpack=False,
    optimised_kernels=False,
    clients=False,
    in_place=False,
)
