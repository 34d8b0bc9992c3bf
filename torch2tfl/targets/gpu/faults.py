"""Operators that the accelerator takes, and then computes wrongly with no error. The rewrites avoid each of them."""

import math
from collections.abc import Iterator

import numpy as np
from tflite import ActivationFunctionType as Activation

from torch2tfl.fileformat.reader import File, Operator, Tensor
from torch2tfl.ops.roles import LAYERS
from torch2tfl.targets.float16.constant_overflow import LARGEST
from torch2tfl.targets.gpu import accelerator, operands
from torch2tfl.targets.gpu.operands import BINARY, MOVES, SELECTS, data_of, given, is_fixed, number, size
from torch2tfl.targets.limits import Finding

LANES = 4  # channels are stored, and padded, in fours
TEXTURE = 8192  # the side that every WebGPU device allows
WIDEST = TEXTURE * LANES
FEW_ROWS = 8  # up to these, a linear layer keeps its weights in a buffer and not in a texture
SPOILERS = ("DIV", "FLOOR_MOD", "LOG", "POW", "RSQRT")  # they make infinity or NaN of the zeros in unused lanes
_SLOTS = ("", "B", "BC", "BWC", "BHWC")  # what the axes of a tensor stand for, by their number
_PRODUCTS = (LAYERS - {"DEPTHWISE_CONV_2D"}) | {"BATCH_MATMUL"}
_TOTALS = ("SUM", "MEAN", "REDUCE_PROD")
_WINDOWS = ("AVERAGE_POOL_2D", "MAX_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D")
_FUSED, _RECTIFIERS = "FusedActivationFunction", ("RELU", "RELU6", Activation.RELU, Activation.RELU6)
_UNFUSED = (None, Activation.NONE)
_MASK_CARRIERS = MOVES | SELECTS | {"ADD", "SUB", "MUL", "DIV", "MINIMUM", "PADV2"}


def assumed_crop(length: int, window: int, stride: int) -> int:
    """What TRANSPOSE_CONV drops before an axis for "SAME". It goes by the input's length, not by the result's."""
    return max(window - 1 - (length - 1) % stride, 0) // 2


def is_printable(value: float) -> bool:
    """A padding value is written into the kernel's source with six decimals."""
    return math.isfinite(value) and math.isclose(round(value, 6), value, rel_tol=1e-5)


def survives_float32(value: float) -> bool:
    return float(np.float32(value)) == value


def warnings(file: File) -> Iterator[Finding]:
    spoilt, masked = set[Tensor](), set[Tensor]()
    complete = list(filter(operands.is_complete, operands.operators(file)))
    makers, readers = {operator.outputs[0]: operator for operator in complete}, operands.readers(file)
    outputs = {y for graph in file.subgraphs for y in graph.outputs}
    is_mask = operands.once_a_buffer(_starts_with_minus_infinity)
    for operator in complete:
        name, inputs, result = operator.name, given(operator), operator.outputs[0]
        alike = [x for x in inputs if x.shape[-1:] == result.shape[-1:] and _last(x) % LANES]
        spoils = name in SPOILERS and inputs[0 if name == "POW" else -1] in alike
        if spoils or (name not in _PRODUCTS and not spoilt.isdisjoint(alike)):
            spoilt.add(result)
        if name in _MASK_CARRIERS and any(x in masked or is_mask(x) for x in inputs):
            masked.add(result)
        if accelerator.rejection(operator):
            continue
        across = name in operands.REDUCTIONS and _reduces_channels(operator)
        if (name in _PRODUCTS or (across and name in _TOTALS)) and data_of(operator) in spoilt:
            yield Finding(operator, f"It gives NaN here, as a quotient's channels are no multiple of {LANES}.")
        elif across and name == "REDUCE_MAX" and inputs[0] in masked:
            yield Finding(operator, "It is wrong beside -inf along the last axis. Mask with a finite number.")
        elif name == "SOFTMAX" and inputs[0] in masked:
            yield Finding(operator, "It gives NaN for a row that starts with -inf. Mask with a finite number.")
        elif name in ("PAD", "PADV2") and len(readers[result]) == 1 and _merges(operator, readers[result][0]):
            if result in outputs or _is_harmed(operator, readers[result][0], makers.get(inputs[0])):
                yield Finding(operator, "It merges this padding into the next operator, and loses its value there.")
        elif len(readers[result]) == 1 and _is_lost(operator, readers[result][0], result in outputs):
            yield Finding(operator, "It merges this operator with the next, and loses an output or channels.")
        elif reason := _elementwise(operator) or _layer(operator) or _along_an_axis(operator):
            yield Finding(operator, reason)


def _is_lost(first: Operator, second: Operator, is_output: bool) -> bool:
    """A constant factor or term for each channel goes into the weights of the layer before or after it."""
    layer, affine = (first, second) if first.name in LAYERS else (second, first)
    if layer.name not in LAYERS or affine.name not in ("ADD", "MUL") or first.options.get(_FUSED) not in _UNFUSED:
        return False
    if not (operands.is_complete(layer) and operands.is_complete(affine)):
        return False
    x, fixed = sorted(given(affine)[:2], key=is_fixed)
    if not is_fixed(fixed) or size(fixed) != _last(fixed) or (layer is second and layer.name != "CONV_2D"):
        return False
    grouped = layer is second and affine.name == "MUL" and _last(given(layer)[1]) < _last(fixed)
    return is_output or grouped or _last(x) < _last(fixed)


def _merges(pad: Operator, reader: Operator) -> bool:
    axes = [old != new for old, new in zip(data_of(pad).shape, pad.outputs[0].shape, strict=False)]
    if reader.name == "ADD":
        return axes == [False, False, False, True] and not any(map(is_fixed, given(reader)))
    return reader.name in _WINDOWS and axes[::3] == [False, False]


def _is_harmed(pad: Operator, reader: Operator, maker: Operator | None) -> bool:
    value = (len(given(pad)) > 2 and number(given(pad)[2])) or 0
    if reader.name == "MAX_POOL_2D":
        rectifier = maker and (maker.name if maker.name.startswith("RELU") else maker.options.get(_FUSED))
        return value > (0 if rectifier in _RECTIFIERS else -LARGEST)
    broadcasts = reader.name == "ADD" and len({x.shape for x in given(reader)}) > 1
    return bool(value) or broadcasts or reader.name == "AVERAGE_POOL_2D"


def _reduces_channels(operator: Operator) -> bool:
    x, axes = given(operator)[:2]
    return x.ndim > 1 and axes.constant and bool(np.isin(axes.array(), (-1, x.ndim - 1)).any())


def _last(x: Tensor) -> int:
    return x.shape[-1] if x.shape else 1


def _starts_with_minus_infinity(x: Tensor) -> bool:
    usable = x.constant and x.dtype in ("float32", "float16") and size(x) and not x.sparse
    return bool(usable and np.isneginf(x.array().reshape(-1, _last(x))[:, 0]).any())


def _elementwise(operator: Operator) -> str | None:
    name, inputs, result = operator.name, given(operator), operator.outputs[0]
    if name == "LEAKY_RELU" and not 0 <= operator.options.get("Alpha", 0) <= 1:
        return "It is wrong for a slope outside 0 to 1."
    if name not in BINARY or is_fixed(inputs[0]) == is_fixed(inputs[1]):
        return None
    x, fixed = sorted(inputs[:2], key=is_fixed)
    own = _SLOTS[fixed.ndim if fixed.dtype in ("int32", "bool") else 4]
    if _misplaced(x, _SLOTS[x.ndim], result) or _misplaced(fixed, own, result):
        return "It lines a constant up with the wrong axes. Give both operands four axes."
    if fixed.ndim == 4 and fixed.shape[0] > 1 and x.shape[:1] == (1,):
        return "It does not broadcast along the first axis to match a constant."
    if (value := number(fixed)) is None:
        return None
    if fixed.dtype == "int32" and not survives_float32(value):
        return "It rounds this integer constant to float32."
    if name == "POW" and (fixed is inputs[0] or (value % 2 == 1 and value != 3)):
        return "It is wrong for a constant base, and drops the sign of an odd power."
    return None


def _misplaced(x: Tensor, slots: str, result: Tensor) -> bool:
    axes = zip(x.shape[::-1], slots[::-1], _SLOTS[result.ndim][::-1], strict=False)
    return any(length > 1 and own != wanted for length, own, wanted in axes)


def _layer(operator: Operator) -> str | None:
    name, inputs, result = operator.name, given(operator), operator.outputs[0]
    if name not in (*LAYERS, "BATCH_MATMUL") or inputs[1].ndim < 2:
        return None
    x, weights, options = data_of(operator), inputs[1], operator.options
    if name == "BATCH_MATMUL":
        if is_fixed(weights) and weights.ndim == 2:
            if options.get("AdjX") or options.get("AdjY"):
                return "It ignores that an operand of this product is to be transposed."
        elif math.prod(x.shape[:-2]) != size(result) // max(math.prod(result.shape[-2:]), 1) or (
            math.prod(x.shape[:-2]) != math.prod(weights.shape[:-2])
        ):
            return "It does not broadcast the batch of a product. Expand both sides first."
        taps, depth = math.prod(weights.shape[:-2]), weights.shape[-1 if options.get("AdjY") else -2]
    else:
        taps, depth = math.prod(weights.shape[1:-1]), weights.shape[-1]
    if name == "FULLY_CONNECTED" and (x.ndim == 1 or (len(inputs) > 2 and not is_fixed(weights))):
        return "It is wrong for an input with one axis, and loses the bias beside weights that are no constant."
    groups = _last(x) // depth if name == "CONV_2D" and depth else 1
    if groups > 1 and (depth % LANES or _last(result) // groups % LANES or not is_fixed(weights)):
        return f"It is wrong for groups without constant weights and multiples of {LANES} channels."
    if name == "DEPTHWISE_CONV_2D" and taps == 1 and 1 < _last(x) < _last(result):
        return "It reads the wrong channels where filters of one tap share one. Repeat the channels first."
    pointwise = name == "CONV_2D" and weights.quantized and taps == 1
    if pointwise and (groups > 1 or x.shape[:3] != result.shape[:3]):
        return "It ignores the groups and the stride of a quantized filter of one tap."
    if name == "TRANSPOSE_CONV" and not options.get("Padding") and _crops_wrongly(operator):
        return "It shifts the result of this transposed convolution."
    buffered = name == "FULLY_CONNECTED" and size(result) <= FEW_ROWS * _last(result) and not result.dynamic
    rows = 0 if name == "DEPTHWISE_CONV_2D" else taps * -(-depth // LANES)
    if not buffered and (_last(result) > WIDEST or rows > TEXTURE):
        return f"It gives zeros where weights exceed a texture: over {WIDEST} results, or terms in each. Split them."
    return None


def _crops_wrongly(operator: Operator) -> bool:
    strides = (max(operator.options.get(name, 1), 1) for name in ("StrideH", "StrideW"))
    shapes = (x.shape[1:3] for x in (data_of(operator), given(operator)[1], operator.outputs[0]))
    return any(
        assumed_crop(length, window, stride) != max((length - 1) * stride + window - result, 0) // 2
        for length, window, result, stride in zip(*shapes, strides, strict=False)
    )


def _along_an_axis(operator: Operator) -> str | None:
    name, inputs, result = operator.name, given(operator), operator.outputs[0]
    x = inputs[0]
    axis = number(inputs[1]) if len(inputs) > 1 else None
    slot = _SLOTS[x.ndim][int(axis) % x.ndim] if axis is not None and math.isfinite(axis) and x.ndim else ""
    ragged = _last(x) % LANES and x.ndim > 1
    if size(x) > 1 and (name, x.ndim) in (("SOFTMAX", 1), ("DYNAMIC_UPDATE_SLICE", 2)):
        return "It takes the first axis for a batch. Give the tensor four axes."
    if name == "CUMSUM" and slot == "B" and x.shape[0] > 1:
        return "It does not add up along the first axis."
    if ragged and (name == "TOPK_V2" or (name in ("ARG_MAX", "REVERSE_V2") and slot == "C" and _last(x) > 1)):
        return f"It is wrong along a last axis whose length is no multiple of {LANES}."
    if name in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH") and x.shape[:1] != (1,):
        return "It gives zeros for a batch of several images."
    if name in operands.PADS:
        value = number(inputs[2]) if len(inputs) > 2 else None
        if result.shape[:1] != (1,) and (x.ndim == 3 or x.shape[:1] == (1,)):
            return "It is wrong where it pads the first axis, or a batch with three axes."
        if x.dtype in ("int32", "bool") or not is_printable(value or 0):
            return "It pads only floats rightly, and only with a finite value of at most six decimals."
    return None
