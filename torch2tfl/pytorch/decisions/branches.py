"""How an exported program holds decisions.

Its graph is flat. A node of one way of a decision is marked with that way's number. After both ways comes a `branch`
node, which takes the values that each way ends with, and gives those of the way taken.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from torch2tfl.errors import Problem

ANYWHERE = -1  # the way of a node that is computed only where something needs it, as export makes sizes on first use

torch.library.define("torch2tfl_capture::branch", "(Tensor[] sources, Tensor[] then, Tensor[] otherwise) -> Tensor[]")
BRANCH = fx.node.has_side_effect(torch.ops.torch2tfl_capture.branch.default)


@dataclass(frozen=True)
class Branch:
    condition: Any  # a sympy expression, whose symbols the node's `sources` have as their values or sizes
    then: int
    otherwise: int


@dataclass(frozen=True)
class Loop:
    """Its node takes the first values of what it carries, and those after a round, with whether that came back.

    The first node of the way `body` gives the values that a round begins with. A round that does not come back has no
    effect: the nodes after the loop make it again.
    """

    body: int
    writes: bool  # whether a round may change tensors in place


class Undecidable(Exception):
    """A decision that cannot be followed. `reason` goes on from the model's name."""

    def __init__(self, reason: str, place: Problem, hint: str) -> None:
        super().__init__(reason, place, hint)
        self.reason, self.place, self.hint = reason, place, hint


def way_of(node: fx.Node) -> int | None:
    return node.meta.get("way")


def branch_of(node: fx.Node) -> Branch | Loop | None:
    return node.meta.get("branch")


def sources_of(node: fx.Node) -> Iterator[tuple[sympy.Symbol, int | None]]:
    """The symbols that can be read off a node's result: each is the length of an axis, or else the result itself."""
    value = node.meta.get("val")
    for axis, number in enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]:
        if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
            expr = number.node._expr
            if isinstance(expr, sympy.Eq) and expr.rhs == 1 and node.target is torch.ops.aten.item.default:
                expr = expr.lhs  # export's form for the item of a boolean tensor
            if isinstance(expr, sympy.Symbol):
                yield expr, axis
