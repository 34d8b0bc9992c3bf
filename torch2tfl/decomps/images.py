"""What pooling and resizing share: 1 to 3 axes on the runtime's 2-D kernels, and weighted sums along an axis."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torch2tfl.decomps.tracing.tensor import is_constant
from torch2tfl.ir.sizes import Size, static
from torch2tfl.ops import tfl

Step = TypeVar("Step")
LARGEST_MATRIX = 2**17  # beyond this many weights, a product with mostly zeros is slower than gathering


def channels_last(x: Tensor, rank: int) -> Tensor:
    """[batch, *sizes, channels], from a tensor with `rank` spatial axes that may lack the batch."""
    return x.view([*[1] * (rank + 2 - x.ndim), *x.shape]).movedim(1, -1)


def channels_first(y: Tensor, like: Tensor) -> Tensor:
    return y.movedim(-1, 1).view([*like.shape[: like.ndim - y.ndim + 2], *y.shape[1:-1]])


def by_planes(x: Tensor, steps: Sequence[Step], idle: Step, kernel: Callable[[Tensor, list[Step]], Tensor]) -> Tensor:
    """Apply a separable NHWC kernel with a step for each spatial axis. `idle` leaves an axis of size 1 as it is."""
    if len(steps) == 2:
        return kernel(x, list(steps))
    if len(steps) == 3:
        x = kernel(x.flatten(0, 1), list(steps[1:])).unflatten(0, x.shape[:2])
    y = kernel(x.flatten(2).unsqueeze(1), [idle, steps[0]])
    return y.view([x.shape[0], y.shape[2], *x.shape[2:]])


def positions(count: Size) -> Tensor:
    return torch.arange(count, dtype=torch.int32)


def along(table: Tensor, axis: int, rank: int) -> Tensor:
    """A table shaped to broadcast against a tensor of `rank` axes, from `axis` on."""
    return table.view([*[1] * axis, *table.shape, *[1] * (rank - axis - table.ndim)])


def multiply(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Along `axis`, by a matrix of [new size, old size]."""
    return torch.nn.functional.linear(x.movedim(axis, -1), matrix).movedim(-1, axis)


def weighted_sum(x: Tensor, axis: int, index: Tensor, weights: Tensor) -> Tensor:
    """`y[i] = sum(weights[tap, i] * x[index[tap, i]])` along `axis`."""
    size, count = x.shape[axis], index.shape[1]
    if static(size, count) and size * count <= LARGEST_MATRIX and is_constant(index) and is_constant(weights):
        return multiply(x, axis, torch.zeros(count, size).scatter_add(1, index.t().long(), weights.t()))
    return (tfl.gather(x, index, axis=axis) * along(weights, axis, x.ndim + 1)).sum(axis)
