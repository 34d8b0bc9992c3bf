"""Moving a linear map between activations and weights, which smoothing and rotation both do."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch2tfl.ir import Builder, Constant, Graph, Node, Role, Value, current_builder, mapped
from torch2tfl.quantize.plan import Plan

Step = Callable[[Value], Value]


@dataclass
class Rescaling:
    """Changes that together leave a graph's results as they are. They are gathered first, and then applied at once."""

    operands: dict[Node, dict[Role, Constant]] = field(default_factory=dict)  # of layers, in place of their own
    for_layers: dict[Value, tuple[Step, list[Node]]] = field(default_factory=dict)  # a step that only these read
    for_all: dict[Value, Step] = field(default_factory=dict)

    def operand(self, layer: Node, role: Role) -> Constant:
        """With the changes so far. None for a bias that the layer lacks."""
        return self.operands.get(layer, {}).get(role) or layer.inputs[layer.op.roles.index(role)]

    def change(self, layer: Node, role: Role, function: Callable[[Constant], Constant]) -> None:
        if present := self.operand(layer, role):
            self.operands.setdefault(layer, {})[role] = function(present)

    def apply(self, graph: Graph, plan: Plan) -> tuple[Graph, Plan, list[Node]]:
        """The new graph, the plan for the old nodes as they are in it, and the nodes that it gained."""
        if not self.operands:
            return graph, plan, []
        origins: dict[Node | None, Node] = {}
        data: dict[Node, Value] = {}

        def visit(node: Node, inputs: list[Value | None]) -> list[Value]:
            for role, new in (self.operands.get(node, {}) | ({Role.DATA: data[node]} if node in data else {})).items():
                inputs[node.op.roles.index(role)] = new
            results = list(current_builder().copy(node, inputs, rescaled))
            origins[results[0].node] = node
            for position, old in enumerate(node.outputs):
                if old in self.for_all:
                    results[position] = self.for_all[old](results[position])
                if old in self.for_layers:
                    step, layers = self.for_layers[old]
                    data.update(dict.fromkeys(layers, step(results[position])))
            return results

        def rescaled(inner: Graph) -> Graph:
            with Builder(verbatim=True) as builder:
                for x in filter(self.for_layers.__contains__, inner.inputs):
                    step, layers = self.for_layers[x]
                    data.update(dict.fromkeys(layers, step(x)))
                return builder.finish(inner, inner.inputs, builder.inline(inner, inner.inputs, visit))

        result = rescaled(graph)
        kept = {node: plan[origins[node]] for node in result.walk() if origins.get(node) in plan}
        return result, kept, [node for node in result.walk() if node not in origins]


def times(factors: Tensor) -> Callable[[Constant], Constant]:
    return lambda weights: mapped(torch.mul, "times", weights.dtype, weights, Constant.of(factors))


def scale_results(changes: Rescaling, layer: Node, factors: Tensor) -> None:
    by_channel = factors.view(-1, *[1] * (layer.filter.ndim - 1 - layer.op.channel_axis))
    changes.change(layer, Role.WEIGHTS, times(by_channel))
    changes.change(layer, Role.BIAS, times(factors))
