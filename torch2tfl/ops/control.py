"""Operators that run nested graphs. They have no torch custom op, as a schema cannot hold a graph."""

from __future__ import annotations

from tflite import BuiltinOperator as Code

from torch2tfl.ir import op
from torch2tfl.ir.declaration import Subgraph
from torch2tfl.ir.dtypes import ANY
from torch2tfl.ir.lazy import Tensor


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


@op(Code.CAST, dtypes=ANY, max_rank=64, folds=False)
def copy(x: Tensor) -> Tensor:
    """Never folded, neither here nor by the runtime."""
    return x.clone()
