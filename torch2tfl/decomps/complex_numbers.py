"""Complex tensors, computed as a real and an imaginary part."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps import joining, views
from torch2tfl.decomps.operands import Operand, as_tensor
from torch2tfl.decomps.registry import register_complex, register_decomp
from torch2tfl.decomps.tracing.tensor import Cell, Traced, View, traced, value_of, wrap
from torch2tfl.ir.sizes import is_one
from torch2tfl.ops import tfl

aten, prims = torch.ops.aten, torch.ops.prims


def is_complex(x: Operand) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def parts(z: Operand) -> tuple[Any, Any]:
    """The real and imaginary parts. Where `z` was joined from them, they are taken from before that step."""
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if is_complex(z) else (z, 0.0)
    if not z.is_complex():
        return z.float(), torch.zeros_like(z, dtype=torch.float32)
    value = value_of(z)
    node = value.node
    if node and node.op is tfl.concatenation and node.axis == z.ndim and all(is_one(x.shape[-1]) for x in node.inputs):
        halves = [wrap(x).squeeze(-1) for x in node.inputs]
    else:
        halves = list(wrap(value).unbind(-1))
    return halves[0].clone(), halves[1].clone()


@register_decomp(aten.complex.default)
def joined(real: Tensor, imag: Tensor) -> Tensor:
    return view_as_complex(torch.stack(torch.broadcast_tensors(real, imag), -1))


@register_decomp(aten.view_as_complex.default, aten.view_as_complex_copy.default)
def view_as_complex(x: Tensor) -> Tensor:
    return wrap(value_of(x), is_complex=True)


@register_complex(aten.view_as_real.default, aten.view_as_real_copy.default)
def view_as_real(z: Tensor) -> Tensor:
    return wrap(value_of(z))


def _part(position: int) -> Callable[[Tensor], Tensor]:
    def forward(z: Tensor) -> Tensor:
        return parts(z)[position]

    def backward(z: Tensor, new: Tensor) -> Tensor:
        return joined(parts(z)[0], new) if position else joined(new, parts(z)[1])

    return lambda z: Traced(Cell(value_of(forward(z)), view=View(traced(z).cell, forward, backward)))


register_complex(aten.real)(_part(0))
register_complex(aten.imag)(_part(1))
register_complex(aten._conj, aten._conj_physical, aten.conj_physical)(lambda z: joined(parts(z)[0], -parts(z)[1]))
register_decomp(aten.polar.default)(lambda size, angle: joined(size * angle.cos(), size * angle.sin()))


@register_complex(aten._to_copy.default)
def to_copy(z: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    if dtype is None or dtype.is_complex:
        return z if z.is_complex() else joined(*parts(z))
    return z != 0 if dtype == torch.bool else parts(z)[0].to(dtype)


def _partwise(op: Any, *data: int) -> None:
    """Register an operator that treats both parts alike. `data` has the positions of the arguments to split."""

    def rule(*args: Any, **kwargs: Any) -> Any:
        def half(x: Any, which: int) -> Any:
            return [half(item, which) for item in x] if isinstance(x, list) else parts(x)[which]

        if any(is_complex(x) for position, x in enumerate(args) if position not in data):
            return NotImplemented
        if dtype := kwargs.get("dtype"):
            if not dtype.is_complex:
                return op(parts(args[0])[0], *args[1:], **kwargs)
            kwargs["dtype"] = torch.float32
        args = (*args, *[0.0] * (op is aten.constant_pad_nd and len(args) == 2))
        return joined(*(op(*(half(x, i) if p in data else x for p, x in enumerate(args)), **kwargs) for i in (0, 1)))

    register_complex(op)(rule)


for _name in """slice select permute expand flip roll repeat cat sum mean cumsum neg index index_select gather diagonal
diag_embed tril triu unfold reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d""".split():  # noqa: SIM905
    _partwise(getattr(aten, _name), 0)
_partwise(aten.view.default, 0)
_partwise(aten.as_strided.default, 0)
for _op in (aten.add, aten.sub, aten.rsub, aten.copy, aten.slice_scatter, aten.select_scatter, aten.fill):
    _partwise(_op, 0, 1)
for _op in (aten.constant_pad_nd, aten.masked_fill, aten.index_put):
    _partwise(_op, 0, 2)
_partwise(aten.where, 1, 2)
_partwise(aten.full, 1)
_partwise(aten.full_like, 0, 1)
_partwise(aten.new_full, 0, 2)
_partwise(aten.scalar_tensor, 0)

# These rules only call other operators, whatever the dtype.
_ALIASES = (aten.alias, aten.detach, aten.lift_fresh, aten.lift_fresh_copy, aten.contiguous, aten.clone)
register_complex(*_ALIASES)(views.alias)
register_complex(aten.reshape.default, aten._unsafe_view.default)(views.reshape)
register_complex(aten.flatten.using_ints)(views.flatten)
register_complex(aten.unflatten.int)(views.unflatten)
register_complex(aten.unsqueeze.default)(views.unsqueeze)
register_complex(aten.squeeze)(views.squeeze)
register_complex(aten.transpose.int, aten.t.default)(views.transpose)
register_complex(aten.broadcast_tensors.default)(views.broadcast_tensors)
register_complex(aten.narrow.default)(views.narrow)
register_complex(aten.split.Tensor)(views.split)
register_complex(aten.split_with_sizes.default)(views.split_with_sizes)
register_complex(aten.chunk.default)(views.chunk)
register_complex(aten.unbind.int)(views.unbind)
register_complex(aten.stack.default)(joining.stack)
register_complex(aten._assert_tensor_metadata)(lambda *_, **__: None)
register_complex(prims.convert_element_type)(as_tensor)


def _register_filled(number: complex, plain: list[Any], like: list[Any], new: list[Any]) -> None:
    def filled(shape: Any, dtype: torch.dtype | None) -> Tensor:
        return joined(torch.full(shape, number.real), torch.zeros(shape)).to(dtype or torch.complex64)

    register_complex(plain)(lambda shape, dtype=None, **_: filled(shape, dtype))
    register_complex(like)(lambda z, dtype=None, **_: filled(z.shape, dtype))
    register_complex(new)(lambda z, shape, dtype=None, **_: filled(shape, dtype))


_register_filled(1, [aten.ones], [aten.ones_like], [aten.new_ones])
_register_filled(
    0, [aten.zeros, aten.empty], [aten.zeros_like, aten.empty_like, aten.zero], [aten.new_zeros, aten.new_empty]
)


def _product(op: Callable[[Any, Any], Tensor]) -> Callable[[Operand, Operand], Tensor]:
    def rule(x: Operand, y: Operand) -> Tensor:
        (a, b), (c, d) = parts(x), parts(y)
        if not is_complex(y):
            return joined(op(a, c), op(b, c))
        return joined(op(a, c) - op(b, d), op(a, d) + op(b, c)) if is_complex(x) else joined(op(a, c), op(a, d))

    return rule


register_complex(aten.mul)(_product(lambda x, y: x * y))
register_complex(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot)(_product(torch.matmul))


@register_complex(aten.linear.default)
def linear(z: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return z @ weight.t() if bias is None else z @ weight.t() + bias


@register_complex(aten.div.Tensor, aten.div.Scalar)
def div(x: Operand, y: Operand) -> Tensor:
    if not is_complex(y):
        return joined(*(as_tensor(part, torch.float32) / y for part in parts(x)))
    if not isinstance(y, Tensor):
        return x * (1 / y)
    size = torch.hypot(*parts(y))
    return div(y.conj() / size * x, size)


@register_complex(aten.abs)
def abs_(z: Tensor) -> Tensor:
    real, imag = parts(z)
    return (real.square() + imag.square()).sqrt()


@register_complex(aten.angle)
def angle(z: Tensor) -> Tensor:
    return torch.atan2(*reversed(parts(z)))


@register_decomp(aten.angle)
def real_angle(x: Tensor) -> Tensor:
    return (x < 0) * torch.pi


@register_complex(aten.sqrt)
def sqrt(z: Tensor) -> Tensor:
    real, imag = parts(z)
    long = ((z.abs() + real.abs()) * 0.5).sqrt()
    short = torch.where(long == 0, 0, imag.abs() / (2 * long))
    return joined(torch.where(real < 0, short, long), torch.where(real < 0, long, short).copysign(imag))


@register_complex(aten.pow)
def pow_(z: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, (int, float)):
        if exponent in (2, 3):
            return z * z if exponent == 2 else z * z * z
        return torch.polar(z.abs() ** exponent, z.angle() * exponent)
    z = as_tensor(z, torch.complex64)
    return torch.where(z == 0, as_tensor(exponent, torch.complex64) == 0, (z.log() * exponent).exp())


register_complex(aten.reciprocal)(lambda z: div(1.0, z))
register_complex(aten.sgn)(lambda z: z / z.abs().masked_fill(z == 0, 1))
register_complex(aten.exp)(lambda z: torch.polar(parts(z)[0].exp(), parts(z)[1]))
register_complex(aten.log)(lambda z: joined(z.abs().log(), z.angle()))
register_complex(aten.eq)(lambda x, y: (parts(x)[0] == parts(y)[0]) & (parts(x)[1] == parts(y)[1]))
register_complex(aten.ne)(lambda x, y: ~(x == y))
register_complex(aten.isnan)(lambda z: z != z)
register_complex(aten.linalg_vector_norm)(lambda z, *args, **_: aten.linalg_vector_norm(z.abs(), *args))
