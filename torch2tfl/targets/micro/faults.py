"""Where the optimised kernels that boards run, Arm's CMSIS-NN and Cadence's for Xtensa, part from the reference ones.

The reference kernels run all of these, so they are warnings. The rewrites in `workarounds.py` avoid each.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tflite import ActivationFunctionType

from torch2tfl.fileformat.reader import File, Operator, Tensor
from torch2tfl.ir import ACTIVATIONS, Role
from torch2tfl.ops.layers import same_padding
from torch2tfl.ops.roles import operand
from torch2tfl.targets.kernel_table import findings, rank_of
from torch2tfl.targets.limits import Finding

MOST_AXES = 4
_INTEGERS = ("int8", "int16")
_ANY = ("float32", "int32", "int64", *_INTEGERS)
_FEWER_AXES = {  # whose kernel, and in which dtypes
    **dict.fromkeys(("BATCH_MATMUL", "FULLY_CONNECTED", "MAXIMUM", "MINIMUM"), ("CMSIS-NN", _ANY)),
    **dict.fromkeys(("PAD", "PADV2", "TRANSPOSE"), ("CMSIS-NN", ("int8",))),
    **dict.fromkeys(("ADD", "SUB"), ("Xtensa", _INTEGERS)),
}
_FUSED = {getattr(ActivationFunctionType, name): name for name in ACTIVATIONS}
_THIN = 16  # input channels, up to which CMSIS-NN has a kernel of its own for a transposed convolution
_REMEDY = "A conversion with --target micro avoids this."


class Axis(NamedTuple):
    """The height or the width of a convolution."""

    given: int
    result: int
    taps: int
    stride: int
    dilation: int = 1

    @property
    def excess(self) -> int:
        """How much further the windows reach than the input is long. It is negative if they leave some of it out."""
        return (self.result - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.given


def takes_fewer_axes(name: str, dtype: str) -> bool:
    return name in _FEWER_AXES and dtype in _FEWER_AXES[name][1]


def dense_needs_matrix(dtype: str, rank: int, depth: int) -> bool:
    """In int8 and on more axes, CMSIS-NN asserts that other operators have asked for scratch buffers before it."""
    return rank < 2 or rank > (2 if dtype == "int8" and depth % 4 == 0 else MOST_AXES)


def ignores_stride(axes: Sequence[Axis]) -> bool:
    """Xtensa runs every filter of one tap on all pixels."""
    return all(axis.taps == 1 for axis in axes) and any(axis.result != axis.given for axis in axes)


def lacks_scratch(axes: Sequence[Axis]) -> bool:
    """Xtensa reserves no buffer for a filter that is larger than its input, and uses one all the same."""
    return any(axis.taps > axis.given for axis in axes) and all(axis.dilation == 1 for axis in axes)


def misses_right_edge(axes: Sequence[Axis], channels: int) -> bool:
    """For a single row, CMSIS-NN's int8 kernel for Helium assumes that one tap is the first to reach the padding."""
    rows, columns = axes
    if (rows.given, rows.taps, columns.dilation) != (1, 1, 1) or columns.taps == 1 or columns.stride * channels % 4:
        return False
    return columns.stride > 1 and columns.excess not in (0, 1, 2)


def misplaces_rows(axes: Sequence[Axis], channels: int, padding: str) -> bool:
    """CMSIS-NN's int8 transposed convolution writes out a whole stride of rows for each row that it reads."""
    rows, columns = axes
    if channels > _THIN and max(rows.stride, columns.stride) <= 2:
        return False
    top, left = (crop(axis, padding) for axis in axes)
    height, width = ((axis.given - 1) * axis.stride + max(axis.taps, axis.stride) for axis in axes)
    fits = rows.given * rows.stride <= top + rows.result <= height and left + columns.result <= width
    return bool(top % rows.stride or not fits or columns.stride > max(columns.taps, rows.stride))


def loses_its_row(shape: Sequence[int], other: Sequence[int]) -> bool:
    """CMSIS-NN's int8 MAXIMUM and MINIMUM step too far in an operand that has one number for each row of an image."""
    (*_, height, width, channels), (*_, other_width, _) = (1, 1, 1, *shape), (1, 1, *other)
    return height > 1 and width == channels == 1 and other_width > 1


def crop(axis: Axis, padding: str) -> int:
    """What a transposed convolution drops before the axis."""
    return same_padding(axis.result, axis.taps, axis.stride)[0] * (padding == "SAME")


def unsaturated(activation: str, dtype: str, scale: float, zero_point: int) -> tuple[int | None, int | None]:
    """The least and the greatest integer that an activation leaves, each only if the dtype holds one beyond it."""
    end = 2**7 if dtype == "int8" else 2**15
    low, high = (bound / scale + zero_point for bound in ACTIVATIONS.get(activation, (-math.inf, math.inf)))
    return round(low) if low > 0.5 - end else None, round(high) if high < end - 1.5 else None


def warnings(file: File) -> Iterator[Finding]:
    return findings(file.operators(), lambda operator: (fault := _fault(operator)) and f"{fault} {_REMEDY}")


def _fault(operator: Operator) -> str | None:
    name, x, weights = operator.name, operand(operator), operand(operator, Role.WEIGHTS)
    if not x or not operator.outputs:
        return None
    if takes_fewer_axes(name, x.dtype) and rank_of(operator) > MOST_AXES:
        return f"{_FEWER_AXES[name][0]}'s {name} takes at most {MOST_AXES} axes of {x.dtype}."
    y = operator.input(1) if name in ("MAXIMUM", "MINIMUM") and x.dtype == "int8" else None
    if y and (loses_its_row(x.shape, y.shape) or loses_its_row(y.shape, x.shape)):
        return f"CMSIS-NN's int8 {name} is wrong where an operand is broadcast along just its last two axes."
    if name == "FULLY_CONNECTED" and weights:
        return _dense(operator, x, weights)
    if not weights or x.dtype not in _INTEGERS or {x.ndim, weights.ndim, operator.outputs[0].ndim} != {4}:
        return None
    check = {"CONV_2D": _convolution, "TRANSPOSE_CONV": _transposed}.get(name)
    return check(operator, x, weights) if check else None


def _dense(operator: Operator, x: Tensor, weights: Tensor) -> str | None:
    if x.dtype in _INTEGERS and weights.scales.size > 1:
        refusal = ", and CMSIS-NN refuses them in 16 bits" * (x.dtype == "int16")
        return f"Xtensa's FULLY_CONNECTED ignores per-channel scales{refusal}."
    if x.dtype == "int16" and _bias_dtype(operator) == "int32":
        return "The 16-bit FULLY_CONNECTED of CMSIS-NN and of Xtensa reads its bias as int64, and this one is int32."
    if weights.shape and dense_needs_matrix(x.dtype, operator.outputs[0].ndim, weights.shape[-1]):
        return "CMSIS-NN's FULLY_CONNECTED may abort where its result does not have two axes."
    return None


def _convolution(operator: Operator, x: Tensor, weights: Tensor) -> str | None:
    axes = _axes(operator, x, weights)
    if x.shape[3] != weights.shape[3]:
        return "Xtensa's quantized CONV_2D has no groups, nor has CMSIS-NN's in 16 bits."
    if x.dtype == "int8" and misses_right_edge(axes, x.shape[3]):
        return "With Helium, CMSIS-NN is wrong at the end of this strided 1-D convolution."
    if x.dtype == "int16" and _bias_dtype(operator) == "int32":  # Xtensa leaves it to the reference kernel
        return None
    if ignores_stride(axes):
        return "Xtensa's quantized CONV_2D ignores the stride of a filter of one tap."
    if lacks_scratch(axes):
        return "Xtensa's quantized CONV_2D overwrites other tensors where the filter is larger than the input."
    if x.dtype == "int16" and any(axis.dilation > 1 and axis.taps > 1 for axis in axes):
        return "Xtensa's 16-bit CONV_2D ignores dilation."
    return None


def _transposed(operator: Operator, x: Tensor, weights: Tensor) -> str | None:
    y, options = operator.outputs[0], operator.options
    activation = _FUSED.get(options.get("FusedActivationFunction"))
    encoding = (float(y.scales[0]), int(y.zero_points[0])) if y.scales.size and y.zero_points.size else (0, 0)
    if activation and 0 < encoding[0] < math.inf and unsaturated(activation, y.dtype, *encoding) != (None, None):
        return "CMSIS-NN and Xtensa ignore an activation that is fused into a quantized TRANSPOSE_CONV."
    padding = "VALID" if options.get("Padding") else "SAME"
    if x.dtype == "int8" and misplaces_rows(_axes(operator, x, weights), x.shape[3], padding):
        return "CMSIS-NN's int8 TRANSPOSE_CONV is wrong with this stride and padding."
    return None


def _axes(operator: Operator, x: Tensor, weights: Tensor) -> list[Axis]:
    def step(name: str) -> int:
        return max(operator.options.get(name, 1), 1)

    y = operator.outputs[0]
    return [
        Axis(x.shape[at], y.shape[at], weights.shape[at], step(f"Stride{side}"), step(f"Dilation{side}Factor"))
        for at, side in ((1, "H"), (2, "W"))
    ]


def _bias_dtype(operator: Operator) -> str | None:
    bias = operand(operator, Role.BIAS)
    return bias.dtype if bias else None
