"""What the classic GPU delegate takes, as its source reads. No test here can run it."""

from collections.abc import Iterator, Mapping, Sequence

from torch2tfl.fileformat.reader import File, Operator, Tensor
from torch2tfl.targets.gpu import accelerator, operands
from torch2tfl.targets.gpu.operands import BINARY, COMPARISONS, PADS, SELECTS, UNARY, given, is_fixed, names
from torch2tfl.targets.kernel_table import Kernel, findings, objection, row, table, takes
from torch2tfl.targets.limits import Finding

_ABSENT = names("ARG_MAX ATAN2 BITCAST CEIL DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP LOGICAL_NOT LOGICAL_OR")
_ABSENT |= names("REDUCE_ALL REDUCE_ANY REVERSE_V2 RIGHT_SHIFT ROUND TOPK_V2")
KERNELS = table(
    row((UNARY | BINARY | PADS | {"CONCATENATION", "SLICE", "SOFTMAX"}) - {"HARD_SWISH"}, version=2),
    row("GATHER", version=1),
    row("MUL", version=3),
    row("STRIDED_SLICE TRANSPOSE", version=4),
    row("FULLY_CONNECTED", version=9),
    row(accelerator.KERNELS, "fhQU", results="fhQU"),
    row(SELECTS | {"LOGICAL_AND"}, "fhQUb"),
    row("GATHER ONE_HOT", "fhQUi"),
    row(COMPARISONS | {"LOGICAL_AND"}, results=None),
    base=accelerator.KERNELS,
)
KERNELS = {name: one for name, one in KERNELS.items() if name not in _ABSENT and not name.startswith("STABLEHLO")}
FATAL = "The whole delegate then fails."
_FLOATS = ("float32", "float16")
_CASTS = {("bool", "float32"), ("bool", "float16"), ("float32", "bool"), ("float16", "bool")}
_CASTS |= {(source, result) for source in ("float32", "int32") for result in ("float32", "int32")}


def rejections(file: File) -> Iterator[Finding]:
    readers, made = operands.readers(file), {y for operator in file.operators() for y in operator.outputs}
    checks = accelerator.common_limits, _dtypes, _fatal, _particular, lambda one, _: _logic(one, readers, made)
    return findings(operands.operators(file), lambda one: objection(one, KERNELS, accelerator.absent, *checks))


def _dtypes(operator: Operator, kernel: Kernel) -> str | None:
    inputs, result = [x.dtype for x in given(operator) if not is_fixed(x)], operator.outputs[0].dtype
    if operator.name == "CAST":
        return None if (inputs[0], result) in _CASTS else f"It cannot cast {inputs[0]} to {result}."
    wrong = [x for x in inputs if not takes(kernel.dtypes, x)] + [result] * (not takes(kernel.results, result))
    return accelerator.WRONG_DTYPE.format(wrong[0]) if wrong else None


def _fatal(operator: Operator, kernel: Kernel) -> str | None:
    """It claims these operators and then cannot build them, and so it takes nothing of the file."""
    name, inputs = operator.name, given(operator)
    first, second = inputs[0], inputs[min(1, len(inputs) - 1)]
    if any(not x.ndim and not is_fixed(x) for x in (*inputs, *operator.outputs)):
        return f"It has no tensors without axes. {FATAL} Give a single number the shape [1]."
    if name == "GATHER" and is_fixed(first):
        return f"It cannot gather from a constant. {FATAL} Look the embeddings up in the app, and pass them in."
    if name == "BATCH_MATMUL" and (is_fixed(first) or (is_fixed(second) and second.ndim != 2)):
        return f"It takes a constant only as the right side of a product, and with two axes. {FATAL}"
    if name in SELECTS and is_fixed(first):
        return f"It cannot select by a constant condition. {FATAL}"
    return None


def _logic(operator: Operator, readers: Mapping[Tensor, Sequence[Operator]], made: set[Tensor]) -> str | None:
    name, first, after = operator.name, given(operator)[0], readers[operator.outputs[0]]
    if name in (*COMPARISONS, "LOGICAL_AND") and not (len(after) == 1 and _gives_floats(after[0])):
        return "It needs a comparison to have one reader, which selects floats or casts to float."
    if name == "CAST" and first.dtype == "bool" and not (first in made and len(readers[first]) == len(after) == 1):
        return "It casts from bool only between two operators. Pass and return masks as floats."
    return None


def _particular(operator: Operator, kernel: Kernel) -> str | None:
    name, inputs = operator.name, given(operator)
    first, second = inputs[0], inputs[min(1, len(inputs) - 1)]
    if name in SELECTS and any(x.ndim == 2 and not is_fixed(x) for x in inputs[1:]):
        return "It cannot select between computed tensors of two axes."
    if name == "PADV2" and first.dtype not in _FLOATS:
        return "It reads the value of a padding only as a float. Keep this step float, with --layers PATTERN=float."
    if name == "CUMSUM" and first.dtype not in _FLOATS:
        return accelerator.WRONG_DTYPE.format(first.dtype)
    if name == "ADD_N" and len(inputs) != 2:
        return "It adds only two tensors at once."
    if name in ("ADD", "MUL") and not _broadcasts(*sorted((first.shape, second.shape), key=len)):
        return "It needs both operands to have the same number of axes."
    if name in BINARY - {"ADD", "MUL"} and first is second:
        return "It cannot read one tensor twice here."
    if name in ("SLICE", "STRIDED_SLICE") and first.ndim < 3:
        return "It slices only tensors of three or four axes."
    if name == "BATCH_MATMUL" and (operator.options.get("AdjX") or operator.options.get("AdjY")):
        return "It ignores that an operand of this product is to be transposed."
    return None


def _gives_floats(reader: Operator) -> bool:
    return reader.name in (*SELECTS, "CAST") and all(y.dtype in _FLOATS for y in reader.outputs)


def _broadcasts(short: tuple[int, ...], long: tuple[int, ...]) -> bool:
    if len(short) <= 1 or len(short) == len(long):
        return True
    return len(long) == 4 and ((long[0] == 1 and (len(short) == 3 or short == (1, 1))) or short == long[::3])
