"""The scales of a matrix of weights, and rounding it to the nearest integers."""

import torch
from torch import Tensor

CHUNK = 2**17  # weights worked on at once, so that the temporaries stay in the cache
_FIT = (8.6, 8.1, 7.6, 7.2, 6.8)  # where the 4-bit search tries a block's most negative weight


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
