"""What TensorFlow Lite 2.14 cannot load, aborts on, or computes wrongly without a word."""

from collections.abc import Iterator
from dataclasses import replace

from tflite import Padding

from torch2tfl.fileformat.reader import File, Operator, Tensor
from torch2tfl.ops.roles import LAYERS, operand
from torch2tfl.targets import kernel_table
from torch2tfl.targets.kernel_table import Kernel, findings, not_int32, objection, rank_check, takes, untaken
from torch2tfl.targets.limits import Consequence, Finding, Runtime
from torch2tfl.targets.old import kernels

_WEIGHTS = LAYERS | {"BATCH_MATMUL", "EMBEDDING_LOOKUP"}
_AGAIN = "Convert the model with --min-runtime 2.14."
_VERSION = kernel_table.version_check("2.14 has {name} up to version {most}, and this is version {version}. " + _AGAIN)
_RANK = rank_check("2.14's {name} takes at most {most} axes, and this has {rank}. Flatten some of them first.")
_RESIZING = "With XNNPACK, 2.14 may fail to resize an input after a call, if a loop or branch has a dynamic size."
_TRIED = "fhilbQUS"  # the dtypes that the table speaks of


def _rejections(file: File) -> Iterator[Finding]:
    checks = _weights, _dtype, _operands, _delegated, _rank, _VERSION
    return findings(file.operators(), lambda operator: objection(operator, kernels.KERNELS, _absent, *checks))


def _warnings(file: File) -> Iterator[Finding]:
    for operator in file.operators():
        if operator.name in ("IF", "WHILE") and any(x and x.dynamic for x in operator.inputs):
            yield Finding(operator, f"{_RESIZING} Make an interpreter for each size.")


def _absent(operator: Operator) -> str | None:
    if operator.custom_code in kernels.CUSTOM:
        return None
    if operator.name == "CUSTOM":
        return "This is no builtin operator: the app must register a kernel for it."
    return f"2.14 has no {operator.name}. Compute this step another way, or outside the model."


def _weights(operator: Operator, kernel: Kernel) -> str | None:
    name, x, weights = operator.name, operand(operator), operator.input(1)
    if name not in _WEIGHTS or not (x and weights and operator.outputs):
        return None
    hybrid, by_channel = operator.outputs[0].dtype == "float32" and weights.quantized, weights.scales.size > 1
    has_int4 = not by_channel if name == "FULLY_CONNECTED" else "CONV_2D" in name and not hybrid
    if weights.blockwise or weights.dtype == "int2" or (weights.dtype == "int4" and not has_int4):
        return "2.14 has no kernel for these 4-bit weights. Quantize with dynamic-int8 or int8 instead."
    if name == "BATCH_MATMUL" and (x.dtype, weights.dtype) == ("int16", "int8"):
        return "2.14 cannot multiply int16 by int8 in BATCH_MATMUL. Quantize with int8 instead."
    if name == "FULLY_CONNECTED" and x.dtype == "int16" and by_channel and operator.outputs[0].ndim != 2:
        return f"2.14 computes an int16 FULLY_CONNECTED wrongly unless its result has two axes. {_AGAIN}"
    if hybrid and name == "DEPTHWISE_CONV_2D" and not by_channel and weights.shape[-1:] != (1,):
        return f"2.14's {name} of floats reads a scale for each channel, and these weights have only one. {_AGAIN}"
    if not hybrid or name == "DEPTHWISE_CONV_2D":
        return None
    if name == "TRANSPOSE_CONV" or (name == "CONV_2D" and not by_channel and x.shape[3:] != weights.shape[3:]):
        return f"2.14 has no kernel for this {name} of floats with 8-bit weights. {_AGAIN}"
    if by_channel and name != "CONV_2D":
        return f"2.14 computes {name} wrongly from weights with a scale for each channel, if floats result. {_AGAIN}"
    return None


def _dtype(operator: Operator, kernel: Kernel) -> str | None:
    name, x = operator.name, operand(operator)
    if x and name == "QUANTIZE" and x.dtype in ("int8", "uint8") and any(y.dtype == "int16" for y in operator.outputs):
        return f"2.14 cannot QUANTIZE from {x.dtype} to int16. {_AGAIN}"
    if not (x := untaken(operator, kernel)) or not takes(_TRIED, x.dtype):
        return None
    if x.quantized:
        return f"2.14 has no {x.dtype} kernel for {name}. Leave this layer in float, or do without integer-only."
    return f"2.14's {name} does not take {x.dtype}. Cast to float32 or int32 first."


def _operands(operator: Operator, kernel: Kernel) -> str | None:
    name = operator.name
    if not_int32(operator, kernel):
        return f"2.14's {name} takes its positions only as int32. {_AGAIN}"
    if name == "REVERSE_V2" and (axes := operator.input(1)) and any(size > 1 for size in axes.shape):
        return f"2.14's REVERSE_V2 ignores all axes but the first. {_AGAIN}"
    if name == "TOPK_V2" and any(y.dtype == "int64" for y in operator.outputs[1:]):
        return f"2.14's TOPK_V2 returns garbage for int64 indices. {_AGAIN}"
    return None


def _delegated(operator: Operator, kernel: Kernel) -> str | None:
    """What XNNPACK, which is on by default, takes and gets wrong."""
    x, y = operator.input(0), operator.input(1)
    if not (x and y):
        return None
    if operator.name.endswith("CONV_2D") and operator.options.get("Padding") == Padding.SAME:
        hybrid = x.dtype == "float32" and y.quantized
        if x.dtype != "int16" and not hybrid and _ends_early(operator, x, y):
            return f"In 2.14, XNNPACK pads this {operator.name} wrongly, as its stride exceeds its window. {_AGAIN}"
    if operator.name == "PRELU" and x.dtype == "float32" and set(y.shape) == {1} and x.shape[-1:] != (1,):
        return f"In 2.14, XNNPACK's PRELU returns garbage if one slope serves all channels. {_AGAIN}"
    return None


def _ends_early(operator: Operator, x: Tensor, filter: Tensor) -> bool:
    """Whether the last window stops short of the image's edge. A window of one pixel takes another path."""
    for axis, letter in ((1, "H"), (2, "W")) if x.ndim == filter.ndim == 4 and filter.shape[1:3] != (1, 1) else ():
        step, gap = (max(operator.options.get(key, 1), 1) for key in (f"Stride{letter}", f"Dilation{letter}Factor"))
        left = step if axis in x.dynamic else (x.shape[axis] - 1) % step + 1
        if (filter.shape[axis] - 1) * gap + 1 < left:
            return True
    return False


def _rank(operator: Operator, kernel: Kernel) -> str | None:
    name, inputs = operator.name, list(filter(None, operator.inputs))
    rank = max((x.ndim for x in inputs), default=0)
    if name == "SOFTMAX" and any(x.dtype == "int16" for x in inputs):
        kernel = replace(kernel, rank=kernels.INT16_SOFTMAX_RANK)
    if reason := _RANK(operator, kernel):
        return reason
    limit = kernel.broadcast_rank
    if name == "SQUARED_DIFFERENCE" and any(x.dtype == "int8" for x in inputs):
        limit = kernels.INT8_SQUARED_DIFFERENCE_RANK
    if rank <= limit or len({x.shape for x in inputs}) == 1:
        return None
    ones = [[True] * (rank - x.ndim) + [n == 1 and a not in x.dynamic for a, n in enumerate(x.shape)] for x in inputs]
    if len(inputs) == 2 and kernels.broadcasts_by_runs(name, inputs[0].dtype, ones):
        return None
    return f"2.14 aborts when {name} broadcasts over more than {limit} axes. Flatten some of them first."


OLD = Runtime("cpu-2.14", "TensorFlow Lite 2.14", Consequence.REFUSAL, _rejections, _warnings)
