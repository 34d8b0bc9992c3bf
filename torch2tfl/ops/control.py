"""Operators that run nested graphs. They have no torch custom op, as a schema cannot hold a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tflite import BuiltinOperator as Code

from torch2tfl.ops.declare import op
from torch2tfl.ops.dtypes import ANY
from torch2tfl.ops.graph import Constant, Graph
from torch2tfl.ops.sizes import expression, is_symbolic

if TYPE_CHECKING:
    from torch import Tensor


def run(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run a graph in PyTorch."""
    tensors: dict[int, Any] = dict(zip(map(id, graph.inputs), inputs, strict=True))
    sizes: dict[Any, Any] = {}

    def read(value: Any) -> Any:
        return value.tensor() if isinstance(value, Constant) else value and tensors[id(value)]

    def concrete(attribute: Any) -> Any:
        if isinstance(attribute, list):
            return list(map(concrete, attribute))
        return int(expression(attribute).subs(sizes)) if is_symbolic(attribute) else attribute

    for node in graph.nodes:
        if node.op.name == "define":
            sizes[expression(node.size)] = read(node.x).item()
            continue
        results = node.op.run(list(map(read, node.inputs)), {k: concrete(v) for k, v in node.attrs.items()})
        tensors.update(zip(map(id, node.outputs), results, strict=True))
    return list(map(read, graph.outputs))


@op(
    Code.IF,
    result=lambda node: [(value.shape, value.dtype) for value in node.then.outputs],
    dtypes=ANY,
    max_rank=64,
    options=lambda node: ("IfOptions", {"ThenSubgraphIndex": node.then, "ElseSubgraphIndex": node.otherwise}),
)
def if_(operands: list[Tensor], *, then: Graph, otherwise: Graph) -> list[Tensor]:
    """The first operand chooses the branch, which gets the others."""
    return run(then if operands[0] else otherwise, operands[1:])


@op(
    Code.WHILE,
    result=lambda node: [(value.shape, value.dtype) for value in node.body.inputs],
    dtypes=ANY,
    max_rank=64,
    options=lambda node: ("WhileOptions", {"CondSubgraphIndex": node.condition, "BodySubgraphIndex": node.body}),
)
def while_(operands: list[Tensor], *, condition: Graph, body: Graph) -> list[Tensor]:
    while run(condition, operands)[0]:
        operands = run(body, operands)
    return operands


@op(Code.CAST, dtypes=ANY, max_rank=64)
def copy(x: Tensor) -> Tensor:
    """Never folded, neither here nor by the runtime."""
    return x.clone()
