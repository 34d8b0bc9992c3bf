"""Norms of vectors, and distances between them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch2tfl.decomps.operands import promote, replaced
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing import regions
from torch2tfl.ir.sizes import broadcast_shapes, known, numel, static

MOST_DIFFERENCES = 2**22  # elements held at once; beyond that, distances are summed a coordinate at a time


@register_decomp(aten.linalg_vector_norm.default)
def vector_norm(
    x: Tensor,
    order: float = 2,
    dims: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dims or (), keepdim)
    return _root(_power(x, order).sum(dims, keepdim), order)


def _power(x: Tensor, order: float) -> Tensor:
    return (x != 0).float() if order == 0 else (x if order % 2 == 0 else x.abs()) ** order


def _root(total: Tensor, order: float) -> Tensor:
    if order < 0:  # a zero among the elements makes the total infinite, which builtin kernels clamp
        return torch.where(total > 3e38, 0, total ** (1 / order))
    return total ** (1 / order) if order else total


@register_decomp(aten.cdist.default, aten._cdist_forward.default)
def cdist(x: Tensor, y: Tensor, order: float = 2, mode: int | None = None) -> Tensor:
    """Euclidean distances come from a matrix product when PyTorch's do, or may: for more than 25 points."""
    few = known(x.shape[-2] <= 25) and known(y.shape[-2] <= 25)
    if order == 2 and (mode == 1 or (not mode and not few)):
        # Distances do not depend on the origin, and one amid the points loses the fewest digits.
        centre = y.mean(-2, keepdim=True)
        x, y = x - centre, y - centre
        squares = x.square().sum(-1, keepdim=True) + y.square().sum(-1).unsqueeze(-2)
        return (squares + (x * -2) @ y.mT).relu().sqrt()
    count = numel([*x.shape, y.shape[-2]])
    if known(x.shape[-1] <= 16) or (static(count) and count <= MOST_DIFFERENCES):
        return vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, [-1])

    def step(totals: Sequence[Tensor], coordinates: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        gap = coordinates[0].unsqueeze(-1) - coordinates[1].unsqueeze(-2)
        return [totals[0].maximum(gap.abs()) if math.isinf(order) else totals[0] + _power(gap, order)], []

    zeros = torch.zeros_like(x[..., :1] + y[..., :1].mT)
    (total,), _ = regions.scan(step, [zeros], [x.movedim(-1, 0), y.movedim(-1, 0)])
    return total if math.isinf(order) else _root(total, order)


@register_decomp(aten.pdist.default, aten._pdist_forward.default)
def pdist(x: Tensor, order: float = 2) -> Tensor:
    at = torch.arange(x.shape[0], dtype=torch.int32)
    if static(x.shape[0]) and x.shape[0] <= 512:
        rows, columns = torch.triu_indices(x.shape[0], x.shape[0], 1)
    else:
        rows, columns = (at[:, None] < at).nonzero().unbind(1)
    pairs = (rows * x.shape[0] + columns).view(x.shape[0] * (x.shape[0] - 1) // 2)
    return cdist(x, x, order, mode=2).flatten().index_select(0, pairs)


@register_decomp(aten.cosine_similarity.default)
def cosine_similarity(x: Tensor, y: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Each side is normalised before it is broadcast, except along `dim`, where the copies count in its norm."""
    x, y = promote(x, y)
    shape = broadcast_shapes(x.shape, y.shape)

    def unit(z: Tensor) -> Tensor:
        own = [*[1] * (len(shape) - z.ndim), *z.shape]
        z = z.expand(replaced(own, dim % len(shape), shape[dim])) if shape else z
        return z / torch.linalg.vector_norm(z, 2, dim, keepdim=True).clamp(min=eps)

    return (unit(x) * unit(y)).sum(dim)
