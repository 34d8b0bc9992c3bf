"""Attention over a long cache, in the form that LiteRT runs fastest."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torch2tfl.decomps import register_decomp

MASKED = -1e30  # finite, so that a row of padding gives no NaN, which would reach the cache
STEP = 128  # tokens that the part in use grows by: the runtime plans its memory anew at each change
_HARMLESS = ("position_ids", "cache_position")


class Attention:
    """It takes the place of transformers' standard attention. Models that have their own keep that."""

    def __init__(self) -> None:
        self._standard = ALL_ATTENTION_FUNCTIONS["sdpa"]
        self._used: Tensor | None = None
        self._context = 0
        self._biases: dict[Tensor, Tensor] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = self
        try:
            yield
        finally:
            ALL_ATTENTION_FUNCTIONS["sdpa"] = self._standard

    def keep_to(self, filled: Tensor, context: int) -> None:
        """Read only the start of the cache, whose first `filled` entries are all that the mask can show."""
        if context > STEP:
            count: Any = ((filled + STEP - 1) // STEP * STEP).clamp(STEP, context).item()
            torch._check(count >= STEP)
            torch._check(count <= context)
            self._used, self._context = torch.arange(count, dtype=torch.int32), context

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        mask = args[0] if args else kwargs.get("attention_mask")
        extras = [x for name, x in kwargs.items() if name not in (*_HARMLESS, "attention_mask")]
        if mask is None or len(args) > 1 or kwargs.get("softcap") or any(map(torch.is_tensor, extras)):
            return self._standard(module, query, key, value, *args, **kwargs)
        used = self._used if key.shape[2] == mask.shape[-1] == self._context else None
        if mask not in self._biases:
            bias = torch.where(mask, 0.0, MASKED) if mask.dtype == torch.bool else mask
            self._biases[mask] = bias if used is None else bias.narrow(-1, 0, used.shape[0])
        return attended(query, key, value, self._biases[mask], used, kwargs.get("scaling")), None


def _attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, used: Tensor | None, scale: float | None
) -> Tensor:
    """The heads of a group are further rows of one product, so the cache is not copied for each."""
    if used is not None:  # GATHER copies whole rows, and a SLICE of varying size an element at a time
        key, value = key.index_select(2, used), value.index_select(2, used)
    batch, heads, count, size = query.shape
    rows = (query * (size**-0.5 if scale is None else scale)).reshape(batch, key.shape[1], -1, size)
    scores = rows @ key.mT
    if count == 1 and bias.shape[1] == 1:
        weights = (scores + bias).softmax(-1)
    else:
        weights = (scores.reshape(batch, heads, count, key.shape[2]) + bias).softmax(-1).reshape(scores.shape)
    return (weights @ value).reshape(batch, heads, count, -1).transpose(1, 2).contiguous()


# To export it is one operator: following these steps with a varying size would take a third of the whole trace.
attended = torch.library.custom_op("torch2tfl_language::attended", _attention, mutates_args=())
attended.register_fake(lambda query, key, value, *_: query.new_empty(*query.transpose(1, 2).shape[:3], value.shape[3]))
register_decomp(attended)(_attention)
