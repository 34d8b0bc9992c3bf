"""The memory that TFLite Micro needs for a file, with its reference kernels on a 64-bit machine.

One end of the arena holds the interpreter's records, for good. The other holds the tensors, and before them, while the
file is loaded, the working memory of each kernel's setup and then of the planner.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from torch2tfl.fileformat.reader import File, Operator, Tensor
from torch2tfl.targets.micro.kernels import KERNELS
from torch2tfl.targets.micro.memory_planning import Buffer, aligned, planned_bytes

# Sizes of the runtime's structures.
_INTERPRETER, _SUBGRAPH, _NODE, _TENSOR, _FULL_TENSOR, _ENCODING, _VARIABLE = 512, 32, 64, 24, 64, 32, 48
_POINTER, _REQUEST, _SPARE_REQUESTS, _LIFETIME, _PLACEMENT = 8, 16, 12, 32, 40
_SOFTMAX_TABLES = 2 * aligned(513 * 2)
_SPARE = 1.01  # other builds pad their structures differently

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL")
_UNPACK_TWICE = (*_CONVOLUTIONS, *_REDUCTIONS, "CONCATENATION", "TANH")


def arena_bytes(file: File) -> int:
    operators, tensors = list(file.operators()), [x for graph in file.subgraphs for x in graph.tensors]
    kept = _INTERPRETER + _SUBGRAPH * len(file.subgraphs) + _TENSOR * len(tensors) + _NODE * len(operators)
    kept += sum(options + aligned(record) for options, record in (KERNELS[one.name].arena for one in operators))
    kept += sum(_VARIABLE + aligned(size) for size in _variables(operators))
    requests, loading = 0, 0
    for operator in operators:
        kept += sum(map(aligned, _kept_by(operator)))
        requests += len(_scratch(operator))
        loading = max(loading, kept + _REQUEST * (requests + _SPARE_REQUESTS) + _setup(operator))
    kept += _POINTER * requests + sum(aligned(x.nbytes) for x in tensors if x.variable)
    buffers = _buffers(file)
    planning = _REQUEST * (requests + _SPARE_REQUESTS) + _LIFETIME * (len(tensors) + requests)
    planning += _PLACEMENT * len(buffers)
    boundary = sum(_POINTER + _in_full(x) for graph in file.subgraphs[:1] for x in (*graph.inputs, *graph.outputs))
    return aligned(math.ceil(_SPARE * max(loading, kept + planning, kept + boundary + planned_bytes(buffers))))


def _kept_by(operator: Operator) -> Iterator[int]:
    """What a kernel allocates for good as it is set up."""
    name, x, y = operator.name, operator.input(0), operator.input(1)
    if name in _CONVOLUTIONS and y and y.shape:  # a multiplier and a shift for each channel, even in float
        yield from [4 * y.shape[-1 if name == "DEPTHWISE_CONV_2D" else 0]] * 2
    elif name == "FULLY_CONNECTED" and y and y.scales.size > 1:
        yield from [4 * y.scales.size] * 2
    elif name == "SOFTMAX" and x and x.dtype == "int16":
        yield _SOFTMAX_TABLES
    elif name == "BATCH_MATMUL" and x and y:
        yield from [4 + 4 * max(x.ndim, y.ndim), 28 * x.quantized]
        for side, transposed in (x, operator.options.get("AdjX")), (y, not operator.options.get("AdjY")):
            yield from [_TENSOR, 4 + 4 * side.ndim, side.nbytes] if transposed else []


def _scratch(operator: Operator) -> list[int]:
    """What a kernel needs only while it runs."""
    name, x, y = operator.name, operator.input(0), operator.input(1)
    if not (x and y and operator.outputs):
        return []
    result = operator.outputs[0]
    if name in _REDUCTIONS:
        totals = name in ("MEAN", "SUM") and x.dtype != "float32"
        return [4 * math.prod(result.shape)] * totals + [4 * x.ndim, 4 * math.prod(y.shape)]
    if name == "TRANSPOSE_CONV" and result.dtype != "float32":
        return [4 * result.nbytes]
    if name in (*_CONVOLUTIONS, "FULLY_CONNECTED") and y.dtype == "int4":
        return [math.prod(y.shape)]
    if name == "MIRROR_PAD":
        return [4 * x.ndim] * 2
    if name == "ADD_N":
        return [_POINTER * len(operator.inputs)]
    if name == "SVDF" and x.shape and y.shape:
        return [4 * x.shape[0] * y.shape[0]] + [4 * math.prod(result.shape)] * (x.dtype != "float32")
    if name == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        return [cell.nbytes for cell in operator.inputs[19:20] if cell] * 4
    return []


def _setup(operator: Operator) -> int:
    """A kernel unpacks each of its tensors. Some do so again for the main ones."""
    once = list(filter(None, (*operator.inputs, *operator.outputs)))
    twice = [*operator.inputs[:2], *operator.outputs] if operator.name in _UNPACK_TWICE else []
    return sum(map(_in_full, filter(None, once + twice)))


def _in_full(x: Tensor) -> int:
    return _FULL_TENSOR + (_ENCODING + x.scales.size // 2 * 8 if x.scales.size else 0)


def _variables(operators: list[Operator]) -> list[int]:
    names = {y: one.options.get("SharedName") for one in operators if one.name == "VAR_HANDLE" for y in one.outputs}
    writes = [one.inputs[:2] for one in operators if one.name == "ASSIGN_VARIABLE" and len(one.inputs) > 1]
    return list({names.get(handle, handle): x.nbytes for handle, x in writes if handle and x}.values())


def _buffers(file: File) -> list[Buffer]:
    spans: dict[Tensor | Operator, tuple[int, int]] = {}
    again: dict[int, int] = {}  # for each graph that has been visited, the step of its last further call
    now = 0

    def touch(things: Iterable[Tensor | Operator | None]) -> None:
        for thing in filter(None, things):
            spans[thing] = spans.get(thing, (now,))[0], now

    def visit(index: int) -> Iterator[int]:
        """Yields the nested graphs, whose steps come between an operator's start and its end."""
        nonlocal now
        again[index] = 0
        touch(file.subgraphs[index].inputs)
        for operator in file.subgraphs[index].operators:
            now += 1
            touch(operator.outputs)
            for inner in operator.calls:
                now += 1
                yield inner
            touch([operator, *operator.inputs, *operator.outputs])
        touch(file.subgraphs[index].outputs)

    stack = [visit(0)] if file.subgraphs else []
    while stack:
        if (inner := next(stack[-1], None)) is None:
            stack.pop()
        elif inner in again:
            again[inner] = now
        else:
            stack.append(visit(inner))
    for index in reversed(file.callees_first()):
        for inner in (inner for operator in file.subgraphs[index].operators for inner in operator.calls):
            again[inner] = max(again.get(inner, 0), again.get(index, 0))

    def span(thing: Tensor | Operator, index: int) -> tuple[int, int]:
        first, last = spans.get(thing, (now + 1, now + 1))
        return first, max(last, again.get(index, 0))

    tensors = [(x, index) for index, graph in enumerate(file.subgraphs) for x in graph.tensors]
    plan = file.metadata.get("OfflineMemoryAllocation", b"")[12:]  # after a header, an address for each tensor
    offsets = np.frombuffer(plan, "<i4").tolist() if len(plan) == 4 * len(tensors) else [-1] * len(tensors)
    buffers = [
        Buffer(x.nbytes, *span(x, index), offset)
        for (x, index), offset in zip(tensors, offsets, strict=True)
        if not (x.constant or x.variable or x.dtype in ("resource", "string")) and x.nbytes > 0
    ]
    return buffers + [Buffer(size, *span(one, one.subgraph)) for one in file.operators() for size in _scratch(one)]
