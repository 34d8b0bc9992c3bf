"""Scaled dot-product attention."""

import torch
from torch import Tensor

from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.ir.sizes import same


@register_decomp(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    scores = _scores(query, key, causal, scale)
    if mask is None:
        return _weights(scores, dropout) @ value
    # A row that may attend to nothing gives zeros in PyTorch, where SOFTMAX would give NaN.
    allowed = mask if mask.dtype == torch.bool else mask > -torch.inf
    alive = allowed.any(-1, keepdim=True)
    bias = torch.where(allowed | ~alive, 0.0, -torch.inf) if mask is allowed else torch.where(alive, mask, 0.0)
    return (_weights(scores + bias, dropout) @ value) * alive


def _scores(query: Tensor, key: Tensor, causal: bool, scale: float | None) -> Tensor:
    factor = torch.scalar_tensor(query.shape[-1]).rsqrt() if scale is None else scale
    scores = (query * factor) @ key.mT
    if not causal:
        return scores
    rows, columns = (torch.arange(size, dtype=torch.int32) for size in scores.shape[-2:])
    return scores + torch.where(columns <= rows[:, None], 0.0, -torch.inf)


def _weights(scores: Tensor, dropout: float) -> Tensor:
    return torch.dropout(scores.softmax(-1), dropout, train=True) if dropout else scores.softmax(-1)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """A later pass multiplies by the shared heads without these copies."""
    if same(x.shape[-3], heads):
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], -1, -1).flatten(-4, -3)


@register_decomp(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The second result, which is seldom read and then pruned, is each row's logsumexp, or 0 for a row masked whole."""
    result = attention(query, key, value, attn_mask, dropout, causal, scale=scale, enable_gqa=True)
    scores = _scores(query, _for_each_head(key, query.shape[-3]), causal, scale)
    if attn_mask is None:
        return result, scores.logsumexp(-1)
    return result, torch.where((attn_mask > -torch.inf).any(-1), (scores + attn_mask).logsumexp(-1), 0.0)


@register_decomp(aten._safe_softmax.default)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.where((x > -torch.inf).any(dim, keepdim=True), x.softmax(dim, dtype), 0.0)
