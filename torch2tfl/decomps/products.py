"""Matrix products. All become BATCH_MATMUL or FULLY_CONNECTED; later passes choose between the two."""

from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing.tensor import is_constant
from torch2tfl.ir.sizes import same
from torch2tfl.ops import tfl


@register_decomp(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default, aten.vdot)
def matmul(x: Tensor, y: Tensor) -> Tensor:
    if y.ndim == 1:
        return matmul(x, y[:, None]).squeeze(-1)
    if x.ndim == 1:
        return matmul(x[None], y).squeeze(-2)
    if same(x.shape[-1], 0):
        return x.sum(-1, keepdim=True, dtype=x.dtype) * y.sum(-2, keepdim=True, dtype=x.dtype)
    return tfl.batch_matmul(x, y)


@register_decomp(aten.linear.default)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.is_floating_point() and x.ndim > 1 and weight.ndim == 2 and is_constant(weight) and weight.numel():
        if bias is None or (is_constant(bias) and bias.shape == weight.shape[:1]):
            return tfl.fully_connected(x, weight, bias)
        return tfl.fully_connected(x, weight) + bias
    product = matmul(x, weight.t())
    return product if bias is None else product + bias


def _blend(start: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With a `beta` of 0, even a NaN in `start` is ignored."""
    product = product * torch.scalar_tensor(alpha, dtype=product.dtype)
    return product if beta == 0 else product + start * torch.scalar_tensor(beta, dtype=product.dtype)


@register_decomp(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def addmm(start: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _blend(start, matmul(x, y), beta, alpha)


@register_decomp(aten.addbmm.default)
def addbmm(start: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _blend(start, matmul(x, y).sum(0, dtype=x.dtype), beta, alpha)
