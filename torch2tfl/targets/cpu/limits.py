"""What the builtin kernels take, as the operators declare it."""

from collections.abc import Iterator

from torch2tfl.fileformat.reader import File, Operator
from torch2tfl.fileformat.schema import operator_name
from torch2tfl.ir import OPS
from torch2tfl.ops.roles import DECLARED
from torch2tfl.targets.kernel_table import Kernel, findings, letters, objection, rank_check, row, table, untaken
from torch2tfl.targets.limits import Consequence, Finding, Runtime

_DECLARED = sorted((op for op in OPS.values() if op.code is not None), key=lambda op: op.max_rank)
KERNELS = table(*(row([operator_name(op.code or 0)], letters(op.dtypes), rank=op.max_rank) for op in _DECLARED))
_RANK = rank_check("TFLite's {name} takes at most {most} axes, and this has {rank}. Flatten some of them first.")


def _dtype(operator: Operator, kernel: Kernel) -> str | None:
    """Quantized and float16 tensors stand only where the quantizer or a target found a kernel for them."""
    x = untaken(operator, kernel)
    if not x or x.quantized or x.dtype in ("float16", "resource"):
        return None
    taken = " or ".join(sorted(DECLARED[operator.name].dtypes))
    return f"TFLite's {operator.name} does not take {x.dtype}. Cast to {taken}."


def _rejections(file: File) -> Iterator[Finding]:
    return findings(file.operators(), lambda operator: objection(operator, KERNELS, lambda _: None, _dtype, _RANK))


CPU = Runtime("cpu", "LiteRT", Consequence.UNCONVERTIBLE, _rejections)
