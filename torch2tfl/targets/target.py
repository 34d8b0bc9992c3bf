"""What a conversion does for the sake of one kind of device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch2tfl.errors import Problem
from torch2tfl.ops.graph import Graph
from torch2tfl.targets.limits import Runtime

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Target:
    """Rewrites never refuse: what they leave is named when the file is held against `runtimes`."""

    runtimes: tuple[Runtime, ...] = ()
    adapt: Callable[[Graph], Graph] = lambda graph: graph  # the float graph, which fits the builtin kernels
    finish: Callable[[Graph], Graph] = lambda graph: graph  # after quantization
    arrange: Callable[[Graph], Graph] = lambda graph: graph  # last of all, once no more nodes are added
    doubts: Callable[[Graph], list[Problem]] = lambda graph: []  # warnings from reading the adapted graph
    watch: Callable[[Graph, Sequence[Tensor]], list[Problem]] | None = None  # warnings from running it
    xnnpack: bool = True  # whether forms that suit XNNPACK are worth having
    in_place: bool = True  # whether the builtin kernels that overwrite their inputs may run the file
    mixes: bool = True  # whether layers with float activations keep their 8-bit weights
    int4: bool = True  # whether a file with blocks of 4-bit weights can be loaded without a crash

    def then(self, other: Target) -> Target:
        """For a file that must suit both. Of `other`, only the runtimes, `adapt` and `finish` count."""
        return replace(
            self,
            runtimes=self.runtimes + other.runtimes,
            adapt=lambda graph: other.adapt(self.adapt(graph)),
            finish=lambda graph: other.finish(self.finish(graph)),
        )
