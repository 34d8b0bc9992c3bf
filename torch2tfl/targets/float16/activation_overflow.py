"""Where activations overflow float16, as running the graph in PyTorch shows."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch2tfl.errors import Problem
from torch2tfl.ir import Constant, Graph, Interpreter, InvalidInput, Node, Value
from torch2tfl.ops import tfl
from torch2tfl.targets.float16.constant_overflow import LARGEST, ON_A_GPU
from torch2tfl.transforms.masks import is_signal

_HINT = f"On the example, values here exceed {LARGEST:.0f}, the largest float16."


def overflows(graph: Graph, examples: Sequence[Sequence[Tensor]], advice: str = ON_A_GPU) -> list[Problem]:
    """Only where an overflow starts. Huge constants are the file's to report, and what follows from them."""
    found: list[Problem] = []
    for example in examples:
        # Verification says what is wrong with an invalid example.
        with torch.no_grad(), torch.random.fork_rng([]), contextlib.suppress(InvalidInput):
            _Watcher(graph, found)(example)
    hint = f"{_HINT} {advice}"
    return [replace(one, operator=one.operator or "an input", hint=hint) for one in dict.fromkeys(found)]


class _Watcher(Interpreter):
    def __init__(self, graph: Graph, found: list[Problem]) -> None:
        super().__init__(graph)
        self._found, self._huge, self._unreported = found, set[Value](), set[Value]()

    def constant(self, value: Constant) -> Tensor:
        return value.tensor()  # there is one call, so none is worth keeping

    def enter(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        for value, x in zip(graph.inputs, inputs, strict=True):
            if _is_huge(x):
                self._huge.add(value)
                if graph is self.graph and _is_huge(x[is_signal(x)]):
                    self._unreported.add(value)

    def call(self, node: Node, inputs: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Tensor]:
        results = super().call(node, inputs, attrs)
        if any(map(_is_huge, results)):
            self._huge.update(node.outputs)
            constants = (x for value, x in zip(node.inputs, inputs, strict=True) if isinstance(value, Constant))
            if (self._huge - self._unreported).isdisjoint(node.inputs) and not any(map(_is_huge, constants)):
                self._found.append(node.origin.problem(""))
        elif not self._unreported.isdisjoint(node.inputs) and node.op is not tfl.shape:
            self._found.append(node.origin.problem(""))
        return results


def _is_huge(x: Tensor) -> bool:
    if not x.is_floating_point() or not x.numel():
        return False
    low, high = x.aminmax()
    return not -LARGEST <= low <= high <= LARGEST and bool((x.abs().nan_to_num(0, 0) > LARGEST).any())
