"""The steps for a file that permits the CPU to compute in float16."""

import functools

from torch2tfl.targets.float16 import workarounds
from torch2tfl.targets.float16.activation_overflow import overflows
from torch2tfl.targets.float16.constant_overflow import ON_A_CPU
from torch2tfl.targets.float16.limits import FLOAT16
from torch2tfl.targets.float16.masks import for_float16
from torch2tfl.targets.float16.norms import with_scaled_norms
from torch2tfl.targets.float16.whole_numbers import inexact_integers
from torch2tfl.targets.target import Target

BESIDE_THE_GPU = Target((FLOAT16,))  # whose own steps protect the graph already
TARGET = BESIDE_THE_GPU & Target(
    before_quantization=(functools.partial(with_scaled_norms, flushes=True), for_float16),
    after_quantization=(workarounds.RULES,),
    lints=(functools.partial(overflows, advice=ON_A_CPU), inexact_integers),
)
