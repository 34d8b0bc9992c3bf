"""What TFLite Micro refuses, and what it takes but computes wrongly."""

import itertools
from collections.abc import Iterator

import numpy as np

from torch2tfl.fileformat import metadata
from torch2tfl.fileformat.reader import File, Operator, Tensor
from torch2tfl.ir import Role
from torch2tfl.ops.roles import LAYERS, operand
from torch2tfl.results import Needs
from torch2tfl.targets.kernel_table import Kernel, findings, not_int32, objection, rank_check, untaken
from torch2tfl.targets.limits import Consequence, Finding, Runtime
from torch2tfl.targets.micro import faults
from torch2tfl.targets.micro.arena import arena_bytes
from torch2tfl.targets.micro.kernels import KERNELS, MOST_PARTS, OWN_CUSTOM, SOFTMAX_TOTAL, registration

_LAYERS = (*LAYERS, "BATCH_MATMUL")
_RESCALING = (
    *("ADD", "ADD_N", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "CUMSUM", "MEAN", "SUM", "ABS", "RSQRT", "PRELU"),
    *("RELU", "RELU6", "LEAKY_RELU", "ELU", "HARD_SWISH", "LOGISTIC", "TANH", "SOFTMAX", "LOG_SOFTMAX", *_LAYERS),
)
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_LARGEST = 2**31 - 1  # bytes: the planner counts in int
_ELSEWHERE = "Move this step out of the model, or compute it another way."
_IN_FLOAT = "Keep this layer float, with --layers PATTERN=float."
_UNCHECKED = "What follows from such a size is checked once it is static."
_RANK = rank_check("TFLite Micro's {name} takes at most {most} axes, and this has {rank}. Flatten some first.")
_INT64 = (
    "TFLite Micro does not compute in int64. A conversion for it narrows int64 to int32, "
    "unless a constant does not fit: keep the model's integers within 32 bits."
)


def rejections(file: File) -> Iterator[Finding]:
    yield from (dynamic := list(_dynamic_sizes(file)))
    if len(file.signatures) > 1:
        yield Finding(None, "TFLite Micro runs only a file's first signature. Convert each to a file of its own.")
    if "buffer_location" in file.metadata:
        yield Finding(None, "TFLite Micro does not read weights that are stored outside the flatbuffer.")
    if count := sum(map(_has_compressed_weights, file.operators())):
        yield Finding(
            None,
            f"TFLite Micro has no kernels for float activations with smaller weights, as the modes fp16, dynamic-int8 "
            f"and dynamic-int4 have them ({count} operator{'s' * (count != 1)}). Use int8, int16x8 or no quantization.",
        )
    operators = itertools.filterfalse(_has_compressed_weights, _apart_from_sizes(file) if dynamic else file.operators())
    yield from findings(operators, lambda one: objection(one, KERNELS, _absent, _dtype, _RANK, _obstacle, _fault))


def warnings(file: File) -> Iterator[Finding]:
    yield from faults.warnings(file)
    for operator in file.operators():
        x, y = operator.input(0), next(iter(operator.outputs), None)
        if operator.name == "SOFTMAX" and x and y and x.dtype == "int8" and x.shape:
            total = SOFTMAX_TOTAL if y.dtype == "int8" else 8 * SOFTMAX_TOTAL
            if x.shape[-1] >= total:
                yield Finding(operator, f"The int8 SOFTMAX fails on {total} or more nearly equal scores. {_IN_FLOAT}")


def needs(file: File) -> Needs | None:
    if any(operator.name == "CUSTOM" for operator in file.operators()):
        return None
    return Needs(arena_bytes(file), sorted({registration(operator.name) for operator in file.operators()}))


def _dynamic_sizes(file: File) -> Iterator[Finding]:
    """Other converters mark batch axes as dynamic unasked, and their files run at the sizes that they store."""
    if metadata.KEY not in file.metadata or not file.subgraphs:
        return
    if axes := [f"axis {axis} of {x.name}" for x in file.subgraphs[0].inputs for axis in sorted(x.dynamic)]:
        reason = f"TFLite Micro has no dynamic sizes, such as {axes[0]}."
        yield Finding(None, f"{reason} Convert without them, at the sizes of the device.\n{_UNCHECKED}")
        return
    for operator in file.operators():
        if any(y.dynamic for y in operator.outputs) and not any(x and x.dynamic for x in operator.inputs):
            reason = "The size of this result depends on the data, and TFLite Micro has no dynamic sizes."
            yield Finding(operator, f"{reason} Keep a fixed size, and mask with torch.where.\n{_UNCHECKED}")


def _apart_from_sizes(file: File) -> Iterator[Operator]:
    """The operators that a dynamic size does not reach. The others would only bury the cause."""
    reached: set[Tensor] = set()
    for operator in file.operators():
        if any(x and (x.dynamic or x in reached) for x in (*operator.inputs, *operator.outputs)):
            reached.update(operator.outputs)
        elif operator.subgraph == 0:
            yield operator


def _has_compressed_weights(operator: Operator) -> bool:
    first, second = operator.input(0), operator.input(1)
    if operator.name == "DEQUANTIZE":  # the kernel would use the first scale for all channels
        return bool(first and (first.dtype in ("float16", "int4") or _has_several_scales(first)))
    if operator.name == "EMBEDDING_LOOKUP":
        return bool(second and (second.dtype in ("float16", "int4") or _has_several_scales(second)))
    x = operand(operator) if operator.name in (*_LAYERS, "SVDF") else None
    return bool(x and second and x.dtype == "float32" and second.dtype != "float32")


def _absent(operator: Operator) -> str | None:
    if operator.name != "CUSTOM":
        return f"TFLite Micro has no {operator.name}. {_ELSEWHERE}"
    known = OWN_CUSTOM.fullmatch(operator.custom_code)
    return None if known else "TFLite Micro has no such custom operator. Register a kernel of your own."


def _dtype(operator: Operator, kernel: Kernel) -> str | None:
    x, wrong = operand(operator), [one.dtype for one in (untaken(operator, kernel), not_int32(operator, kernel)) if one]
    if not wrong or "int64" in wrong:
        return _INT64 if wrong else None
    return f"TFLite Micro's {operator.name} has no {wrong[0]} kernel. {_IN_FLOAT if x and x.quantized else _ELSEWHERE}"


def _obstacle(operator: Operator, kernel: Kernel) -> str | None:
    """Why the kernel would refuse, or crash."""
    name, x, tensors = operator.name, operand(operator), list(filter(None, (*operator.inputs, *operator.outputs)))
    if any(one and not one.constant for one in map(operator.input, kernel.constants)):
        return f"TFLite Micro's {name} needs its sizes and axes as constants. Compute them before the model runs."
    if any(tensor.dtype != "string" and tensor.nbytes > _LARGEST for tensor in tensors):
        return "TFLite Micro takes no tensor of 2 GB or more. Use smaller inputs."
    if any(tensor.sparse or tensor.external for tensor in tensors):
        return "TFLite Micro reads only dense weights that lie in the file. Convert with those."
    if name == "CONCATENATION" and len(operator.inputs) > MOST_PARTS:
        return f"TFLite Micro joins at most {MOST_PARTS} tensors at once. Join them in groups."
    if name == "QUANTIZE" and x and any(y.dtype == "uint8" and x.dtype != "int8" for y in operator.outputs):
        return "TFLite Micro makes uint8 only from int8. Use an int8 boundary."
    if name == "GATHER_ND" and (index := operator.input(1)) and index.shape[-1:] > (5,):
        return "TFLite Micro's GATHER_ND indexes at most 5 axes. Flatten some first."
    weights = operator.input(1)
    if name == "PRELU" and weights and weights.dtype == "int16":
        return f"TFLite Micro's 16-bit PRELU takes only 8-bit slopes. {_IN_FLOAT}"
    if name == "FULLY_CONNECTED" and weights and weights.dtype == "int4" and _has_several_scales(weights):
        return "TFLite Micro takes 4-bit dense weights only with a single scale. Use int8."
    return None


def _fault(operator: Operator, kernel: Kernel) -> str | None:
    """Why the kernel would give wrong numbers, without an error."""
    name, x = operator.name, operand(operator)
    if not x or not operator.outputs:
        return None
    y, activation = operator.outputs[0], operator.options.get("FusedActivationFunction", 0)
    bias = operand(operator, Role.BIAS)
    if name == "ADD" and x.dtype == "int32" and activation:
        return "TFLite Micro ignores an activation that is fused into an int32 ADD. Apply it separately."
    if name in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV") and x.dtype == "int16" and bias and bias.dtype == "int32":
        return f"TFLite Micro's 16-bit {name} reads its bias as int64, and this one is int32. Quantize with int64."
    if name == "RELU6" and x.quantized and not _encoded_alike(x, y):
        return f"TFLite Micro's RELU6 does not rescale, and this one's result has another scale. {_IN_FLOAT}"
    if name in _RESCALING and x.dtype in ("int8", "int16") and not x.quantized:
        return f"TFLite Micro's {name} reads {x.dtype} as quantized, and this has no scale. Cast it first."
    if name in _COMPARISONS and x.dtype == "int8" and not (x.scales.size and 0 < x.scales[0] < 1):
        return f"TFLite Micro's int8 {name} needs a scale below 1. Cast to int32 or float first."
    if name == "MEAN" and x.dtype == "float32" and (axes := operator.input(1)) and axes.shape[:1] > (4,):
        return "TFLite Micro's MEAN takes at most 4 axes. Flatten some first."
    if name == "FULLY_CONNECTED" and (weights := operator.input(1)) and weights.zero_points.any():
        return "TFLite Micro's FULLY_CONNECTED needs weights with a zero point of 0. Quantize them symmetrically."
    return None


def _has_several_scales(x: Tensor) -> bool:
    return x.blockwise or x.scales.size > 1


def _encoded_alike(x: Tensor, y: Tensor) -> bool:
    return np.array_equal(x.scales, y.scales) and np.array_equal(x.zero_points, y.zero_points)


MICRO = Runtime("micro", "TFLite Micro", Consequence.REFUSAL, rejections, warnings, needs)
