"""Running the graph in PyTorch, to see where activations overflow float16. A tensor is kept only while it is needed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch2tfl.errors import Problem
from torch2tfl.masks import is_signal
from torch2tfl.ops import tfl
from torch2tfl.ops.graph import Constant, Graph, Value
from torch2tfl.ops.sizes import expression, is_symbolic
from torch2tfl.targets.gpu.overflow import ADVICE, LARGEST

_HINT = f"On the example, values here exceed {LARGEST:.0f}, the largest float16. {ADVICE}"


def overflows(graph: Graph, inputs: Sequence[Tensor]) -> list[Problem]:
    """Only where an overflow starts. Huge constants are the file's to report, and what follows from them."""
    tensors: dict[Value, Any] = dict(zip(graph.inputs, [*inputs, *(x.tensor() for x in graph.state)], strict=True))
    huge = {value for value, x in tensors.items() if _is_huge(x)}
    unreported = {value for value in huge if _is_huge(tensors[value][is_signal(tensors[value])])}
    last_reader = {x: node for node in graph.nodes for x in node.inputs}
    sizes: dict[Any, Any] = {}
    found = []

    def concrete(attribute: Any) -> Any:
        if isinstance(attribute, list):
            return list(map(concrete, attribute))
        return int(expression(attribute).subs(sizes)) if is_symbolic(attribute) else attribute

    for node in graph.nodes:
        operands = [x.tensor() if isinstance(x, Constant) else x and tensors[x] for x in node.inputs]
        if node.op is tfl.define:
            sizes[expression(node.size)] = operands[0].item()
            continue
        try:
            with torch.no_grad(), torch.random.fork_rng([], enabled=node.op.random):
                results = node.op.run(operands, {name: concrete(value) for name, value in node.attrs.items()})
        except (RuntimeError, IndexError):  # verification says what is wrong with the example
            break
        tensors.update(zip(node.outputs, results, strict=True))
        if any(map(_is_huge, results)):
            huge.update(node.outputs)
            constants = (x for value, x in zip(node.inputs, operands, strict=True) if isinstance(value, Constant))
            if (huge - unreported).isdisjoint(node.inputs) and not any(map(_is_huge, constants)):
                found.append(node.origin.problem(_HINT))
        elif not unreported.isdisjoint(node.inputs) and node.op is not tfl.shape:
            found.append(node.origin.problem(_HINT))
        for x in node.inputs:
            if last_reader[x] is node:
                tensors.pop(x, None)
    return [replace(problem, operator=problem.operator or "an input") for problem in dict.fromkeys(found)]


def _is_huge(x: Tensor) -> bool:
    if not x.is_floating_point() or not x.numel():
        return False
    low, high = x.aminmax()
    return not -LARGEST <= low <= high <= LARGEST and bool((x.abs().nan_to_num(0, 0) > LARGEST).any())
