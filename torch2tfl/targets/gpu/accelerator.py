"""What LiteRT's accelerator, ML Drift, takes: from its source, and held against the real one by the tests."""

from collections.abc import Iterator

from torch2tfl.reader import File, Operator, Tensor
from torch2tfl.targets.gpu import operands
from torch2tfl.targets.gpu.operands import (
    BINARY,
    COMPARISONS,
    LAYERS,
    PADS,
    REDUCTIONS,
    SELECTS,
    UNARY,
    data_of,
    given,
    is_fixed,
    names,
    size,
)
from torch2tfl.targets.limits import Finding

ANY_VERSION = 99
MISSING = "It has no {}. Move this step out of the model, or let it run on the CPU."
VERSIONS = (
    dict.fromkeys(UNARY | BINARY, 2)
    | dict.fromkeys(REDUCTIONS, ANY_VERSION)
    | dict.fromkeys(PADS, 5)
    | dict.fromkeys(SELECTS | {"CUMSUM", "ONE_HOT", "PRELU", "RESHAPE", "TOPK_V2"}, 1)
    | dict.fromkeys(names("AVERAGE_POOL_2D MAX_POOL_2D QUANTIZE SPACE_TO_DEPTH STRIDED_SLICE"), 2)
    | dict.fromkeys(names("DEQUANTIZE FLOOR_DIV GELU RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR TRANSPOSE_CONV"), 3)
    | {"MAXIMUM": 4, "MINIMUM": 4, "SOFTMAX": 4, "ABS": 5, "ADD": 6, "MUL": 8, "SLICE": 8, "TRANSPOSE": 9}
    | {"CONCATENATION": 6, "CONV_2D": 6, "DEPTHWISE_CONV_2D": 6, "FULLY_CONNECTED": 14, "LSTM": 4}
    | dict.fromkeys(names("ARG_MAX BATCH_MATMUL BITCAST CAST DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE"), ANY_VERSION)
    | dict.fromkeys(names("EMBEDDING_LOOKUP GATHER HARD_SWISH PACK REVERSE_V2 SPLIT SPLIT_V TILE UNPACK"), ANY_VERSION)
    | dict.fromkeys(("STABLEHLO_CBRT", "STABLEHLO_CLAMP", "STABLEHLO_REMAINDER"), ANY_VERSION)
)
_COMPOSITES = [
    f"odml.{name}".encode()
    for name in names("cache_update group_norm rms_norm runtime_bmm scaled_dot_product_attention")
]
_ON_ANY_DTYPE = SELECTS | names("BITCAST CAST CONCATENATION DYNAMIC_UPDATE_SLICE GATHER PACK PAD")
_ON_ANY_DTYPE |= names("RESHAPE REVERSE_V2 SLICE STRIDED_SLICE TRANSPOSE STABLEHLO_COMPOSITE")
_ON_INTEGERS = names("ABS ADD DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL NEG REDUCE_MAX REDUCE_MIN")
_ON_INTEGERS |= names("REDUCE_PROD RIGHT_SHIFT SIGN SUB SUM TILE ARG_MAX ONE_HOT EMBEDDING_LOOKUP")
_ON_INTEGERS |= {"STABLEHLO_CLAMP", "STABLEHLO_REMAINDER", "STABLEHLO_SHIFT_LEFT"}
_ON_TRUTHS = frozenset({"LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR", "REDUCE_ALL", "REDUCE_ANY"})
_MANY_TENSORS = BINARY | SELECTS | LAYERS | {"BATCH_MATMUL", "CONCATENATION", "DYNAMIC_UPDATE_SLICE", "GATHER", "PACK"}
_MANY_TENSORS |= {"LSTM", "STABLEHLO_CLAMP", "STABLEHLO_COMPOSITE", "STABLEHLO_REMAINDER"}
_STATE = "It has no variables. Pass the state in and out as arguments."
_WHY_MISSING = dict.fromkeys(("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"), _STATE) | {
    "WHILE": "It has no loops. Only those with a constant, modest number of steps can be unrolled.",
    "IF": "It has no branches. Compute both, and choose with torch.where.",
    "SHAPE": "It cannot compute with sizes. Make them static.",
    "RANGE": "It cannot compute with sizes. Make them static.",
}


def rejections(file: File) -> Iterator[Finding]:
    return (Finding(operator, reason) for operator in operands.operators(file) if (reason := rejection(operator)))


def rejection(operator: Operator) -> str | None:
    composite = operator.name == "STABLEHLO_COMPOSITE" and operator.options.get("Name") in _COMPOSITES
    versions = {operator.name: ANY_VERSION} if composite else VERSIONS
    return common_rejection(operator, versions) or _dtypes(operator) or _particular(operator)


def common_rejection(operator: Operator, versions: dict[str, int]) -> str | None:
    """The limits that the classic delegate has too."""
    name = operator.name
    if name not in versions or not operands.is_complete(operator):
        return _WHY_MISSING.get(name, MISSING.format(operator.label))
    inputs, result = given(operator), operator.outputs[0]
    tensors = [x for x in inputs if not is_fixed(x)]
    if any(x.ndim > 4 for x in (*inputs, *operator.outputs)):
        return "It takes at most four axes. If this is an input or output of the model, merge some of its axes."
    if any(x.dtype == "int64" for x in (*tensors, *operator.outputs)):
        return "It has no int64. Use int32, and keep the numbers below 2**31."
    if any(x.dtype == "int16" and x.quantized for x in (*inputs, *operator.outputs)):
        return "It has no 16-bit quantization. Use fp16 or int8."
    if any(not size(x) for x in (*tensors, *operator.outputs)):
        return "It has no empty tensors."
    if not tensors and name not in ("DEQUANTIZE", "CONCATENATION", *SELECTS):
        return "It takes no operator on constants alone. If the model returns a constant, leave that out."
    if name not in _MANY_TENSORS and name != "DEQUANTIZE" and tensors != [data_of(operator)]:
        return "It needs this operator's sizes, positions and other parameters to be constant."
    if operator.version > versions[name]:
        return f"It takes this operator up to version {versions[name]}. Try another dtype or quantization."
    if name in LAYERS and (is_fixed(data_of(operator)) or len(tensors) > 2 or _has_varying_bias(operator)):
        return "It needs a layer's bias to be constant, and its input not to be."
    if name in PADS and inputs[1].shape not in ((3, 2), (4, 2)):
        return "It pads only tensors of three or four axes."
    if name == "MIRROR_PAD" and operator.options.get("Mode"):
        return "It has reflected padding, but not symmetric."
    if name == "GATHER" and (inputs[1].ndim != 1 or inputs[1].dtype != "int32"):
        return "It gathers only by int32 indices with one axis."
    if name in SELECTS and any(x.shape not in (result.shape, (), (1,)) for x in inputs[1:]):
        return "It needs each branch to have the result's shape, or to be one number."
    if name == "SOFTMAX" and operator.options.get("Beta") != 1:
        return "It needs a beta of 1."
    masks = ("EllipsisMask", "NewAxisMask", "ShrinkAxisMask")
    if name == "STRIDED_SLICE" and (any(map(operator.options.get, masks)) or _steps_back(inputs[-1])):
        return "It slices only forwards, and without adding or dropping axes."
    return None


def _has_varying_bias(operator: Operator) -> bool:
    return not all(map(is_fixed, given(operator)[3 if operator.name == "TRANSPOSE_CONV" else 2 :]))


def _steps_back(strides: Tensor) -> bool:
    return strides.constant and bool((strides.array() <= 0).any())


def _dtypes(operator: Operator) -> str | None:
    name, taken = operator.name, {"float32", "float16", "int8", "uint8"}
    if name in _ON_ANY_DTYPE | COMPARISONS | _ON_TRUTHS:
        taken |= {"bool", "int16", "int32", "uint16", "uint32", "bfloat16"}
    elif name in _ON_INTEGERS:
        taken |= {"int16", "int32"}
    tensors = [x for x in (*given(operator), operator.outputs[0]) if not is_fixed(x)]
    wrong = next((x.dtype for x in tensors if x.dtype not in taken), None)
    return wrong and f"It does not take {wrong} in this operator. Compute in float instead."


def _particular(operator: Operator) -> str | None:
    name, inputs, result = operator.name, given(operator), operator.outputs[0]
    first, second = inputs[0], inputs[min(1, len(inputs) - 1)]
    if any(x.blockwise for x in inputs):
        return "Blockwise int4 weights crash it. Use dynamic-int8 or fp16."
    tensors = [x for x in inputs if not is_fixed(x)]
    if name in (BINARY | SELECTS | {"BATCH_MATMUL"}) - {"ADD", "MUL"} and len(set(tensors)) < len(tensors):
        return "It cannot read one tensor twice here."
    if name in BINARY and len(tensors) == 2 and first.ndim != second.ndim and not (first.ndim and second.ndim):
        return "It cannot broadcast a computed tensor without axes."
    if name in SELECTS and _misplaces_condition(first, result):
        return "It needs the condition to have as many axes as the result."
    if name == "BATCH_MATMUL" and is_fixed(first):
        return "It takes a constant only as the right side of a product."
    if name == "GATHER" and first.dtype != result.dtype:
        return "It cannot gather from float16 weights that are widened first."
    if name == "EMBEDDING_LOOKUP" and second.dtype == "float16":
        return "It cannot look up float16 weights."
    if name == "DEQUANTIZE" and (not 2 <= first.ndim <= 4 if is_fixed(first) else first.scales.size != 1):
        return "It dequantizes only constants of two to four axes, and tensors with one scale."
    if name == "DYNAMIC_UPDATE_SLICE" and is_fixed(inputs[2]):
        return "It needs the position of an update not to be constant."
    if name == "DEPTHWISE_CONV_2D" and not is_fixed(second) and first.shape[-1:] != result.shape[-1:]:
        return "It needs constant filters where several read one channel."
    if name == "PRELU" and second.shape[-3:] != first.shape[-3:] and (size(second),) != first.shape[-1:]:
        return "It needs a slope for each channel, or for each element."
    if name == "TRANSPOSE" and first.ndim < 2:
        return "It transposes only tensors of two to four axes."
    return None


def _misplaces_condition(condition: Tensor, result: Tensor) -> bool:
    return condition.ndim < min(result.ndim, 4) and condition.shape[:1] > (1,) and result.shape[0] == 1
