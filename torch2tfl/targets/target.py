"""What a conversion does for the sake of one kind of device."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch2tfl.errors import Problem
from torch2tfl.ir import Graph, Pass
from torch2tfl.ir.lazy import Tensor
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.targets.limits import Consequence, Runtime

# Warnings about the float graph, from reading it or from running it on some examples.
Lint = Callable[[Graph, Sequence[Sequence[Tensor]]], list[Problem]]


@dataclass(frozen=True)
class Target:
    """Its passes never refuse: what they leave is named when the file is held against `runtimes`."""

    runtimes: tuple[Runtime, ...] = ()
    before_fitting: tuple[Pass, ...] = ()  # these see the graph before it is fitted to the builtin kernels
    before_quantization: tuple[Pass, ...] = ()
    after_quantization: tuple[Pass, ...] = ()
    before_writing: tuple[Pass, ...] = ()  # these copy or reorder nodes on purpose, which a later rule would undo
    lints: tuple[Lint, ...] = ()
    kernels: QuantizedKernels = field(default_factory=QuantizedKernels)
    xnnpack: bool = True  # whether forms that suit XNNPACK are worth having
    streams: bool = True  # whether BATCH_MATMUL is as fast as FULLY_CONNECTED, so that weights may be its left side
    optimised_kernels: bool = True  # whether the file is verified with XNNPACK, rather than with the reference kernels
    clients: bool = True  # whether apps run the file through LiteRT's client libraries
    in_place: bool = True  # whether the builtin kernels that overwrite their inputs may run the file

    @property
    def devices(self) -> list[Runtime]:
        """The runtimes that were asked for, beside the builtin kernels that every file must suit."""
        return [runtime for runtime in self.runtimes if runtime.consequence is not Consequence.UNCONVERTIBLE]

    def __and__(self, other: Target) -> Target:
        """For a file that must suit both."""
        pairs = ((getattr(self, one.name), getattr(other, one.name)) for one in dataclasses.fields(self))
        return Target(*(a + b if isinstance(a, tuple) else a & b for a, b in pairs))  # type: ignore[arg-type]


def choose(
    name: str = "cpu", min_runtime: str | None = None, integer_only: bool = False, float16: bool = False
) -> Target:
    """Every file must suit the builtin kernels too, as those verify it and take what an accelerator leaves."""
    names = [name] * (name != "cpu") + ["old"] * (min_runtime is not None)
    cpu, *others = (importlib.import_module(f"{__package__}.{one}.target") for one in ("cpu", *names))
    targets = [one.TARGET for one in others]
    if float16:
        permitted = importlib.import_module(f"{__package__}.float16.target")
        targets.append(permitted.BESIDE_THE_GPU if name == "gpu" else permitted.TARGET)
    return cpu.around(targets, integer_only)
