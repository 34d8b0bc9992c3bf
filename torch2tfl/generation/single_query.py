"""Attention of one query, in a form that reads a cache where it lies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch2tfl.generation.attention import MASKED
from torch2tfl.ir.sizes import is_one

_PRODUCTS = (torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class SingleQuery(TorchFunctionMode):
    """XNNPACK repacks the right side of a BATCH_MATMUL at every call. For one row, MUL and SUM take half as long."""

    def __init__(self) -> None:
        super().__init__()
        self._unpadded: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention and len(args) == 3 and _is_row(*args[:2]):
            # Zeros that fill heads up for other kernels add nothing, and would cost a copy of the cache.
            query, key, value = args[0], *(self._unpadded.get(x, x) for x in args[1:])
            result = _attention(query, key, value, **kwargs)
            return torch.nn.functional.pad(result, (0, args[2].shape[-1] - value.shape[-1]))
        if func in _PRODUCTS and len(args) == 2 and not kwargs and _is_row(*args):
            return _product(*args)
        result = func(*args, **kwargs)
        if func is torch.nn.functional.pad and _appends_zeros(*args[1:], **kwargs):
            self._unpadded[result] = args[0]
        return result


def _appends_zeros(pad: Sequence[int], mode: str = "constant", value: float | None = None) -> bool:
    return len(pad) == 2 and pad[0] == 0 <= pad[1] and mode == "constant" and not value


def _is_row(x: Tensor, y: Tensor) -> bool:
    return x.ndim == y.ndim > 2 and is_one(x.shape[-2]) and x.shape[:-2] == y.shape[:-2]


def _product(row: Tensor, matrix: Tensor) -> Tensor:
    """On four axes, as the cache has: that undoes a model's merging of batch and heads, which would be a copy."""
    front = (None,) * (4 - matrix.ndim)
    if is_one(matrix.stride(-2)):  # keys, which the model has transposed
        result = (matrix.mT[front] * row[front]).sum(-1).unsqueeze(-2)
    else:
        result = (matrix[front] * row.mT[front]).sum(-2, keepdim=True)
    return result[(0,) * len(front)]


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, scale: float | None = None, **_: Any
) -> Tensor:
    query = query[..., : key.shape[-1]] * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = (key * query).sum(-1)
    if attn_mask is not None:
        bias = attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, 0.0, MASKED)
        scores = scores + bias.squeeze(-2)
    return (value * scores.softmax(-1).unsqueeze(-1)).sum(-2, keepdim=True)
