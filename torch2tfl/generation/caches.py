"""transformers' static cache, held in a signature's inputs and outputs."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from torch2tfl.decomps import register_decomp
from torch2tfl.errors import ConversionError
from torch2tfl.generation.decoding import CACHE_PREFIX
from torch2tfl.generation.states import is_recurrent, states_of, with_states
from torch2tfl.ops import tfl

TOKENS = 2  # the axis, in [1, heads, context, size]
# A window or a chunk only changes the mask, so such a layer keeps the whole context too.
_ATTENDING = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)
_KEYWORDS = ("past_key_values", "cache", "cache_params")


@torch.library.custom_op("torch2tfl_language::overwritten", mutates_args=())
def overwritten(cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
    """The cache with `new` from `start` on. What would lie beyond the end is dropped."""
    first = int(start)
    count = min(new.shape[TOKENS], cache.shape[TOKENS] - first)
    return cache.slice_scatter(new.narrow(TOKENS, 0, count), TOKENS, first, first + count)


overwritten.register_fake(lambda cache, new, start: torch.empty_like(cache))


@register_decomp(overwritten)
def _in_place(cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
    count = new.shape[TOKENS]
    last = cache.shape[TOKENS] - count
    if count > 1:  # The kernel moves an update back until it fits, so begin that with the entries that lie there.
        steps, back = torch.arange(count, dtype=torch.int32), (start - last).clamp(min=0)
        joined = torch.cat([cache.narrow(TOKENS, last, count), new], TOKENS)
        new = joined.index_select(TOKENS, torch.where(steps < back, steps, steps + count - back))
    return tfl.dynamic_update_slice(cache, new, start * (torch.arange(cache.ndim) == TOKENS).int())


class Layer(cache_utils.StaticLayer):
    def __init__(self, keys: Tensor, values: Tensor, start: Tensor) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.keys, self.values, self.start = keys, values, start
        self.max_cache_len, self.is_initialized = keys.shape[TOKENS], True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = overwritten(self.keys, keys, self.start), overwritten(self.values, values, self.start)
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.start.long().reshape(())


class Layout:
    """Which layers of a model cache what. One call of the model, on one token, finds out."""

    def __init__(self, model: Any) -> None:
        name, takes = type(model).__name__, inspect.signature(model.forward).parameters
        self.keyword = next((keyword for keyword in _KEYWORDS if keyword in takes), "")
        try:
            cache = cache_utils.StaticCache(model.config, max_cache_len=2)
        except (KeyError, AttributeError, TypeError, ValueError) as error:
            raise ConversionError(f"transformers has no static cache for {name}: {error!r}") from error
        self.layers = list(cache.layers)
        if other := [one for one in self.layers if not _fits(one)]:
            raise ConversionError(
                f"{name} keeps a {type(other[0]).__name__} between tokens. Only keys and values of attention fit here, "
                "and with a recent transformers convolutional and recurrent states."
            )
        has_states = any(map(_has_states, self.layers))  # transformers declares most such models unfit, for their sake
        # What a vision-language model declares is of its whole, and only its decoder works on the cache.
        declared = any(getattr(one, "_can_compile_fullgraph", True) for one in (model, model.get_decoder()))
        if not (self.keyword and (has_states or declared)):
            raise ConversionError(f"{name} does not work with a static key-value cache, as transformers declares")
        model(torch.zeros(1, 1, dtype=torch.long), use_cache=True, **{self.keyword: cache})
        self.used = [i for i, layer in enumerate(self.layers) if getattr(layer, "keys", None) is not None]
        self.stateful = [i for i, layer in enumerate(self.layers) if states_of(layer, i)]
        if not self.used and not self.stateful:
            raise ConversionError(f"{name} puts nothing in its key-value cache. Is it a decoder?")
        self.windowed = any(getattr(layer, "is_sliding", False) for layer in self.layers)
        self.recurrent = any(map(is_recurrent, self.layers))

    def empty(self, context: int) -> dict[str, Tensor]:
        shapes = {name: list(x.shape) for name, x in self.contents(self.layers).items()}
        for name in (name for i in self.used for name in _names(i)):
            shapes[name][TOKENS] = context
        return {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}

    def cache(self, tensors: Mapping[str, Tensor], positions: Tensor) -> Any:
        layers, start = list(self.layers), positions[:1]
        for i in self.stateful:
            layers[i] = with_states(layers[i], i, tensors, positions)
        for i in self.used:
            keys, values = (tensors[name] for name in _names(i))
            layer = Layer(keys, values, start)
            layer.is_sliding = self.layers[i].is_sliding
            layers[i] = _joined(layer, layers[i]) if i in self.stateful else layer
        return cache_utils.Cache(layers=layers)

    def contents(self, layers: Any) -> dict[str, Tensor]:
        pairs = (zip(_names(i), (layers[i].keys, layers[i].values), strict=True) for i in self.used)
        states = (states_of(layers[i], i).items() for i in self.stateful)
        return {name: x for pair in (*pairs, *states) for name, x in pair}


def _joined(attending: Layer, stateful: Any) -> Any:
    """For a layer that has both. Its states stay in the dictionaries of `stateful`."""
    both: Any = object.__new__(type("Both", (Layer, cache_utils.LinearAttentionLayer), {}))
    vars(both).update(vars(stateful) | vars(attending))
    return both


def _has_states(layer: Any) -> bool:
    return isinstance(getattr(layer, "conv_states", None), dict)


def _fits(layer: Any) -> bool:
    """One with states may attend too, or only keep those."""
    if _has_states(layer):
        return type(layer) is cache_utils.LinearAttentionLayer or any(
            one in _ATTENDING for one in type(layer).__bases__
        )
    return type(layer) in (*_ATTENDING, getattr(cache_utils, "DummyLayer", None))


def _names(layer: int) -> tuple[str, str]:
    return f"{CACHE_PREFIX}k_{layer}", f"{CACHE_PREFIX}v_{layer}"
