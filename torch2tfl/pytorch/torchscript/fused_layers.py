"""The fused transformer layers that a trace records without gradients, from ordinary operators."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_PADDING = 1  # the kind of mask that has a row for each sequence


def attention(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any) -> tuple[Tensor, Any]:
    in_weight, in_bias, out_weight, out_bias, mask, need_weights, average, mask_kind = rest
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = (q * (width // heads) ** -0.5) @ k.transpose(2, 3)
    if mask is not None:  # the kernel takes any value but zero to hide a position
        scores = scores.masked_fill((mask[:, None, None] if mask_kind == _PADDING else mask) != 0, -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average else weights) if need_weights else None


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (gelu, norm_first, eps), (mask, mask_kind) = rest[:4], rest[4:7], rest[15:]
    first_norm, second_norm, widen, narrow = rest[7:9], rest[9:11], rest[11:13], rest[13:15]

    def attend(x: Tensor) -> Tensor:
        return attention(x, x, x, width, heads, *projections, mask, False, False, mask_kind)[0]

    def feed(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *widen)
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), *narrow)

    for step, (weight, bias) in ((attend, first_norm), (feed, second_norm)):
        if norm_first:
            x = x + step(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + step(x), [width], weight, bias, eps)
    return x
