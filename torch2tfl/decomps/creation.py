"""New tensors, copies and casts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import as_tensor, common_dtype
from torch2tfl.decomps.registry import aten, register_decomp
from torch2tfl.decomps.tracing.symbols import item, symbolic_scalar
from torch2tfl.decomps.tracing.tensor import file_dtype, traced, untraced
from torch2tfl.errors import Unsupported
from torch2tfl.ir.sizes import Size, greatest, is_symbolic, same
from torch2tfl.ops import tfl
from torch2tfl.ops.size_arithmetic import unmerged

_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64}


@register_decomp(aten.scalar_tensor.default)
def scalar_tensor(number: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtype = file_dtype(dtype or torch.float32)
    if is_symbolic(number):
        return symbolic_scalar(number, dtype)
    with untraced():  # a number too large for the dtype wraps or becomes infinite, as an operand does
        return traced(torch.scalar_tensor(number, dtype=_WIDEST[type(number)]).to(dtype))


@register_decomp(aten.full.default)
def full(shape: Sequence[Size], number: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return as_tensor(number, dtype or common_dtype(number)).expand(shape)


@register_decomp(aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor)
def full_like(x: Tensor, number: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return as_tensor(number, dtype or x.dtype).expand(x.shape)


@register_decomp(aten.new_full.default)
def new_full(x: Tensor, shape: Sequence[Size], number: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return as_tensor(number, dtype or x.dtype).expand(shape)


def _register_filled(number: int, plain: list[Any], like: list[Any], new: list[Any]) -> None:
    register_decomp(plain)(lambda shape, *_, dtype=None, **__: full(shape, number, dtype=dtype or torch.float32))
    register_decomp(like)(lambda x, dtype=None, **_: full_like(x, number, dtype=dtype))
    register_decomp(new)(lambda x, shape, *_, dtype=None, **__: new_full(x, shape, number, dtype=dtype))


_register_filled(1, [aten.ones], [aten.ones_like], [aten.new_ones])
_register_filled(
    0,
    [aten.zeros, aten.empty, aten.empty_strided, aten.empty_permuted],
    [aten.zeros_like, aten.empty_like, aten.zero],
    [aten.new_zeros, aten.new_empty, aten.new_empty_strided],
)


@register_decomp(aten.arange)
def arange(*bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(isinstance(number, (int, torch.SymInt)) for number in bounds):
        length = greatest(end - start if same(step, 1) else -((start - end) // step), 0)
    else:
        length = greatest(math.ceil(unmerged(end - start) / step), 0)
    exact = common_dtype(*bounds)
    steps = tfl.range(length=length).to(exact)
    return (steps * step + start).to(dtype or exact)


def _stored(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Folding leaves a long result to a rule. This one stores it all the same."""
    if any(isinstance(x, Tensor) or is_symbolic(x) for x in args):
        return NotImplemented
    with untraced():
        return traced(op(*args, **kwargs))


def _spaced(op: Any, *args: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    if dtype is None or dtype.is_floating_point:
        return NotImplemented
    if (result := _stored(op, *args, dtype=dtype)) is NotImplemented:
        raise Unsupported("PyTorch truncates these integers from float64, which a file lacks. Ask for floats.")
    return result


_WINDOWS = (aten.bartlett_window, aten.blackman_window, aten.hamming_window, aten.hann_window, aten.kaiser_window)
for _op in (*_WINDOWS, aten.fft_fftfreq, aten.fft_rfftfreq):
    register_decomp(_op)(lambda *args, op=_op, **kwargs: _stored(op, *args, **kwargs))
for _op in (aten.linspace, aten.logspace):
    register_decomp(_op)(lambda *args, op=_op, **kwargs: _spaced(op, *args, **kwargs))


@register_decomp(aten._to_copy.default)
def to_copy(x: Tensor, *, dtype: torch.dtype | None = None, layout: Any = None, **_: Any) -> Tensor:
    if layout not in (None, torch.strided):
        raise Unsupported("TFLite has no sparse tensors. Keep this one dense.")
    if dtype in (None, x.dtype):
        return x
    if x.is_floating_point() and dtype in (torch.uint8, torch.int8, torch.int16):
        x = x.int()  # from there, a value out of range wraps as it does in PyTorch
    return tfl.cast(x, dtype=file_dtype(dtype))


def _in_any_format(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A file has no memory formats, and PyTorch would branch on sizes to see whether a tensor is in one."""
    plain = [x for x in args if not isinstance(x, torch.memory_format)]
    asked = kwargs.pop("memory_format", None) is not None or len(plain) < len(args)
    return op(*plain, **kwargs) if asked else NotImplemented


for _to in (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.to.other):
    register_decomp(_to)(lambda *args, op=_to, **kwargs: _in_any_format(op, *args, **kwargs))


@register_decomp(aten.clone.default, aten.lift_fresh_copy.default, aten.alias_copy.default, aten.detach_copy.default)
def clone(x: Tensor, **_: Any) -> Tensor:
    return x


@register_decomp(aten.copy.default)
def copy(x: Tensor, source: Any, *_: Any) -> Tensor:
    source = as_tensor(source, x.dtype)
    return source.view(source.shape[max(source.ndim - x.ndim, 0) :]).expand(x.shape)


@register_decomp(aten._local_scalar_dense.default, aten.item.default)
def local_scalar(x: Tensor) -> Any:
    return item(x)


@register_decomp(
    aten._assert_tensor_metadata,
    aten._assert_scalar,
    aten._assert_async,
    aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
    aten._linalg_check_errors,
    aten._print,
)
def assertion(*_: Any, **__: Any) -> None:
    """A file cannot raise. Among these are export's own claims that a size is at least 2."""
