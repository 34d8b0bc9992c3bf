"""The builtin kernels of tflite-runtime 2.14.0, as found by running files of one operator in it."""

import re
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def _by_operator(groups: dict[T, str]) -> dict[str, T]:
    return {name: fact for fact, names in groups.items() for name in names.split()}


# Every operator that it has, by its newest version.
VERSIONS = _by_operator(
    {
        1: """ADD_N ASSIGN_VARIABLE ATAN2 BITCAST BITWISE_XOR BROADCAST_ARGS BUCKETIZE CALL_ONCE CEIL COMPLEX_ABS
            CONV_3D CONV_3D_TRANSPOSE COS CUMSUM DENSIFY DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP_SPARSE EXPAND_DIMS
            FLOOR HARD_SWISH HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_LOOKUP HASHTABLE_SIZE IF IMAG
            L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LSH_PROJECTION MATRIX_DIAG
            MATRIX_SET_DIAG MULTINOMIAL NEG NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 ONE_HOT POW PRELU
            RANDOM_STANDARD_NORMAL RANDOM_UNIFORM RANK READ_VARIABLE REAL REDUCE_ALL REDUCE_ANY RELU_0_TO_1
            RELU_N1_TO_1 RESHAPE REVERSE_SEQUENCE RFFT2D RIGHT_SHIFT ROUND SCATTER_ND SEGMENT_SUM SHAPE SIN SKIP_GRAM
            SQRT SQUARE UNIQUE UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM
            VAR_HANDLE WHILE ZEROS_LIKE""",
        2: """DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD GELU GREATER L2_NORMALIZATION LEAKY_RELU LESS_EQUAL
            LOG_SOFTMAX RANGE REDUCE_PROD RSQRT SELECT_V2 SIGN SPACE_TO_DEPTH SPLIT_V SQUARED_DIFFERENCE SQUEEZE SUM
            WHERE""",
        3: """ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN BROADCAST_TO
            EMBEDDING_LOOKUP FLOOR_DIV GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD NOT_EQUAL QUANTIZE
            REDUCE_MAX REDUCE_MIN RELU RELU6 REVERSE_V2 RNN SOFTMAX SPARSE_TO_DENSE TANH TILE TOPK_V2
            UNIDIRECTIONAL_SEQUENCE_RNN""",
        4: """BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION EQUAL FILL GATHER_ND LSTM MAXIMUM MINIMUM PACK PAD PADV2
            RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SELECT SPACE_TO_BATCH_ND SPLIT SVDF TRANSPOSE_CONV
            UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK""",
        5: "ABS ADD CAST DEQUANTIZE SUB",
        6: "GATHER SLICE TRANSPOSE",
        7: "CONV_2D DEPTHWISE_CONV_2D MUL",
        8: "STRIDED_SLICE",
        10: "FULLY_CONNECTED",
    }
)
CUSTOM = ("AudioSpectrogram", "Mfcc", "NumericVerify", "TFLite_Detection_PostProcess")

# A small q, u or s stands for integers that have a scale. With a capital, they need none.
LETTERS = {"float32": "f", "float16": "h", "int32": "i", "int64": "l", "bool": "b"}
LETTERS |= {"int8": "q", "uint8": "u", "int16": "s"}
DTYPES = _by_operator(
    {
        "b": "LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY",
        "f": "ATAN2 CEIL COS FLOOR LOG ROUND SIN SQRT SQUARE",
        "fq": "ELU RSQRT",
        "fqs": "EXP",
        "fqu": "GELU HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX PRELU RELU_0_TO_1 RELU_N1_TO_1",
        "fqus": "LEAKY_RELU LOGISTIC RELU RELU6 SOFTMAX TANH",
        "fQS": "BATCH_MATMUL",
        "fQU": "EMBEDDING_LOOKUP",
        "fQUS": "AVERAGE_POOL_2D MAX_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
        "fi": """ADD_N POW SEGMENT_SUM SIGN UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD
            UNSORTED_SEGMENT_SUM""",
        "fiq": "SQUARED_DIFFERENCE",
        "fiu": "DIV",
        "fiqS": "ABS",
        "fiQS": "FLOOR_DIV",
        "fiQUS": "SPLIT",
        "fibQU": "ARG_MAX ARG_MIN",
        "fibQUS": "UNPACK",
        "fil": "CUMSUM NEG ZEROS_LIKE",
        "filqu": "GREATER LESS_EQUAL",
        "filqus": "SUB SUM",
        "filquS": "ADD GREATER_EQUAL LESS MUL",
        "filQS": "FLOOR_MOD REDUCE_PROD",
        "filQU": "DEPTH_TO_SPACE SPACE_TO_DEPTH",
        "filQUS": "GATHER_ND MAXIMUM MEAN MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN SPLIT_V TOPK_V2",
        "filbqu": "NOT_EQUAL",
        "filbquS": "EQUAL",
        "filbQ": "DYNAMIC_UPDATE_SLICE",
        "filbQU": "SCATTER_ND TILE WHERE",
        "filbQUS": "CONCATENATION GATHER REVERSE_V2 SELECT SELECT_V2 SLICE STRIDED_SLICE TRANSPOSE",
        "fhilbQS": "FILL",
        "iQUS": "BITWISE_XOR RIGHT_SHIFT",
    }
)
DATA = _by_operator({1: "EMBEDDING_LOOKUP FILL SCATTER_ND SELECT SELECT_V2 SPLIT"})  # the input meant, if not the first
INT32_OPERAND = _by_operator({0: "SCATTER_ND", 1: "STRIDED_SLICE TRANSPOSE", 2: "DYNAMIC_UPDATE_SLICE"})

RANKS = _by_operator({4: "L2_NORMALIZATION", 5: "BATCH_MATMUL PAD PADV2 SLICE STRIDED_SLICE", 6: "TRANSPOSE"})
# Above these, inputs of different shapes abort the process.
BROADCAST_RANKS = _by_operator(
    {
        4: """BITWISE_XOR EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR MUL
            NOT_EQUAL POW PRELU RIGHT_SHIFT SQUARED_DIFFERENCE""",
        5: "DIV MAXIMUM MINIMUM SELECT_V2 SUB",
        6: "ADD",
    }
)
INT16_SOFTMAX_RANK, INT8_SQUARED_DIFFERENCE_RANK = 4, 6

# These have a second kernel, for any rank, if each input is repeated along at most one run of axes.
_BY_RUNS = {
    "ADD": ("float32", "int8", "uint8"),
    "MUL": ("float32", "int8", "uint8"),
    "SUB": ("int16",),
    "MAXIMUM": ("int8",),
    "MINIMUM": ("int8",),
    "PRELU": ("float32",),
}


def broadcasts_by_runs(name: str, dtype: str, ones: Sequence[Sequence[bool]]) -> bool:
    """`ones` says, for both inputs and each axis of the result, whether the input's length is 1."""
    marks = {(False, False): "=", (True, False): "a", (False, True): "b", (True, True): ""}
    pattern = "".join(marks[pair] for pair in zip(ones[0], ones[1], strict=True))
    return dtype in _BY_RUNS.get(name, ()) and bool(re.fullmatch("=*(a+=*b*|b+=*a*)?=*", pattern))
