"""What rules do to their arguments first: type promotion, and axes as plain non-negative numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from torch2tfl.decomps.tracing.tensor import narrow_dtype

Operand = Any  # a tensor or a number, which may be symbolic


def common_dtype(*operands: Operand, floating: bool = False) -> torch.dtype:
    """PyTorch's promotion. With `floating`, integers and booleans become floats, as in `sin` and `/`."""
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor)}
    if len(dtypes) == 1 and torch.float32 in dtypes and not any(isinstance(x, complex) for x in operands):
        return torch.float32
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.INT_TO_FLOAT if floating else ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return narrow_dtype(elementwise_dtypes(*operands, type_promotion_kind=kind)[1])


def as_tensor(x: Operand, dtype: torch.dtype) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.scalar_tensor(x, dtype=dtype)
    return x if x.dtype == dtype else x.to(dtype)


def promote(*operands: Operand, floating: bool = False) -> list[Tensor]:
    """The operands as tensors of their common dtype."""
    dtype = common_dtype(*operands, floating=floating)
    return [as_tensor(x, dtype) for x in operands]


def axis_of(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def axes_of(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """As reductions take them: none at all means all. A tensor of rank 0 has none."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted({dim % rank for dim in dims}) if dims and rank else list(range(rank))


def replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def per_axis(numbers: Any, count: int) -> list[Any]:
    """A stride, a window or the like, which may be given once for all axes."""
    numbers = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    return numbers * count if len(numbers) == 1 else numbers
