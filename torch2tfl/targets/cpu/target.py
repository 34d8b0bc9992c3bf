"""The steps that make a graph suit the builtin kernels, in order."""

import functools
import operator
from collections.abc import Sequence

from torch2tfl.targets.cpu import dynamic_sums
from torch2tfl.targets.cpu.fitting import fit
from torch2tfl.targets.cpu.in_place import without_overwrites
from torch2tfl.targets.cpu.limits import CPU
from torch2tfl.targets.cpu.nested_results import with_own_results
from torch2tfl.targets.cpu.untaken_ways import with_barriers
from torch2tfl.targets.target import Target


def around(others: Sequence[Target], integer_only: bool) -> Target:
    """The other targets' passes start from a graph that fits, and what they add is fitted in turn."""
    target = functools.reduce(operator.and_, others, Target((CPU,), before_quantization=(fit,) * bool(others)))
    sums = dynamic_sums.IN_INT16 if integer_only else dynamic_sums.IN_FLOAT
    return target & Target(
        before_quantization=(fit, with_own_results),
        after_quantization=(sums,),
        before_writing=(with_barriers, *[without_overwrites] * target.in_place),
    )
