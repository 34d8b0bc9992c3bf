"""Attention over a long cache, in the form that LiteRT runs fastest."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

MASKED = -1e30  # finite, so that a row of padding gives no NaN, which would reach the cache
_HARMLESS = ("position_ids", "cache_position")


@contextlib.contextmanager
def over_the_cache() -> Iterator[None]:
    """Within, models that use transformers' standard attention get this one. The others keep their own."""
    standard = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        mask = args[0] if args else kwargs.get("attention_mask")
        extras = [x for name, x in kwargs.items() if name not in (*_HARMLESS, "attention_mask")]
        if mask is None or len(args) > 1 or kwargs.get("softcap") or any(map(torch.is_tensor, extras)):
            return standard(module, query, key, value, *args, **kwargs)
        return _attention(query, key, value, mask, kwargs.get("scaling")).transpose(1, 2).contiguous(), None

    ALL_ATTENTION_FUNCTIONS["sdpa"] = attention
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = standard


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """The heads of a group are further rows of one product, so the cache is not copied for each."""
    batch, heads, count, size = query.shape
    rows = (query * (size**-0.5 if scale is None else scale)).reshape(batch, key.shape[1], -1, size)
    bias = torch.where(mask, 0.0, MASKED) if mask.dtype == torch.bool else mask
    scores = _product(rows, key.mT, count)
    weights = (scores.reshape(batch, heads, count, -1) + bias).softmax(-1).reshape(scores.shape)
    return _product(weights, value, count).reshape(batch, heads, count, -1)


def _product(rows: Tensor, cache: Tensor, tokens: int) -> Tensor:
    """XNNPACK packs a copy of the right side on each call. For one token that costs more than the product."""
    return (cache.mT @ rows.mT).mT if tokens == 1 else rows @ cache
