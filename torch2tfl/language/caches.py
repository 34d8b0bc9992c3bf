"""transformers' static cache, held in a signature's inputs and outputs."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from torch2tfl.decomps import register_decomp
from torch2tfl.errors import ConversionError
from torch2tfl.language import CACHE_PREFIX
from torch2tfl.ops import tfl

# A window or a chunk only changes the mask, so such a layer keeps the whole context too.
_ATTENDING = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)


@torch.library.custom_op("torch2tfl_language::overwritten", mutates_args=())
def overwritten(cache: Tensor, new: Tensor, start: Tensor, axis: int) -> Tensor:
    """The cache with `new` from `start` on. What would lie beyond the end is dropped."""
    first = int(start)
    count = min(new.shape[axis], cache.shape[axis] - first)
    return cache.slice_scatter(new.narrow(axis, 0, count), axis, first, first + count)


overwritten.register_fake(lambda cache, new, start, axis: torch.empty_like(cache))


@register_decomp(overwritten)
def _in_place(cache: Tensor, new: Tensor, start: Tensor, axis: int) -> Tensor:
    count = new.shape[axis]
    last = cache.shape[axis] - count
    if count > 1:  # The kernel moves an update back until it fits, so begin that with the entries that lie there.
        steps, back = torch.arange(count, dtype=torch.int32), (start - last).clamp(min=0)
        joined = torch.cat([cache.narrow(axis, last, count), new], axis)
        new = joined.index_select(axis, torch.where(steps < back, steps, steps + count - back))
    return tfl.dynamic_update_slice(cache, new, start * (torch.arange(cache.ndim) == axis).int())


class Layer(cache_utils.StaticLayer):
    """Keys are [1, heads, context, size], and values [1, heads, size, context]: both products then read along rows."""

    def __init__(self, keys: Tensor, values: Tensor, start: Tensor) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.keys, self.values, self.start = keys, values.mT, start
        self.max_cache_len, self.is_initialized, self.written = keys.shape[2], True, [keys, values]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        old_keys, old_values = self.written
        self.written = [overwritten(old_keys, keys, self.start, 2), overwritten(old_values, values.mT, self.start, 3)]
        self.keys, self.values = self.written[0], self.written[1].mT
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.start.long().reshape(())


class Layout:
    """Which layers of a model cache what. One call of the model, on one token, finds out."""

    def __init__(self, model: Any) -> None:
        name, takes = type(model).__name__, inspect.signature(model.forward).parameters
        self.keyword = next((keyword for keyword in ("past_key_values", "cache") if keyword in takes), "")
        try:
            cache = cache_utils.StaticCache(model.config, max_cache_len=2)
        except (KeyError, AttributeError, TypeError, ValueError) as error:
            raise ConversionError(f"transformers has no static cache for {name}: {error!r}") from error
        self.layers = list(cache.layers)
        if other := [one for one in self.layers if type(one) not in _ATTENDING and not _is_idle(one)]:
            raise ConversionError(
                f"{name} keeps a {type(other[0]).__name__} between tokens. Only keys and values of attention fit here: "
                "a recurrent, convolutional or compressed state would take in the padding of a prefill."
            )
        if not (self.keyword and getattr(model, "_can_compile_fullgraph", True)):
            raise ConversionError(f"{name} does not work with a static key-value cache, as transformers declares")
        model(torch.zeros(1, 1, dtype=torch.long), use_cache=True, **{self.keyword: cache})
        self.used = [i for i, layer in enumerate(self.layers) if getattr(layer, "keys", None) is not None]
        if not self.used:
            raise ConversionError(f"{name} puts nothing in its key-value cache. Is it a decoder?")
        self.windowed = any(getattr(layer, "is_sliding", False) for layer in self.layers)

    def empty(self, context: int) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for i in self.used:
            keys, values = self.layers[i].keys, self.layers[i].values
            shapes = (1, keys.shape[1], context, keys.shape[3]), (1, values.shape[1], values.shape[3], context)
            tensors |= {name: torch.zeros(()).expand(shape) for name, shape in zip(_names(i), shapes, strict=True)}
        return tensors

    def cache(self, tensors: Mapping[str, Tensor], start: Tensor) -> Any:
        layers = list(self.layers)
        for i in self.used:
            keys, values = (tensors[name] for name in _names(i))
            layers[i] = Layer(keys, values, start)
            layers[i].is_sliding = self.layers[i].is_sliding
        return cache_utils.Cache(layers=layers)

    def contents(self, cache: Any) -> dict[str, Tensor]:
        return {name: x for i in self.used for name, x in zip(_names(i), cache.layers[i].written, strict=True)}


def _is_idle(layer: Any) -> bool:
    return type(layer) is getattr(cache_utils, "DummyLayer", None)


def _names(layer: int) -> tuple[str, str]:
    return f"{CACHE_PREFIX}k_{layer}", f"{CACHE_PREFIX}v_{layer}"
