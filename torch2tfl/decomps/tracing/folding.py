"""Working out an ATen call whose tensors are all constants, so that it needs no rule."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure

from torch2tfl.decomps.tracing.tensor import Traced, traced, wrap
from torch2tfl.ir import SLAB, SMALL, Constant, Type, blows_up, elementwise
from torch2tfl.pytorch.dispatch import map_arguments

aten = torch.ops.aten


def fold(op: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[Traced]) -> Any:
    """The call's result, or NotImplemented if it should be left to the file. Run this untraced."""
    sources: list[Any] = [x.cell.value for x in tensors]
    size = sum(source.numel() for source in sources)
    if op is aten.cat.default and size > SLAB and all(x.dtype == torch.float32 for x in tensors):
        return NotImplemented  # its rule folds too, and in slabs
    frozen = map_arguments(
        lambda x: _Source(x.cell.value, x.cell.is_complex) if isinstance(x, Traced) else x, args, kwargs
    )

    def call(make: Callable[[Constant], Tensor], device: str) -> Any:
        args, kwargs = map_arguments(lambda x: x.build(make) if isinstance(x, _Source) else x, *frozen)
        has_device = any(a.name == "device" and a.kwarg_only for a in op._schema.arguments)
        return op(*args, **(kwargs | {"device": device} if has_device else kwargs))

    def compute() -> Any:
        return call(Constant.tensor, "cpu")

    sketch = None
    if op.namespace == "aten" and (not sources or size > SMALL):
        try:
            sketch = call(lambda source: torch.empty(source.shape, dtype=source.dtype, device="meta"), "meta")
        except RuntimeError:  # its size depends on the values
            sketch = None
    try:
        result = compute() if sketch is None else sketch
    except NotImplementedError:  # a custom op with no kernel for the CPU
        return NotImplemented
    if op.namespace not in ("aten", "prims") and not _repeats(result, compute):
        return NotImplemented
    leaves = tree_leaves(result)
    if any(blows_up(x.shape, sources) for x in leaves if isinstance(x, Tensor)):
        return NotImplemented
    if sketch is None:
        return tree_map_only(Tensor, traced, result)

    def on_parts(*parts: Tensor) -> Tensor:
        return call(dict(zip(sources, parts, strict=True)).__getitem__, "cpu")

    in_parts = _is_elementwise(op, tensors, result)
    arguments = repr(tree_map_only(_Source, lambda x: (sources.index(x.value), x.is_complex, ...), frozen))

    def later(position: int, like: Tensor) -> Traced:
        def real(x: Tensor) -> Tensor:
            return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x

        plain = real(like)
        value = Constant.derived(
            Type(plain.shape, plain.dtype),
            lambda: real(tree_leaves(compute())[position]),
            sources,
            (op, arguments, position),
            elementwise(on_parts, sources) if in_parts else None,
        )
        return wrap(value, like.is_complex())

    return tree_structure(result).unflatten([later(i, x) if isinstance(x, Tensor) else x for i, x in enumerate(leaves)])


def _is_elementwise(op: OpOverload, tensors: list[Traced], result: Any) -> bool:
    if not (torch.Tag.pointwise in op.tags or op is aten._to_copy.default) or not isinstance(result, Tensor):
        return False
    shape = np.broadcast_shapes(*(x.cell.value.shape for x in tensors))
    return shape == result.shape and not any(x.is_complex() for x in (*tensors, result))


def _repeats(result: Any, compute: Callable[[], Any]) -> bool:
    """A custom op may be random, or keep state, without saying so."""
    pairs = zip(tree_leaves(result), tree_leaves(compute()), strict=True)
    return all(torch.equal(a, b) if isinstance(a, Tensor) else a == b for a, b in pairs)


class _Source:
    """A constant as it is now: the tensor that holds it may be written to later."""

    def __init__(self, value: Any, is_complex: bool) -> None:
        self.value, self.is_complex = value, is_complex

    def build(self, make: Callable[[Constant], Tensor]) -> Tensor:
        x = make(self.value).contiguous()
        return torch.view_as_complex(x) if self.is_complex else x
