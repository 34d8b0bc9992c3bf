"""What LiteRT's accelerator, ML Drift, takes: from its source, and held against the real one by the tests."""

from collections.abc import Iterator

from torch2tfl.fileformat.reader import File, Operator, Tensor
from torch2tfl.ir import Role
from torch2tfl.ops.roles import LAYERS, operand
from torch2tfl.targets.gpu import operands
from torch2tfl.targets.gpu.operands import BINARY, PADS, SELECTS, UNARY, data_of, given, is_fixed, size
from torch2tfl.targets.kernel_table import UNLIMITED, Kernel, findings, objection, row, table, takes, version_check
from torch2tfl.targets.limits import Finding

WRONG_DTYPE = "It does not take {} in this operator. Compute in float instead."
MISSING = "It has no {}. Move this step out of the model, or let it run on the CPU."
_FLOATS, _NUMBERS, _ANY = "fhQU", "fhQUSi", "fhQUSivwgb"
KERNELS = table(
    row(UNARY | BINARY, _FLOATS, version=2),
    row(
        operands.REDUCTIONS | {"BATCH_MATMUL", "DEPTH_TO_SPACE", "HARD_SWISH", "SPLIT", "SPLIT_V", "UNPACK"},
        _FLOATS,
        version=UNLIMITED,
    ),
    row("STABLEHLO_CBRT", _FLOATS),
    row(PADS, _FLOATS, version=5),
    row(SELECTS | {"CUMSUM", "ONE_HOT", "PRELU", "RESHAPE", "TOPK_V2"}, _FLOATS, version=1),
    row("AVERAGE_POOL_2D MAX_POOL_2D QUANTIZE SPACE_TO_DEPTH STRIDED_SLICE", _FLOATS, version=2),
    row("DEQUANTIZE FLOOR_DIV GELU RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR TRANSPOSE_CONV", _FLOATS, version=3),
    row("LSTM MAXIMUM MINIMUM SOFTMAX", _FLOATS, version=4),
    row("ADD CONCATENATION CONV_2D DEPTHWISE_CONV_2D", _FLOATS, version=6),
    row("FULLY_CONNECTED", _FLOATS, version=14),
    row("ABS", version=5),
    row("MUL SLICE", version=8),
    row("TRANSPOSE", version=9),
    row("ABS ADD DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL NEG REDUCE_MAX REDUCE_MIN REDUCE_PROD", _NUMBERS),
    row("RIGHT_SHIFT SIGN SUB SUM TILE ARG_MAX ONE_HOT EMBEDDING_LOOKUP", _NUMBERS),
    row("STABLEHLO_CLAMP STABLEHLO_REMAINDER STABLEHLO_SHIFT_LEFT", _NUMBERS),
    row("BITCAST CAST CONCATENATION DYNAMIC_UPDATE_SLICE GATHER PACK PAD RESHAPE REVERSE_V2 SLICE", _ANY),
    row("STRIDED_SLICE TRANSPOSE STABLEHLO_COMPOSITE LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY", _ANY),
    row(SELECTS | operands.COMPARISONS, _ANY),
)
_ODML = operands.names("cache_update group_norm rms_norm runtime_bmm scaled_dot_product_attention")
_COMPOSITES = [f"odml.{name}".encode() for name in _ODML]
_MANY_TENSORS = BINARY | SELECTS | LAYERS | {"BATCH_MATMUL", "CONCATENATION", "DYNAMIC_UPDATE_SLICE", "GATHER", "PACK"}
_MANY_TENSORS |= {"LSTM", "STABLEHLO_CLAMP", "STABLEHLO_COMPOSITE", "STABLEHLO_REMAINDER"}
_VERSION = version_check("It takes this operator up to version {most}. Try another dtype or quantization.")
_STATE = "It has no variables. Pass the state in and out as arguments."
_WHY_MISSING = dict.fromkeys(("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"), _STATE) | {
    "WHILE": "It has no loops. Only those with a constant, modest number of steps can be unrolled.",
    "IF": "It has no branches, and both ways can be computed only where they give the same shapes, with no loop "
    "and no size that depends on the data. Make them so, or decide outside the model.",
    "SHAPE": "It cannot compute with sizes. Make them static.",
    "RANGE": "It cannot compute with sizes. Make them static.",
}


def rejections(file: File) -> Iterator[Finding]:
    return findings(operands.operators(file), rejection)


def rejection(operator: Operator) -> str | None:
    if operator.name == "STABLEHLO_COMPOSITE" and operator.options.get("Name") not in _COMPOSITES:
        return absent(operator)
    return objection(operator, KERNELS, absent, common_limits, _dtypes, _particular)


def absent(operator: Operator) -> str:
    return _WHY_MISSING.get(operator.name, MISSING.format(operator.label))


def common_limits(operator: Operator, kernel: Kernel) -> str | None:
    """The limits that the classic delegate has too."""
    name = operator.name
    if not operands.is_complete(operator):
        return absent(operator)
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
    if reason := _VERSION(operator, kernel):
        return reason
    bias = operand(operator, Role.BIAS)
    if name in LAYERS and (is_fixed(data_of(operator)) or len(tensors) > 2 or (bias and not is_fixed(bias))):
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


def _steps_back(strides: Tensor) -> bool:
    return strides.constant and bool((strides.array() <= 0).any())


def _dtypes(operator: Operator, kernel: Kernel) -> str | None:
    """The row's dtypes hold for every tensor that is computed."""
    tensors = [x for x in (*given(operator), operator.outputs[0]) if not is_fixed(x)]
    wrong = next((x.dtype for x in tensors if not takes(kernel.dtypes, x.dtype)), None)
    return wrong and WRONG_DTYPE.format(wrong)


def _particular(operator: Operator, kernel: Kernel) -> str | None:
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
