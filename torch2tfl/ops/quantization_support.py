"""Which quantized kernels a runtime has. A target states it, and the quantizer goes by it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch2tfl.ir import IntegerKernel, Node, Op, Scale
from torch2tfl.ir.lazy import torch
from torch2tfl.ops.kernel_speeds import CPU, Speeds


@dataclass(frozen=True)
class QuantizedKernels:
    """By default LiteRT's, which are the declared ones."""

    overrides: Mapping[Op, IntegerKernel] = field(default_factory=dict)
    hybrid: bool = True  # whether any kernel takes float activations with integer weights
    blockwise: bool = True  # whether a file with blocks of 4-bit weights can be loaded
    per_channel_dense: bool = True  # whether a dense layer with a scale for each row is as good as one without
    speeds: Speeds = CPU

    def of(self, node: Node) -> IntegerKernel | None:
        return self.overrides.get(node.op, node.op.integer)

    def picks(self, node: Node) -> bool:
        """Whether the node only chooses among floats, so that rounding before it is the same as rounding after."""
        kernel = self.of(node)
        return bool(kernel and kernel.scale is Scale.PICKED and node.out.dtype == torch.float32)

    def __and__(self, other: "QuantizedKernels") -> "QuantizedKernels":
        return QuantizedKernels(
            {**self.overrides, **other.overrides},
            self.hybrid and other.hybrid,
            self.blockwise and other.blockwise,
            self.per_channel_dense and other.per_channel_dense,
            other.speeds if self.speeds is CPU else self.speeds,
        )
