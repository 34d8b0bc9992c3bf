"""Running a graph in PyTorch, with each operator's declared kernel."""

from __future__ import annotations

import functools
from collections.abc import Container, Generator, Iterable, Iterator, Sequence
from typing import Any

from torch2tfl.ir.graph import Graph, Node
from torch2tfl.ir.lazy import Symbol, Tensor
from torch2tfl.ir.sizes import expression, is_symbolic, static
from torch2tfl.ir.values import Constant, Value


class InvalidInput(Exception):
    """The graph is not defined for these values: an index is out of range, a divisor is zero, or sizes do not fit."""


class Interpreter:
    """Calls are consecutive, and carry the graph's state. Subclasses override the hooks `enter`, `call` and `constant`.

    A tensor is kept only while it is needed.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.state = [first.tensor().clone() for first in graph.state]
        self._constants: dict[Constant, Tensor] = {}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs may go on with the state to start from."""
        results = self._run(self.graph, [*inputs, *self.state][: len(self.graph.inputs)])
        count = len(results) - len(self.state)
        self.state = [x.detach() for x in results[count:]]
        return results[:count]

    def in_step(
        self, samples: Iterable[Sequence[Tensor]], stops: Container[Node]
    ) -> Iterator[tuple[Node, list[Tensor]]]:
        """Takes all the samples as far as each of these nodes in turn, and gives its first input in each.

        So only one layer's weights are worked out at a time, and nothing after the last stop is. No state is carried.
        """
        runs = [self._steps(self.graph, sample, stops) for sample in samples]
        for node in filter(stops.__contains__, self.graph.nodes):
            yield node, list(map(next, runs))
            self._constants.clear()

    def enter(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        """Sees the inputs of the graph, and of each nested one whenever that runs."""

    def call(self, node: Node, inputs: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Tensor]:
        """A node's results. In `attrs`, sizes are numbers and nested graphs are functions."""
        try:
            return node.op.run(inputs, attrs)
        except (RuntimeError, IndexError) as error:
            if _is_partial(node):
                raise InvalidInput(str(error)) from error
            raise

    def constant(self, value: Constant) -> Tensor:
        """Each is worked out once, and kept for further calls."""
        if value not in self._constants:
            x = value.tensor()
            self._constants[value] = x.clone() if x.is_inference() else x  # autograd refuses inference tensors
        return self._constants[value]

    def _run(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        try:
            next(self._steps(graph, inputs, ()))
        except StopIteration as end:
            return end.value
        raise AssertionError("there was nowhere to stop")

    def _steps(
        self, graph: Graph, inputs: Sequence[Tensor], stops: Container[Node]
    ) -> Generator[Tensor, None, list[Tensor]]:
        self.enter(graph, inputs)
        tensors = dict(zip(graph.inputs, inputs, strict=True))
        last_reader = {x: node for node in graph.nodes for x in node.inputs} | dict.fromkeys(graph.outputs)
        sizes: dict[Symbol, float] = {}

        def read(value: Value) -> Tensor:
            return self.constant(value) if isinstance(value, Constant) else tensors[value]

        def concrete(attribute: object) -> object:
            if isinstance(attribute, list):
                return list(map(concrete, attribute))
            if isinstance(attribute, Graph):
                return functools.partial(self._run, attribute)
            return int(expression(attribute).subs(sizes)) if is_symbolic(attribute) else attribute

        for node in graph.nodes:
            if node.op.name == "define":
                sizes[expression(node.size)] = read(node.x).item()
                continue
            if node in stops:
                yield read(node.inputs[0])
            attrs = {name: concrete(attribute) for name, attribute in node.attrs.items()}
            results = self.call(node, [x and read(x) for x in node.inputs], attrs)
            tensors.update(zip(node.outputs, results, strict=True))
            del results  # which a run that waits at a stop would keep
            for x in node.inputs:
                if last_reader[x] is node:
                    tensors.pop(x, None)
        return list(map(read, graph.outputs))


def _is_partial(node: Node) -> bool:
    """Whether there are inputs of its types that the node has no result for."""
    values = list(filter(None, (*node.inputs, *node.outputs)))
    if node.op.graphs:  # the node inside has been judged already
        return False
    return node.op.random or not all(x.dtype.is_floating_point and static(*x.shape) for x in values)
