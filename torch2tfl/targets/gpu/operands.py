"""What the GPU runtimes see of a file's operators. Nothing here loads torch."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from torch2tfl.fileformat.reader import File, Operator, Tensor
from torch2tfl.ir import Role
from torch2tfl.ops.roles import LAYERS, operand


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNARY = names("ABS CEIL COS ELU EXP FLOOR GELU LOG LOGICAL_NOT LOGISTIC NEG ROUND RSQRT SIGN SIN SQRT")
UNARY |= names("SQUARE TANH HARD_SWISH LEAKY_RELU RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1")
COMPARISONS = names("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL")
BINARY = COMPARISONS | names("ADD ADD_N ATAN2 DIV FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM")
BINARY |= names("MINIMUM MUL POW RIGHT_SHIFT SQUARED_DIFFERENCE SUB STABLEHLO_SHIFT_LEFT")
REDUCTIONS = names("MEAN SUM REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD")
PADS = frozenset({"PAD", "PADV2", "MIRROR_PAD"})
SELECTS = frozenset({"SELECT", "SELECT_V2"})
MOVES = names("BROADCAST_TO CONCATENATION GATHER RESHAPE SLICE STRIDED_SLICE TILE TRANSPOSE")

# How many inputs the rules count on. One, for any other operator.
_ARITY = dict.fromkeys(BINARY | REDUCTIONS | PADS | LAYERS, 2) | dict.fromkeys(SELECTS, 3)
_ARITY |= dict.fromkeys(names("BATCH_MATMUL CUMSUM EMBEDDING_LOOKUP GATHER PRELU REVERSE_V2 ARG_MAX SPLIT"), 2)
_ARITY |= {"DYNAMIC_UPDATE_SLICE": 3, "TRANSPOSE_CONV": 3, "FILL": 2, "SCATTER_ND": 2}


def operators(file: File) -> Iterator[Operator]:
    """Those of the signatures' own graphs. Both runtimes read float16 weights directly, without their DEQUANTIZE."""
    called = {index for operator in file.operators() for index in operator.calls}
    for graph in (graph for index, graph in enumerate(file.subgraphs) if index not in called):
        halves: dict[Tensor | None, Tensor | None] = {}
        for operator in graph.operators:
            stored = operator.inputs[0] if operator.name == "DEQUANTIZE" and is_complete(operator) else None
            if stored and stored.constant and stored.dtype == "float16":
                halves[operator.outputs[0]] = stored
            else:
                yield replace(operator, inputs=[halves.get(x, x) for x in operator.inputs])


def readers(file: File) -> dict[Tensor, list[Operator]]:
    found = defaultdict(list)
    for operator in file.operators():
        for x in set(given(operator)):
            found[x].append(operator)
    return found


def is_complete(operator: Operator) -> bool:
    count = _ARITY.get(operator.name, 1)
    return bool(operator.outputs) and len(operator.inputs) >= count and all(operator.inputs[:count])


def given(operator: Operator) -> list[Tensor]:
    return [x for x in operator.inputs if x]


def is_fixed(x: Tensor) -> bool:
    return x.constant or x.external


def once_a_buffer(test: Callable[[Tensor], bool]) -> Callable[[Tensor], bool]:
    """For a test that reads a constant through, however many operators share it."""
    known: dict[Hashable, bool] = {}

    def cached(x: Tensor) -> bool:
        if (key := (x.constant, x.buffer, x.dtype, x.shape, x.sparse)) not in known:
            known[key] = test(x)
        return known[key]

    return cached


def size(x: Tensor) -> int:
    return math.prod(x.shape)


def number(x: Tensor) -> float | None:
    """The one element of a plain constant."""
    plain = x.constant and not x.sparse and not x.quantized and x.dtype in ("float32", "float16", "int32", "int64")
    return x.array().item() if plain and size(x) == 1 else None


def data_of(operator: Operator) -> Tensor:
    """The tensor that a complete operator works on. For a lookup in a table, that is the index."""
    x = operand(operator, Role.INDEX if operator.name == "EMBEDDING_LOOKUP" else Role.DATA)
    assert x
    return x
