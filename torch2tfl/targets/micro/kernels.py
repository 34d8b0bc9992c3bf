"""The kernels that TFLite Micro has."""

import re

from torch2tfl.targets.kernel_table import UNLIMITED, Kernel, row, table

HIGHEST_RANK = 6  # its shapes hold no more, and a release build writes past their end
MOST_PARTS = 10  # of a concatenation
SOFTMAX_TOTAL = 512  # the int8 kernel aborts where a row's exponentials add up to this


# The arena's bytes are those of a 64-bit machine.
KERNELS = table(
    row("CONV_2D DEPTHWISE_CONV_2D", "fQS", arena=(28, 72)),
    row("TRANSPOSE_CONV", "fQS", arena=(20, 80)),
    row("FULLY_CONNECTED", "fQS", arena=(16, 96)),
    row("BATCH_MATMUL", "fQS", arena=(4, 32), rank=5),
    row("AVERAGE_POOL_2D MAX_POOL_2D", "fQS", arena=(40, 32)),
    row("L2_POOL_2D", "f", arena=(40, 0)),
    row("SVDF", "fQ", arena=(12, 52)),
    row("UNIDIRECTIONAL_SEQUENCE_LSTM", "fQS", arena=(16, 760)),
    row("ADD SUB", "fQSi", arena=(8, 60)),
    row("MUL", "fQSi", arena=(4, 36)),
    row("DIV", "fQi", arena=(4, 28)),
    row("ADD_N", "fQ", arena=(0, 40)),
    row("SQUARED_DIFFERENCE", "fQSi", arena=(0, 112)),
    row("MAXIMUM MINIMUM", "fQSil"),
    row("PRELU", "fQS", arena=(0, 28), rank=4),
    row("CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD LOG NEG ROUND SIN SQRT SQUARE", "f"),
    row("HARD_SWISH", "fQ", arena=(0, 28)),
    row("ABS RELU RSQRT", "fQS", arena=(0, 28)),
    row("LEAKY_RELU", "fQS", arena=(4, 24)),
    row("LOGISTIC RELU6 TANH", "fQS", arena=(0, 16)),
    row("ELU", "fQ", arena=(0, 256)),
    row("SOFTMAX", "fQS", arena=(4, 80)),
    row("LOG_SOFTMAX", "fQ", arena=(0, 40)),
    row("L2_NORMALIZATION", "fQ", arena=(4, 4), rank=4),
    row("EQUAL NOT_EQUAL", "fQilb", arena=(0, 32)),
    row("GREATER", "fQSil", arena=(0, 32)),
    row("GREATER_EQUAL LESS LESS_EQUAL", "fQil", arena=(0, 32)),
    row("LOGICAL_AND LOGICAL_NOT LOGICAL_OR", "b"),
    row("SELECT_V2", "fQS", arena=(0, 1)),
    row("MEAN SUM", "fQS", arena=(4, 44)),
    row("REDUCE_MAX REDUCE_MIN", "fQ", arena=(4, 44)),
    row("REDUCE_ALL", "b", arena=(4, 44)),
    row("ARG_MAX ARG_MIN", "fQ", arena=(4, 0)),
    row("CUMSUM", "fQ", arena=(4, 36)),
    row("CAST", "fQSiwb", arena=(8, 0)),
    row("QUANTIZE", "fQSiU", arena=(0, 32)),
    row("DEQUANTIZE", "QSU", arena=(0, 32)),
    row("RESHAPE", arena=(36, 0), rank=UNLIMITED),
    row("SQUEEZE", arena=(36, 0)),
    row("EXPAND_DIMS", "fQS", constants=(1,)),
    row("TRANSPOSE", "fQS", rank=5, constants=(1,)),
    row("SLICE", "fQSib", rank=5),
    row("STRIDED_SLICE", "fQSib", arena=(24, 84), rank=4, constants=(1, 2, 3)),
    row("CONCATENATION", "fQSilb", arena=(8, 72)),
    row("PACK", "fQSil", arena=(8, 0)),
    row("UNPACK", "fQSi", arena=(8, 0)),
    row("SPLIT", "fQSi", arena=(4, 0), constants=(0,)),
    row("SPLIT_V", "fQSi", arena=(4, 0), constants=(2,)),
    row("PAD PADV2", "fQSi", arena=(0, 56), rank=5, constants=(1,)),
    row("MIRROR_PAD", "fQ", arena=(4, 20)),
    row("BROADCAST_TO", rank=5, constants=(1,)),
    row("BROADCAST_ARGS", "il"),
    row("REVERSE_V2", "fQSilUb"),
    row("DEPTH_TO_SPACE SPACE_TO_DEPTH", "fQ", arena=(4, 20)),
    row("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND", "fQ", arena=(0, 4), rank=4),
    row("RESIZE_BILINEAR", "fQ", arena=(4, 0), constants=(1,)),
    row("RESIZE_NEAREST_NEIGHBOR", "fQS", arena=(4, 0), constants=(1,)),
    row("GATHER", "fQ", arena=(8, 28)),
    row("GATHER_ND", "fQ", arena=(0, 28)),
    row("EMBEDDING_LOOKUP", "fQ", arena=(0, 44)),
    row("DYNAMIC_UPDATE_SLICE", "fQSi"),
    row("FILL", "fQi", constants=(0,)),
    row("ZEROS_LIKE", "fQil"),
    row("SHAPE", arena=(4, 0)),
    row("CALL_ONCE IF WHILE", arena=(8, 8), rank=UNLIMITED),
    row("VAR_HANDLE", arena=(16, 4)),
    row("ASSIGN_VARIABLE READ_VARIABLE", arena=(0, 4), rank=UNLIMITED),
    row("CAST", results="fQSiw"),
    row("ARG_MAX ARG_MIN", results="i"),
    row("GATHER GATHER_ND PAD PADV2 STRIDED_SLICE TRANSPOSE MEAN SUM CUMSUM", int32=(1,)),
    default=Kernel(rank=HIGHEST_RANK),
)
# Custom operators that come with it. Their memory depends on options that only their own kernels can read.
OWN_CUSTOM = re.compile("Signal[A-Z].*|CIRCULAR_BUFFER|TFLite_Detection_PostProcess|TFLM_DECODE|ethos-u")
_SPELLINGS = {"2D": "2D", "LSTM": "LSTM", "MATMUL": "MatMul", "CUMSUM": "CumSum", "PADV2": "PadV2"}


def registration(name: str) -> str:
    """The method of `MicroMutableOpResolver`."""
    return f"Add{''.join(_SPELLINGS.get(word, word.capitalize()) for word in name.split('_'))}()"
