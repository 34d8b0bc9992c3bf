"""From nodes to steps, the operators of the file: attributes such as a shape become the tensors that kernels read."""

import itertools
from dataclasses import dataclass

import torch

from torch2tfl.errors import ConversionError, Unsupported
from torch2tfl.ir import Builder, Constant, Graph, Node, Value, constant, with_outputs
from torch2tfl.ir.sizes import Size, expression, static, symbols_in
from torch2tfl.ops import tfl
from torch2tfl.ops.size_arithmetic import scalar

MOST_ELEMENTS = 2**31


@dataclass(frozen=True)
class Step:
    node: Node
    operands: list[Value | None]


def with_distinct_outputs(graph: Graph, may_pass_inputs: bool) -> Graph:
    """Copy each output that is a constant, an input or another output: the runtime wants a tensor of its own."""
    taken = set() if may_pass_inputs else set(graph.inputs)
    given = set(symbols_in([value.shape for value in graph.inputs]))
    count = len(graph.outputs) - len(graph.state)

    def distinct(position: int, y: Value) -> Value:
        if position >= count and y is graph.inputs[position - len(graph.outputs)]:  # state that is only read
            return y
        # A tensor that its kernel sizes while running keeps its memory when empty, and Python then refuses to read it.
        if not may_pass_inputs and (not given.issuperset(symbols_in(y.shape)) or any(map(_can_be_zero, y.shape))):
            y = tfl.cast(y, dtype=y.dtype, encoding=y.encoding)
        elif isinstance(y, Constant) or y in taken:
            y = tfl.reshape(y, shape=list(y.shape))
        taken.add(y)
        return y

    return with_outputs(graph, distinct, verbatim=True)


def _can_be_zero(size: Size) -> bool:
    """At the smallest inputs, as the length of `x[:-1]` is."""
    if static(size):
        return False
    ranges = size.node.shape_env.var_to_range
    return bool(expression(size).subs({symbol: ranges[symbol].lower for symbol in symbols_in(size)}) == 0)


def refuse_overlong(step: Step) -> None:
    """Most kernels count elements in 32 bits, and beyond that some, such as DEQUANTIZE, silently compute nothing."""
    node = step.node
    by_rows = node.op.name in ("fully_connected", "embedding_lookup") and node.out.encoding is None
    for x in step.operands:
        if isinstance(x, Constant) and x.numel() >= MOST_ELEMENTS * (2 if by_rows and x.encoding else 1):
            hint = "Split it. A dense layer or an embedding may have twice as many with dynamic-int8 or dynamic-int4."
            summary = f"{x.name or 'a constant'} has {x.numel():,} elements, and LiteRT counts them in 32 bits"
            raise ConversionError(summary, [node.origin.problem(hint)])


def steps_of(graph: Graph) -> list[Step]:
    steps: list[Step] = []
    with Builder() as sizes:
        for node in graph.nodes:
            if node.op is tfl.define:
                sizes.definitions[expression(node.size)] = node.x
                continue
            sizes.origin = node.origin
            try:
                step = _step(node)
            except Unsupported as error:
                raise ConversionError("a size cannot be computed", [node.origin.problem(str(error))]) from error
            steps += [*map(_step, sizes.nodes), step]
            sizes.nodes.clear()
    live, kept = set(map(id, graph.outputs)), []
    for step in reversed(steps):
        if not step.node.outputs or any(id(value) in live for value in step.node.outputs):
            live.update(map(id, step.operands))
            kept.append(step)
    return kept[::-1]


def _step(node: Node) -> Step:
    if node.op is tfl.number:
        copy = Node(tfl.reshape, [_tensor(node.size)], {"shape": []}, node.origin)
        copy.outputs = node.outputs
        return _step(copy)
    return Step(node, list(map(_tensor, node.op.operands_in_file(node))))


def _tensor(operand: Value | Size | list[Size] | None) -> Value | None:
    if operand is None or isinstance(operand, Value):
        return operand
    if not isinstance(operand, list):
        return constant(operand, torch.int32) if static(operand) else scalar(operand, torch.int32, for_kernel=True)
    nested = bool(operand) and isinstance(operand[0], list)
    sizes = list(itertools.chain(*operand)) if nested else operand
    if static(*sizes):
        return constant(operand, torch.int32)
    parts = []
    for is_static, run in itertools.groupby(sizes, static):
        some = list(run)
        parts += [constant(some, torch.int32)] if is_static else [tfl.reshape(_tensor(n), shape=[1]) for n in some]
    vector = tfl.concatenation(parts, axis=0) if len(parts) > 1 else parts[0]
    return tfl.reshape(vector, shape=[len(operand), len(operand[0])]) if nested else vector
