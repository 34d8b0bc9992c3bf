"""Where integers are made from floats that float16 cannot hold exactly, as running the graph in PyTorch shows."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.errors import Problem
from torch2tfl.ir import Constant, Graph, Interpreter, InvalidInput, Node
from torch2tfl.ops import tfl

LARGEST_EXACT = 2048
_WIDE_INTEGERS = (torch.int32, torch.int64)  # 16 bits hold a sound, where 11 exact ones will do
_HINT = (
    f"Floats above {LARGEST_EXACT} become integers here, and float16 skips whole numbers from there on. "
    "Compute positions, counts and ids in integer tensors, or leave out --fp16-arithmetic."
)


def inexact_integers(graph: Graph, examples: Sequence[Sequence[Tensor]]) -> list[Problem]:
    """Verification lets such a result pass, as it excuses integers that are nearly right or stand beside floats."""
    watcher = _Watcher(graph)
    for example in examples if any(map(_makes_integers, graph.walk())) else ():
        # Verification says what is wrong with an invalid example.
        with torch.no_grad(), torch.random.fork_rng([]), contextlib.suppress(InvalidInput):
            watcher(example)
    return list(dict.fromkeys(watcher.found))


def _makes_integers(node: Node) -> bool:
    return node.op is tfl.cast and node.x.dtype.is_floating_point and node.outputs[0].dtype in _WIDE_INTEGERS


class _Watcher(Interpreter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.found: list[Problem] = []

    def constant(self, value: Constant) -> Tensor:
        return value.tensor()  # there are few calls, so none is worth keeping

    def call(self, node: Node, inputs: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Tensor]:
        # An infinity, such as log(0) among T5's relative positions, is no worse in float16.
        if _makes_integers(node) and (inputs[0].nan_to_num(0, 0, 0).abs() > LARGEST_EXACT).any():
            self.found.append(node.origin.problem(_HINT))
        return super().call(node, inputs, attrs)
