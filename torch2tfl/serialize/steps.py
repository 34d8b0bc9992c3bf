"""A graph as the file has it: attributes that are operands there become tensors, and dynamic sizes are computed."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch2tfl.errors import ConversionError, Unsupported
from torch2tfl.ops import tfl
from torch2tfl.ops.arithmetic import scalar
from torch2tfl.ops.builder import Builder
from torch2tfl.ops.declare import constant
from torch2tfl.ops.graph import Constant, Graph, Node, Origin, Value
from torch2tfl.ops.sizes import expression, static, symbols_in

MOST_ELEMENTS = 2**31


@dataclass(frozen=True)
class Step:
    node: Node
    operands: list[Value | None]


def with_distinct_outputs(graph: Graph, may_pass_inputs: bool) -> Graph:
    """Copy each output that is a constant, an input or another output: the runtime wants a tensor of its own."""
    taken = set() if may_pass_inputs else set(map(id, graph.inputs))
    nodes, outputs = list(graph.nodes), []
    given = set(symbols_in([value.shape for value in graph.inputs]))
    count = len(graph.outputs) - len(graph.state)
    for position, value in enumerate(graph.outputs):
        if position >= count and value is graph.inputs[position - len(graph.outputs)]:  # state that is only read
            outputs.append(value)
            continue
        # A tensor that its kernel sizes while running keeps its memory when empty, and Python then refuses to read it.
        may_be_empty = not may_pass_inputs and not given.issuperset(symbols_in(value.shape))
        if isinstance(value, Constant) or id(value) in taken or may_be_empty:
            copy = (tfl.cast, {"dtype": value.dtype}) if may_be_empty else (tfl.reshape, {"shape": list(value.shape)})
            nodes.append(Node(copy[0], [value], copy[1], Origin()))
            value = Value(value.shape, value.dtype, nodes[-1])
            value.encoding, nodes[-1].outputs = nodes[-1].x.encoding, [value]
        taken.add(id(value))
        outputs.append(value)
    return replace(graph, nodes=nodes, outputs=outputs)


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
    return Step(node, list(map(_tensor, node.op.operands(node))) if node.op.operands else node.inputs)


def _tensor(operand: Any) -> Value | None:
    if operand is None or isinstance(operand, Value):
        return operand
    if not isinstance(operand, list):
        return constant(operand, torch.int32) if static(operand) else scalar(operand, torch.int32, torch.int32)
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
