"""The builtin kernels of tflite-runtime 2.14.0, as found by running files of one operator in it."""

import re
from collections.abc import Sequence

from torch2tfl.targets.kernel_table import row, table

KERNELS = table(
    row(
        """ADD_N ASSIGN_VARIABLE ATAN2 BITCAST BITWISE_XOR BROADCAST_ARGS BUCKETIZE CALL_ONCE CEIL COMPLEX_ABS
        CONV_3D CONV_3D_TRANSPOSE COS CUMSUM DENSIFY DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP_SPARSE
        EXPAND_DIMS FLOOR HARD_SWISH HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_LOOKUP HASHTABLE_SIZE
        IF IMAG L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LSH_PROJECTION
        MATRIX_DIAG MATRIX_SET_DIAG MULTINOMIAL NEG NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 ONE_HOT POW
        PRELU RANDOM_STANDARD_NORMAL RANDOM_UNIFORM RANK READ_VARIABLE REAL REDUCE_ALL REDUCE_ANY RELU_0_TO_1
        RELU_N1_TO_1 RESHAPE REVERSE_SEQUENCE RFFT2D RIGHT_SHIFT ROUND SCATTER_ND SEGMENT_SUM SHAPE SIN
        SKIP_GRAM SQRT SQUARE UNIQUE UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD
        UNSORTED_SEGMENT_SUM VAR_HANDLE WHILE ZEROS_LIKE""",
        version=1,
    ),
    row(
        """DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD GELU GREATER L2_NORMALIZATION LEAKY_RELU LESS_EQUAL
        LOG_SOFTMAX RANGE REDUCE_PROD RSQRT SELECT_V2 SIGN SPACE_TO_DEPTH SPLIT_V SQUARED_DIFFERENCE SQUEEZE SUM
        WHERE""",
        version=2,
    ),
    row(
        """ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN BROADCAST_TO
        EMBEDDING_LOOKUP FLOOR_DIV GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD NOT_EQUAL QUANTIZE
        REDUCE_MAX REDUCE_MIN RELU RELU6 REVERSE_V2 RNN SOFTMAX SPARSE_TO_DENSE TANH TILE TOPK_V2
        UNIDIRECTIONAL_SEQUENCE_RNN""",
        version=3,
    ),
    row(
        """BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION EQUAL FILL GATHER_ND LSTM MAXIMUM MINIMUM PACK PAD PADV2
        RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SELECT SPACE_TO_BATCH_ND SPLIT SVDF TRANSPOSE_CONV
        UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK""",
        version=4,
    ),
    row("ABS ADD CAST DEQUANTIZE SUB", version=5),
    row("GATHER SLICE TRANSPOSE", version=6),
    row("CONV_2D DEPTHWISE_CONV_2D MUL", version=7),
    row("STRIDED_SLICE", version=8),
    row("FULLY_CONNECTED", version=10),
    row("LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY", "b"),
    row("ATAN2 CEIL COS FLOOR LOG ROUND SIN SQRT SQUARE", "f"),
    row("ELU RSQRT", "fq"),
    row("EXP", "fqs"),
    row("GELU HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX PRELU RELU_0_TO_1 RELU_N1_TO_1", "fqu"),
    row("LEAKY_RELU LOGISTIC RELU RELU6 SOFTMAX TANH", "fqus"),
    row("BATCH_MATMUL", "fQS"),
    row("EMBEDDING_LOOKUP", "fQU"),
    row("AVERAGE_POOL_2D MAX_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "fQUS"),
    row(
        """ADD_N POW SEGMENT_SUM SIGN UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD
        UNSORTED_SEGMENT_SUM""",
        "fi",
    ),
    row("SQUARED_DIFFERENCE", "fiq"),
    row("DIV", "fiu"),
    row("ABS", "fiqS"),
    row("FLOOR_DIV", "fiQS"),
    row("SPLIT", "fiQUS"),
    row("ARG_MAX ARG_MIN", "fibQU"),
    row("UNPACK", "fibQUS"),
    row("CUMSUM NEG ZEROS_LIKE", "fil"),
    row("GREATER LESS_EQUAL", "filqu"),
    row("SUB SUM", "filqus"),
    row("ADD GREATER_EQUAL LESS MUL", "filquS"),
    row("FLOOR_MOD REDUCE_PROD", "filQS"),
    row("DEPTH_TO_SPACE SPACE_TO_DEPTH", "filQU"),
    row("GATHER_ND MAXIMUM MEAN MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN SPLIT_V TOPK_V2", "filQUS"),
    row("NOT_EQUAL", "filbqu"),
    row("EQUAL", "filbquS"),
    row("DYNAMIC_UPDATE_SLICE", "filbQ"),
    row("SCATTER_ND TILE WHERE", "filbQU"),
    row("CONCATENATION GATHER REVERSE_V2 SELECT SELECT_V2 SLICE STRIDED_SLICE TRANSPOSE", "filbQUS"),
    row("FILL", "fhilbQS"),
    row("BITWISE_XOR RIGHT_SHIFT", "iQUS"),
    row("SCATTER_ND", int32=(0,)),
    row("STRIDED_SLICE TRANSPOSE", int32=(1,)),
    row("DYNAMIC_UPDATE_SLICE", int32=(2,)),
    row("L2_NORMALIZATION", rank=4),
    row("BATCH_MATMUL PAD PADV2 SLICE STRIDED_SLICE", rank=5),
    row("TRANSPOSE", rank=6),
    # Above these, inputs of different shapes abort the process.
    row(
        """BITWISE_XOR EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR MUL
        NOT_EQUAL POW PRELU RIGHT_SHIFT SQUARED_DIFFERENCE""",
        broadcast_rank=4,
    ),
    row("DIV MAXIMUM MINIMUM SELECT_V2 SUB", broadcast_rank=5),
    row("ADD", broadcast_rank=6),
)
CUSTOM = ("AudioSpectrogram", "Mfcc", "NumericVerify", "TFLite_Detection_PostProcess")
INT16_SOFTMAX_RANK, INT8_SQUARED_DIFFERENCE_RANK = 4, 6

# These have a second kernel, for any rank, if each input is repeated along at most one run of axes.
_BY_RUNS = {"float32": "ADD MUL PRELU", "int8": "ADD MUL MAXIMUM MINIMUM", "uint8": "ADD MUL", "int16": "SUB"}


def broadcasts_by_runs(name: str, dtype: str, ones: Sequence[Sequence[bool]]) -> bool:
    """`ones` says, for both inputs and each axis of the result, whether the input's length is 1."""
    marks = {(False, False): "=", (True, False): "a", (False, True): "b", (True, True): ""}
    pattern = "".join(marks[pair] for pair in zip(ones[0], ones[1], strict=True))
    return name in _BY_RUNS.get(dtype, "").split() and bool(re.fullmatch("=*(a+=*b*|b+=*a*)?=*", pattern))
