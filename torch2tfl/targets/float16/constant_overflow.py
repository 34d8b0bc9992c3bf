"""The constants of a file that overflow float16, which is what phones compute in."""

from collections.abc import Iterator

import numpy as np

from torch2tfl.fileformat.reader import File, Tensor
from torch2tfl.targets.gpu import operands
from torch2tfl.targets.gpu.operands import COMPARISONS, MOVES, SELECTS, given
from torch2tfl.targets.limits import Finding

LARGEST = 65504.0
ON_A_GPU = "Scale the numbers down, or have the app ask for float32."
ON_A_CPU = "Scale the numbers down, or leave out --fp16-arithmetic."
SLAB = 2**20  # elements
_BOUNDING = COMPARISONS | {"MAXIMUM", "MINIMUM"}  # as a bound, infinity does what any huge number does
_DROPPING = {"SOFTMAX", "MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "ARG_MAX", "TOPK_V2", "EXP", "LOGISTIC"}
_PASSING = MOVES | SELECTS | {"ADD", "SUB", "PADV2"}


def warnings(file: File, advice: str = ON_A_GPU) -> Iterator[Finding]:
    """A mask is harmless: it is only moved and added until something drops it."""
    exposed = {y for graph in file.subgraphs for y in graph.outputs}  # where infinity would show
    selected, found, overflows = set[Tensor](), [], operands.once_a_buffer(_overflows)
    for operator in reversed(list(operands.operators(file))):
        name, inputs = operator.name, given(operator)
        guarded = name == "MUL" and selected.issuperset(operator.outputs)  # its 0 * inf is never chosen
        selected.update(inputs if name in SELECTS else ())
        if name in _BOUNDING | _DROPPING or ((name in _PASSING or guarded) and exposed.isdisjoint(operator.outputs)):
            continue
        exposed.update(inputs)
        if any(map(overflows, inputs)):
            found.append(Finding(operator, f"A constant here exceeds {LARGEST:.0f}, the largest float16. {advice}"))
    return reversed(found)


def _overflows(x: Tensor) -> bool:
    if not x.constant or x.dtype != "float32":
        return False
    values = x.array().ravel()
    slabs = (np.abs(values[start : start + SLAB]) for start in range(0, len(values), SLAB))
    return any(((slab > LARGEST) & (slab < np.inf)).any() for slab in slabs)
