"""Weights that are float32 to all that reads them, and stay bfloat16 or float16 in memory.

A model that holds them is a float32 model: export it, or call it, with no context round it. Its own code never meets
a half dtype, so it rounds no constant to one. Each eager operator widens its operands anew, so before many calls
(generating, say) it is faster to bind plain copies: `replace_tensors(module, lambda x: x.to(copy=True), True)`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch2tfl.ir import SMALL

HALVES = (torch.bfloat16, torch.float16)
aten = torch.ops.aten
_COPIES = (aten.cat.default, aten.stack.default, aten.clone.default)  # loaders join and reorder weights with these


@dataclass
class _Contents:
    """Shared by a tensor and its views. `half` is None once a write has moved the values into `room`."""

    half: Tensor | None
    room: Tensor  # float32. Until it is written to, it takes addresses and no memory.


class HalfWeights(Tensor):
    _contents: _Contents
    _room: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, contents: _Contents, room: Tensor) -> "HalfWeights":
        with torch.inference_mode(contents.room.is_inference()):
            self = Tensor._make_wrapper_subclass(
                cls, room.shape, room.stride(), room.storage_offset(), dtype=room.dtype
            )
        self._contents, self._room = contents, room
        return self

    @staticmethod
    def of(half: Tensor) -> "HalfWeights":
        room = torch.empty_strided(half.shape, half.stride(), dtype=torch.float32, device="cpu")
        return HalfWeights(_Contents(half.detach(), room), room)

    def held(self) -> Tensor:
        """The values as they lie in memory, without a copy."""
        if (half := self._contents.half) is None:
            return self._room
        return half.as_strided(self.shape, self.stride(), half.storage_offset() + self._room.storage_offset())

    def adopt(self, half: Tensor) -> bool:
        """Take these values without a copy, if they can stand in for all the present ones."""
        whole = self._contents.room
        fits = self._contents.half is not None and self.shape == whole.shape == half.shape and half.dtype in HALVES
        if fits := fits and self.stride() == whole.stride() == half.stride():
            self._contents.half = half
        return fits

    def _settled(self) -> Tensor:
        if self._contents.half is not None:
            self._contents.room.copy_(self._contents.half)
            self._contents.half = None
        return self._room

    # Tied weights are told by their addresses.
    def data_ptr(self) -> int:
        return self._room.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._room.untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.held().float().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def run(plain: Any) -> Any:
            given, named = tree_map_only(HalfWeights, plain, (args, kwargs or {}))
            return func(*given, **named)

        if func.is_view and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            return func.decompose(*args, **(kwargs or {}))  # such as `reshape` and `to`, which may copy
        if func._schema.is_mutable or func is aten.view.dtype:
            return run(HalfWeights._settled)
        if func.is_view:
            return tree_map_only(Tensor, lambda room: HalfWeights(args[0]._contents, room), run(lambda x: x._room))
        if func in _COPIES:
            kinds = {x.held().dtype if isinstance(x, HalfWeights) else None for x in tree_leaves(args[0])}
            if len(kinds) == 1 and kinds <= {*HALVES}:
                return HalfWeights.of(run(HalfWeights.held))
        return run(lambda x: x.held().float())


class KeepingHalfWeights(TorchFunctionMode):
    """Within it, on this thread, `to` makes no copy where it turns a large half-precision tensor into float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and _is_large_half(args[0]):
            like = func(args[0].new_empty(0), *args[1:], **kwargs)
            if like.dtype == torch.float32 and like.is_cpu:
                return HalfWeights.of(args[0])
        return func(*args, **kwargs)


def _is_large_half(x: Tensor) -> bool:
    return type(x) is Tensor and x.dtype in HALVES and x.is_cpu and x.numel() > SMALL and x.is_contiguous()
