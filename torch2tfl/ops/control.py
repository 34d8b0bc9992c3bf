"""Operators that run nested graphs. They have no torch custom op, as a schema cannot hold a graph."""

from __future__ import annotations

from tflite import BuiltinOperator as Code

from torch2tfl.ir import Node, op
from torch2tfl.ir.declaration import Result, Subgraph
from torch2tfl.ir.dtypes import ANY
from torch2tfl.ir.lazy import Tensor, torch


@op(
    Code.IF,
    result=lambda node: [(value.shape, value.dtype) for value in node.then.outputs],
    dtypes=ANY,
    max_rank=64,
    folds=False,
    options=lambda node: ("IfOptions", {"ThenSubgraphIndex": node.then, "ElseSubgraphIndex": node.otherwise}),
)
def if_(operands: list[Tensor], *, then: Subgraph, otherwise: Subgraph) -> list[Tensor]:
    """The first operand chooses the branch, which gets the others."""
    return (then if operands[0] else otherwise)(operands[1:])


@op(
    Code.WHILE,
    result=lambda node: [(value.shape, value.dtype) for value in node.body.inputs],
    dtypes=ANY,
    max_rank=64,
    folds=False,
    options=lambda node: ("WhileOptions", {"CondSubgraphIndex": node.condition, "BodySubgraphIndex": node.body}),
)
def while_(operands: list[Tensor], *, condition: Subgraph, body: Subgraph) -> list[Tensor]:
    while condition(operands)[0]:
        operands = body(operands)
    return operands


def _scanned(node: Node) -> list[Result]:
    length, step = node.inputs[node.carried].shape[0], node.step
    finals: list[Result] = [(x.shape, x.dtype) for x in step.inputs[: node.carried]]
    return finals + [((length, *y.shape), y.dtype) for y in step.outputs[node.carried :]]


@op(None, result=_scanned, dtypes=ANY, max_rank=64, folds=False)
def scan(operands: list[Tensor], *, step: Subgraph, carried: int, read: int, backward: bool) -> list[Tensor]:
    """Of the operands, `step` gets the first `carried`, a row of each of the next `read`, and the rest as they are.

    It returns what is carried on, and then rows to be stacked. A pass writes all this as WHILE.
    """
    state, xs, fixed = operands[:carried], operands[carried : carried + read], operands[carried + read :]
    order, made = -1 if backward else 1, []
    for rows in list(zip(*xs, strict=True))[::order]:
        results = step([*state, *rows, *fixed])
        state = results[:carried]
        made.append(results[carried:])
    return [*state, *map(torch.stack, zip(*made[::order], strict=True))]


@op(Code.CAST, dtypes=ANY, max_rank=64, folds=False)
def copy(x: Tensor) -> Tensor:
    """Never folded, neither here nor by the runtime."""
    return x.clone()
