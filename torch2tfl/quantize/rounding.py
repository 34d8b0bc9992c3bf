"""From a matrix of weights to integers and scales."""

import torch
from torch import Tensor

CHUNK = 2**17  # weights worked on at once, so that the temporaries stay in the cache
_FIT = (8.6, 8.1, 7.6, 7.2, 6.8)  # where the 4-bit search tries a block's most negative weight
_BATCH = 48  # columns rounded between updates of all the others


def row_peaks(matrix: Tensor) -> Tensor:
    """[rows, 1]"""
    return torch.maximum(matrix.amax(1, keepdim=True), -matrix.amin(1, keepdim=True))


def row_scales(peaks: Tensor) -> Tensor:
    """For 8 bits."""
    return peaks.clamp(min=max(float(peaks.max()) * 1e-6, 1e-12)) / 127


def block_scales(matrix: Tensor, size: int, importance: Tensor | None) -> Tensor:
    """[rows, blocks], for 4 bits: the float16 numbers that give the least squared error, weighted by column."""
    weight = (torch.ones(matrix.shape[1]) if importance is None else importance / importance.max()).view(-1, size)
    found = []
    for rows in matrix.split(max(CHUNK // matrix.shape[1], 1)):
        blocks = rows.unflatten(1, (-1, size))
        reach = torch.maximum(blocks.amax(2, keepdim=True) * (8 / 7), -blocks.amin(2, keepdim=True)).clamp(min=1e-20)
        best, most, weighted = reach[..., 0] / 8, torch.zeros(()), blocks * weight
        for fit in _FIT:
            q = (blocks * (fit / reach)).round_().clamp_(-8, 7)
            overlap, energy = (weighted * q).sum(2), q.square_().mul_(weight).sum(2).clamp(min=1e-30)
            explained = overlap.square() / energy  # by the least-squares scale for these integers
            best, most = torch.where(explained > most, overlap / energy, best), torch.maximum(explained, most)
        found.append(best)
    return torch.cat(found).clamp(2**-24, 65504).half()


def nearest(matrix: Tensor, scales: Tensor, limits: tuple[int, int]) -> Tensor:
    result, step = torch.empty(matrix.shape, dtype=torch.int8), max(CHUNK // matrix.shape[1], 1)
    for rows, steps, out in zip(*(x.split(step) for x in (matrix, scales, result)), strict=True):
        out.copy_((rows.unflatten(1, (steps.shape[1], -1)) / steps[..., None]).round_().clamp_(*limits).flatten(1))
    return result


def compensated(matrix: Tensor, scales: Tensor, limits: tuple[int, int], covariance: Tensor, groups: int) -> Tensor:
    """Round column by column, letting those still to come make up for the error, as far as their inputs correlate.

    This is GPTQ in its LDL form. `covariance` is [groups * blocks, width, width], or has one block that serves for all.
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
        return nearest(matrix, scales, limits)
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
