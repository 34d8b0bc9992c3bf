"""Running the float graph in PyTorch, call after call, with an eye on every node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.ops import control, tfl
from torch2tfl.ops.graph import Constant, Graph, Node, Value

# Given a node, its inputs and its attributes: its results. A graph's inputs come as those of a node without an op.
Step = Callable[[Node, Sequence[Any], dict[str, Any]], Sequence[Tensor]]


def plainly(node: Node, tensors: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Tensor]:
    return node.op.run(tensors, attrs) if node.op else tensors


@dataclass(frozen=True)
class _Watched:
    node: Node
    step: Step
    name: str = "watched"

    def run(self, tensors: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Tensor]:
        return self.step(self.node, tensors, attrs)


class Runner:
    """Holds the graph's constants worked out, and its state."""

    def __init__(self, graph: Graph, step: Step = plainly) -> None:
        self._step, self._constants = step, dict[int, Constant]()
        self._graph = self._watched(graph)
        self.state = [first.tensor().clone() for first in graph.state]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs may go on with the state to start from."""
        try:
            results = control.run(self._graph, [*inputs, *self.state][: len(self._graph.inputs)])
        except (RuntimeError, IndexError) as error:
            raise ConversionError(f"the model fails on the calibration data: {error}") from error
        count = len(results) - len(self.state)
        self.state = [x.detach() for x in results[count:]]
        return results[:count]

    def _watched(self, graph: Graph) -> Graph:
        nothing: Any = None
        entry = Node(nothing, graph.inputs, {}, nothing)
        entry.outputs = graph.inputs
        nodes = []
        for node in (entry, *graph.nodes):
            op: Any = node.op if node.op is tfl.define else _Watched(node, self._step)
            inner = {name: self._watched(body) for name, body in node.subgraphs().items()} if node.op else {}
            nodes.append(Node(op, list(map(self._worked_out, node.inputs)), node.attrs | inner, node.origin))
            nodes[-1].outputs = node.outputs
        return replace(graph, nodes=nodes)

    def _worked_out(self, value: Value | None) -> Value | None:
        if isinstance(value, Constant) and id(value) not in self._constants:
            x = value.tensor()
            self._constants[id(value)] = Constant.of(x.clone() if x.is_inference() else x)  # autograd refuses those
        return self._constants.get(id(value), value)
