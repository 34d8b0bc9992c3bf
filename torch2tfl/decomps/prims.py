"""The primitives that PyTorch's own decompositions end in, as the ATen operators that mean the same."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import as_tensor, common_dtype
from torch2tfl.decomps.registry import register_decomp
from torch2tfl.ir.sizes import Size

aten, prims = torch.ops.aten, torch.ops.prims

_SAME_NAME = """
abs acos acosh add amax amin asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor cat
ceil cos cosh digamma eq erf erfc exp exp2 expm1 floor fmod gcd ge gt hypot imag isfinite le lgamma log log10 log1p
log2 lt maximum minimum mul ne neg nextafter pow real reciprocal remainder round rsqrt sign signbit sin sinh sqrt
squeeze sub tan tanh trunc where"""
for _name in _SAME_NAME.split():
    register_decomp(getattr(prims, _name))(getattr(aten, _name))

register_decomp(prims.clone, prims.view_of)(lambda x, **_: x)
register_decomp(prims.reshape)(lambda x, shape: x.reshape(shape))
register_decomp(prims.transpose)(lambda x, perm: x.permute(perm))
register_decomp(prims.rev)(lambda x, dims: x.flip(dims))
register_decomp(prims.fill)(lambda x, number: torch.full_like(x, number))
register_decomp(prims.collapse, prims.collapse_view)(lambda x, start, end: x.flatten(start, end))
register_decomp(prims.split_dim)(lambda x, dim, outer: x.unflatten(dim, (outer, -1)))
register_decomp(prims.as_strided)(lambda x, *layout: x.as_strided(*layout))
register_decomp(prims.convert_element_type)(as_tensor)
register_decomp(prims.copy_to)(lambda x, source: x.copy_(source))
register_decomp(prims.sum)(lambda x, dims, **_: x.sum(dims, dtype=x.dtype) if dims else x)


@register_decomp(prims.div)
def div(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode=None if common_dtype(x, y).is_floating_point else "trunc")


@register_decomp(prims.broadcast_in_dim)
def broadcast_in_dim(x: Tensor, shape: Sequence[Size], axes: Sequence[int]) -> Tensor:
    own = dict(zip(axes, x.shape, strict=True))
    return x.view([own.get(axis, 1) for axis in range(len(shape))]).expand(shape)


@register_decomp(prims.iota)
def iota(length: Size, *, start: Size, step: Size, dtype: torch.dtype, **_: Any) -> Tensor:
    return torch.arange(length, dtype=dtype) * step + start
