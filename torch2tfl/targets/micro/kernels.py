"""The kernels that TFLite Micro has."""

import re
from dataclasses import dataclass

HIGHEST_RANK = 6  # its shapes hold no more, and a release build writes past their end
MOST_PARTS = 10  # of a concatenation
SOFTMAX_TOTAL = 512  # the int8 kernel aborts where a row's exponentials add up to this
_DTYPES = dict(zip("fqsiluwb", ("float32", "int8", "int16", "int32", "int64", "uint8", "uint32", "bool"), strict=True))


@dataclass(frozen=True)
class Kernel:
    """`options` and `record` are the bytes that each use keeps in the arena, on a 64-bit machine."""

    dtypes: tuple[str, ...]  # of the input at the position `data`; empty if it has none, or any will do
    options: int
    record: int
    rank: int
    data: int
    constants: tuple[int, ...]  # the positions of inputs that it reads as the file is loaded


def _kernels(
    names: str,
    dtypes: str,
    options: int = 0,
    record: int = 0,
    rank: int = HIGHEST_RANK,
    data: int = 0,
    constants: tuple[int, ...] = (),
) -> dict[str, Kernel]:
    kernel = Kernel(tuple(_DTYPES[letter] for letter in dtypes), options, record, rank, data, constants)
    return dict.fromkeys(names.split(), kernel)


KERNELS = {
    **_kernels("CONV_2D DEPTHWISE_CONV_2D", "fqs", 28, 72),
    **_kernels("TRANSPOSE_CONV", "fqs", 20, 80, data=2),
    **_kernels("FULLY_CONNECTED", "fqs", 16, 96),
    **_kernels("BATCH_MATMUL", "fqs", 4, 32, rank=5),
    **_kernels("AVERAGE_POOL_2D MAX_POOL_2D", "fqs", 40, 32),
    **_kernels("L2_POOL_2D", "f", 40),
    **_kernels("SVDF", "fq", 12, 52),
    **_kernels("UNIDIRECTIONAL_SEQUENCE_LSTM", "fqs", 16, 760),
    **_kernels("ADD SUB", "fqsi", 8, 60),
    **_kernels("MUL", "fqsi", 4, 36),
    **_kernels("DIV", "fqi", 4, 28),
    **_kernels("ADD_N", "fq", 0, 40),
    **_kernels("SQUARED_DIFFERENCE", "fqsi", 0, 112),
    **_kernels("MAXIMUM MINIMUM", "fqsil"),
    **_kernels("PRELU", "fqs", 0, 28, rank=4),
    **_kernels("CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD LOG NEG ROUND SIN SQRT SQUARE", "f"),
    **_kernels("HARD_SWISH", "fq", 0, 28),
    **_kernels("ABS RELU RSQRT", "fqs", 0, 28),
    **_kernels("LEAKY_RELU", "fqs", 4, 24),
    **_kernels("LOGISTIC RELU6 TANH", "fqs", 0, 16),
    **_kernels("ELU", "fq", 0, 256),
    **_kernels("SOFTMAX", "fqs", 4, 80),
    **_kernels("LOG_SOFTMAX", "fq", 0, 40),
    **_kernels("L2_NORMALIZATION", "fq", 4, 4, rank=4),
    **_kernels("EQUAL NOT_EQUAL", "fqilb", 0, 32),
    **_kernels("GREATER", "fqsil", 0, 32),
    **_kernels("GREATER_EQUAL LESS LESS_EQUAL", "fqil", 0, 32),
    **_kernels("LOGICAL_AND LOGICAL_NOT LOGICAL_OR", "b"),
    **_kernels("SELECT_V2", "fqs", 0, 1, data=1),
    **_kernels("MEAN SUM", "fqs", 4, 44),
    **_kernels("REDUCE_MAX REDUCE_MIN", "fq", 4, 44),
    **_kernels("REDUCE_ALL", "b", 4, 44),
    **_kernels("ARG_MAX ARG_MIN", "fq", 4),
    **_kernels("CUMSUM", "fq", 4, 36),
    **_kernels("CAST", "fqsiwb", 8),
    **_kernels("QUANTIZE", "fqsiu", 0, 32),
    **_kernels("DEQUANTIZE", "qsu", 0, 32),
    **_kernels("RESHAPE", "", 36, rank=64),
    **_kernels("SQUEEZE", "", 36),
    **_kernels("EXPAND_DIMS", "fqs", constants=(1,)),
    **_kernels("TRANSPOSE", "fqs", rank=5, constants=(1,)),
    **_kernels("SLICE", "fqsib", rank=5),
    **_kernels("STRIDED_SLICE", "fqsib", 24, 84, rank=4, constants=(1, 2, 3)),
    **_kernels("CONCATENATION", "fqsilb", 8, 72),
    **_kernels("PACK", "fqsil", 8),
    **_kernels("UNPACK", "fqsi", 8),
    **_kernels("SPLIT", "fqsi", 4, data=1, constants=(0,)),
    **_kernels("SPLIT_V", "fqsi", 4, constants=(2,)),
    **_kernels("PAD PADV2", "fqsi", 0, 56, rank=5, constants=(1,)),
    **_kernels("MIRROR_PAD", "fq", 4, 20),
    **_kernels("BROADCAST_TO", "", rank=5, constants=(1,)),
    **_kernels("BROADCAST_ARGS", "il"),
    **_kernels("REVERSE_V2", "fqsilub"),
    **_kernels("DEPTH_TO_SPACE SPACE_TO_DEPTH", "fq", 4, 20),
    **_kernels("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND", "fq", 0, 4, rank=4),
    **_kernels("RESIZE_BILINEAR", "fq", 4, constants=(1,)),
    **_kernels("RESIZE_NEAREST_NEIGHBOR", "fqs", 4, constants=(1,)),
    **_kernels("GATHER", "fq", 8, 28),
    **_kernels("GATHER_ND", "fq", 0, 28),
    **_kernels("EMBEDDING_LOOKUP", "fq", 0, 44, data=1),
    **_kernels("DYNAMIC_UPDATE_SLICE", "fqsi"),
    **_kernels("FILL", "fqi", data=1, constants=(0,)),
    **_kernels("ZEROS_LIKE", "fqil"),
    **_kernels("SHAPE", "", 4),
    **_kernels("CALL_ONCE IF WHILE", "", 8, 8, rank=64),
    **_kernels("VAR_HANDLE", "", 16, 4),
    **_kernels("ASSIGN_VARIABLE READ_VARIABLE", "", 0, 4, rank=64),
}
# Custom operators that come with it. Their memory depends on options that only their own kernels can read.
OWN_CUSTOM = re.compile("Signal[A-Z].*|CIRCULAR_BUFFER|TFLite_Detection_PostProcess|TFLM_DECODE|ethos-u")
_SPELLINGS = {"2D": "2D", "LSTM": "LSTM", "MATMUL": "MatMul", "CUMSUM": "CumSum", "PADV2": "PadV2"}


def registration(name: str) -> str:
    """The method of `MicroMutableOpResolver`."""
    return f"Add{''.join(_SPELLINGS.get(word, word.capitalize()) for word in name.split('_'))}()"
