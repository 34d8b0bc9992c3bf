"""What XNNPACK gets wrong in a file that permits float16 arithmetic."""

from collections.abc import Iterator

from torch2tfl.fileformat.reader import File, Operator
from torch2tfl.ops.roles import LAYERS
from torch2tfl.targets.float16 import constant_overflow
from torch2tfl.targets.limits import Consequence, Finding, Runtime

_WITH_STATE = (
    "In float16, XNNPACK can corrupt the state of a file that has dynamically quantized layers. "
    "Use the mode fp16, or leave out --fp16-arithmetic."
)
_UNLOADABLE = (
    "In float16, XNNPACK cannot load a product with a float constant, or with its left side transposed. "
    "Leave out --fp16-arithmetic."
)


def _rejections(file: File) -> Iterator[Finding]:
    expansions = (one for one in file.operators() if one.name == "DEQUANTIZE" and (x := one.input(0)) and x.constant)
    expanded = {y for one in expansions for y in one.outputs}
    for operator in (one for one in file.operators() if one.name == "BATCH_MATMUL"):
        floats = [x for x in operator.inputs if x and x.dtype == "float32"]
        if any(x.constant or x in expanded or operator.options.get("AdjX") for x in floats):
            yield Finding(operator, _UNLOADABLE)
    if any(operator.name == "VAR_HANDLE" for operator in file.operators()):
        yield from (Finding(operator, _WITH_STATE) for operator in file.operators() if _is_dynamic(operator))


def _is_dynamic(operator: Operator) -> bool:
    x, weights = operator.input(2 if operator.name == "TRANSPOSE_CONV" else 0), operator.input(1)
    return bool(operator.name in LAYERS and x and weights and weights.quantized and not x.quantized)


FLOAT16 = Runtime(
    "fp16-arithmetic",
    "XNNPACK in float16",
    Consequence.REFUSAL,
    _rejections,
    lambda file: constant_overflow.warnings(file, constant_overflow.ON_A_CPU),
)
