"""In-place operators as their functional forms, and writes through views as updates of the base."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from torch2tfl.decomps.tracing.tensor import Cell, Traced, View, contents, traced, value_of
from torch2tfl.errors import Unsupported
from torch2tfl.ir.sizes import same

aten = torch.ops.aten


def _reshaped_back(parent: Tensor, new: Tensor, *_: Any, **__: Any) -> Tensor:
    if not same(parent.numel(), new.numel()):
        raise Unsupported("This writes to an expanded tensor, whose elements share memory. Call .clone() on it first.")
    return new.reshape(parent.shape)


# For a view operator: the parent's new contents, from its old ones, the view's new ones and the other arguments.
_BACKWARD: dict[OpOverload, Callable[..., Tensor]] = {
    aten.view.default: lambda parent, new, shape: new.reshape(parent.shape),
    aten.expand.default: _reshaped_back,
    aten.permute.default: lambda parent, new, dims: new.permute(np.argsort([d % new.ndim for d in dims]).tolist()),
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.view_as_real.default: lambda parent, new: torch.view_as_complex(new),
    aten.view_as_complex.default: lambda parent, new: torch.view_as_real(new),
    aten._conj.default: lambda parent, new: new.conj(),
}


def as_view(result: Any, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Link the result of a view operator to its input, unless the rule has made it from other views already."""
    parent, *rest = args

    def link(x: Traced, position: int | None) -> Traced:
        if x.cell.memory is parent.cell.memory:
            return x

        def forward(base: Tensor) -> Tensor:
            return op(base, *rest, **kwargs) if position is None else op(base, *rest, **kwargs)[position]

        def backward(base: Tensor, new: Tensor) -> Tensor:
            return _BACKWARD[op](base, new, *rest, **kwargs) if op in _BACKWARD else _put_back(base, new, forward)

        return Traced(Cell(value_of(x), x.cell.is_complex, View(parent.cell, forward, backward)))

    return link(traced(result), None) if isinstance(result, Tensor) else list(map(link, result, range(len(result))))


def _put_back(base: Tensor, new: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    """Any view, applied to the positions of the base's elements, says where its own elements belong."""
    positions = view(torch.arange(base.numel()).view(base.shape)).flatten()
    known = contents(positions)
    if known is not None and len(np.unique(known)) < len(known):
        raise Unsupported("This writes to a view whose elements overlap. Call .clone() on it first.")
    return base.flatten().index_put((positions,), new.flatten()).view(base.shape)


def mutate(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an in-place or `out=` operator. Returns NotImplemented if it has no functional form."""
    functional = _functional_form(op)
    if functional is None:
        return NotImplemented
    names = [argument.name for argument in op._schema.arguments if argument.is_out]
    if names:
        targets = [kwargs[name] for name in names]
        accepted = {argument.name for argument in functional._schema.arguments}
        options = {name: value for name, value in kwargs.items() if name not in names}
        if "dtype" in accepted and options.get("dtype") is None and not any(isinstance(x, Tensor) for x in args):
            options["dtype"] = targets[0].dtype
        results = functional(*args, **options)
    elif (written := _written(op)) != [0]:
        return _mutate_others(op, functional, written, args, kwargs)
    else:
        targets, results = [args[0]], functional(*args, **kwargs)
    for target, result in zip(targets, results if isinstance(results, tuple) else [results], strict=True):
        if torch.Tag.inplace_view in op.tags or (names and not same(target.numel(), result.numel())):
            target.become((result if not names else result.to(target.dtype, copy=True)).cell)
        elif isinstance(target, list):
            for part, new in zip(target, result, strict=True):
                part.cell.write(new.to(part.dtype))
        else:
            target.cell.write(result.to(target.dtype).reshape(target.shape))
    return None if not op._schema.returns else targets[0] if len(targets) == 1 else tuple(targets)


def _written(op: OpOverload) -> list[int]:
    return [i for i, one in enumerate(op._schema.arguments) if one.alias_info and one.alias_info.is_write]


def _mutate_others(
    op: OpOverload, functional: OpOverload, written: list[int], args: Any, kwargs: dict[str, Any]
) -> Any:
    """The functional form returns the operator's own results, then the new contents of what else it writes to."""
    results, count = functional(*args, **kwargs), len(op._schema.returns)
    results = results if isinstance(results, tuple) else (results,)
    for position, new in zip(written, results[len(results) - len(written) :], strict=True):
        target = args[position] if position < len(args) else kwargs.get(op._schema.arguments[position].name)
        if target is not None:
            for part, value in zip(target, new, strict=True) if isinstance(target, list) else [(target, new)]:
                part.cell.write(value.to(part.dtype))
    if count == 1:
        return args[written[0]] if op._schema.returns[0].alias_info else results[0]
    return results[:count] or None


@functools.cache
def _functional_form(op: OpOverload) -> OpOverload | None:
    def signature(overload: OpOverload, ignored: tuple[str, ...] = ()) -> list[str]:
        return [str(a.type) for a in overload._schema.arguments if not a.is_out and a.name not in ignored]

    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    factory = ("dtype", "layout", "device", "pin_memory")
    for packet in (getattr(getattr(torch.ops, op.namespace), n, None) for n in (f"{name}_functional", name)):
        for candidate in [getattr(packet, overload) for overload in packet.overloads()] if packet else []:
            matches = signature(op) in (signature(candidate), signature(candidate, factory))
            if matches and not candidate._schema.is_mutable:
                return candidate
    return None
