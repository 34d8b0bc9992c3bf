"""GPTQ: rounding a matrix of weights so that the errors cancel on the inputs that it will meet."""

import torch
from torch import Tensor

from torch2tfl.quantize import rounding

_BATCH = 48  # columns rounded between updates of all the others


def compensated(matrix: Tensor, scales: Tensor, limits: tuple[int, int], covariance: Tensor, groups: int) -> Tensor:
    """Round column by column, letting those still to come make up for the error, as far as their inputs correlate.

    This is the LDL form. `covariance` is [groups * blocks, width, width], or has one block that serves for all.
    """
    (count, columns), width = matrix.shape, covariance.shape[-1]

    def by_block(x: Tensor, fill: float) -> Tensor:
        x = torch.nn.functional.pad(x, (0, -columns % width), value=fill)
        return x.reshape(groups, count // groups, -1, width).permute(0, 2, 3, 1).flatten(0, 1)

    weights, steps = by_block(matrix, 0), by_block(scales.repeat_interleave(columns // scales.shape[1], 1), 1e-20)
    # The strongest inputs go first, while there are the most others to make up for them.
    order = covariance.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    each, back = torch.arange(len(order))[:, None], order.flip(1)
    factor, failed = torch.linalg.cholesky_ex(covariance[each[..., None], back[:, :, None], back[:, None]])
    if failed.any():
        return rounding.nearest(matrix, scales, limits)
    feed = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).flip(1, 2).mT.expand(len(weights), -1, -1)
    each = torch.arange(len(weights))[:, None]
    weights, steps = weights[each, order], steps[each, order]
    errors, result = torch.empty_like(weights), torch.empty_like(weights, dtype=torch.int8)
    for start in range(0, width, _BATCH):
        batch = slice(start, start + _BATCH)
        wanted = weights[:, batch].baddbmm(feed[:, batch, :start], errors[:, :start])
        near, recent = feed[:, batch, batch].contiguous(), torch.zeros_like(wanted)
        columns_of = (x.split(1, 1) for x in (wanted, near, weights[:, batch], steps[:, batch], recent))
        for q, share, weight, step, error in zip(*columns_of, strict=True):
            q.add_(share @ recent).div_(step).round_().clamp_(*limits)
            torch.addcmul(weight, q, step, value=-1, out=error)
        errors[:, batch], result[each, order[:, batch]] = recent, wanted.to(torch.int8)
    return result.unflatten(0, (groups, -1)).permute(0, 3, 1, 2).reshape(count, -1)[:, :columns]
