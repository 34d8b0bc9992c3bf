"""An encoder-decoder of transformers as the signatures `encode` and `decode`.

`encode` gives the keys and values of cross-attention, and `decode` takes them as inputs, which keep their values from
call to call. As variables they would be copied at every step. The decoder's own keys and values are variables.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import cache_utils

from torch2tfl.capture import Captured, capture
from torch2tfl.errors import ConversionError, as_refusal
from torch2tfl.generation.adapters import merged, without_peft_wrapper
from torch2tfl.generation.caches import TOKENS, Layer
from torch2tfl.generation.encoder_decoder_verification import verify_decoding
from torch2tfl.generation.generator import Generator
from torch2tfl.generation.search import DECODE, ENCODE, Arrays, Call, Search
from torch2tfl.generation.search_settings import greedy_config, search_of
from torch2tfl.generation.single_query import SingleQuery
from torch2tfl.options import VerifyOptions
from torch2tfl.pytorch import in_eval_mode, replace_tensors
from torch2tfl.results import Report
from torch2tfl.runtime import ModelFile

Tensors = dict[str, Tensor]
MASK = "attention_mask"
OUTPUT_PREFIX = "encoder_"  # of what the encoder gives beside its hidden states


@dataclass(frozen=True)
class Front:
    """The way from the file's inputs to the encoder's arguments.

    The first of the `samples` is the example to export with, and the others vary it for verification. With `length`,
    the second axis of the input is dynamic. `arguments` calls `features`, which gets that path among the modules.
    """

    samples: Sequence[Tensors]
    arguments: Callable[..., Tensors]
    length: Any = None
    features: nn.Module | None = None


class EncoderDecoder(Generator):
    judged_on = ENCODE

    def __init__(self, model: Any, front: Front, context: int | None, prose: Sequence[int]) -> None:
        """`prose` are the tokens of some ordinary text, for verification to decode."""
        model = merged(without_peft_wrapper(model))
        self.name, self.model, self.front, self.prose = type(model).__name__, model, front, prose
        if transformers.__version__.startswith("4."):  # whose masks and caches cannot be exported
            raise ConversionError(f"{self.name} cannot be converted to generate text with transformers 4. Upgrade it.")
        takes = inspect.signature(model.forward).parameters
        self._keyword = next((keyword for keyword in ("past_key_values", "cache") if keyword in takes), "")
        if not self._keyword or not {"encoder_outputs", "decoder_input_ids"} <= takes.keys():
            raise ConversionError(f"{self.name} does not take a cache and its encoder's outputs, so it has no steps")
        self._takes_mask = MASK in takes
        self._config, self.notices = greedy_config(model)
        with self.evaluating(), as_refusal(f"{self.name}.generate failed"):
            arguments = front.arguments(**front.samples[0])
            self._encoded = self.encoded(arguments)
            tokens, begun = self.generated(arguments, self._encoded, max_new_tokens=1)
            self._start = tokens[0]
            self._cache, logits = self._first_step(arguments, self._encoded)
        own, cross = (cache.layers for cache in (self._cache.self_attention_cache, self._cache.cross_attention_cache))
        if not own or len(own) != len(cross) or any(layer.keys is None for layer in (*own, *cross)):
            raise ConversionError(f"{self.name} does not cache the keys of self- and cross-attention in every layer")
        self.search: Search = search_of(model, self._config, tokens[:begun], logits.shape[-1], context)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """In float32, with greedy search. Afterwards the model is as it was."""
        with in_eval_mode(self.model):
            replace_tensors(self.model, lambda x: x.float() if x.is_floating_point() else x, parameters=True)
            self.model.generation_config = self._config
            yield

    def encoded(self, arguments: Tensors) -> Any:
        return self.model.get_encoder()(**arguments, return_dict=True)

    def generated(self, arguments: Tensors, encoded: Any, **length: int) -> tuple[list[int], int]:
        """The tokens of the model's own `generate`, and how many of them it started from."""
        seen: list[list[int]] = []

        def watch(tokens: Tensor, scores: Tensor, **_: Any) -> bool:
            seen.append(tokens[0].tolist())
            return False

        # Some models trim their result, or start again on the rest of the input. A stopping criterion sees it all.
        criteria = transformers.StoppingCriteriaList([watch])
        given = {key: x.long() if x.dtype == torch.int32 else x for key, x in arguments.items()}
        if "input_ids" not in given:  # which some settings read. Other encoders are too slow to run again.
            given = {key: x for key, x in given.items() if key == MASK} | {"encoder_outputs": type(encoded)(**encoded)}
        limits = {"max_length": None, "max_new_tokens": None} | length
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of lengths that are ours, and not the user's
            self.model.generate(**given, stopping_criteria=criteria, **limits)
        steps = next((n for n, tokens in enumerate(seen) if len(tokens) != len(seen[0]) + n), len(seen))
        return seen[steps - 1], len(seen[0]) - 1

    def logits(self, arguments: Tensors, encoded: Any, tokens: Tensor, **options: Any) -> Tensor:
        mask = {MASK: arguments[MASK]} if MASK in arguments and self._takes_mask else {}
        given = {"encoder_outputs": encoded, "decoder_input_ids": tokens, "return_dict": True}
        return self.model.forward(**given, **mask, **options).logits

    def programs(self, static: bool) -> dict[str, Captured]:
        """`decode` is the first, as some clients can set single inputs only on that."""
        example, length = self.front.samples[0], self.front.length
        with self.evaluating():
            encode, decode = self._modules()
            with as_refusal(f"{self.name} fails with a cache"):
                handed = encode(**example)
            step = {"token": torch.tensor([[self._start]]).int(), "position": torch.zeros(1).int(), **handed}
            axes = length and {name: {1: length} for name in example}
            encoder = _captured(encode, example, axes)
            results = [node.meta["val"] for node in encoder.program.graph.output_node().args[0]][-len(handed) :]
            sizes: dict[str, Any] = {}

            def dynamic(size: Any) -> Any:
                name = f"encoded_{len(sizes)}" if sizes else "encoded"
                return None if isinstance(size, int) else sizes.setdefault(str(size), torch.export.Dim(name, min=1))

            shapes = [None, None, *(list(map(dynamic, y.shape)) for y in results)]
            return {DECODE: _captured(decode, step, length and dict(zip(step, shapes, strict=True))), ENCODE: encoder}

    def verify(self, file: ModelFile, settings: VerifyOptions) -> Report:
        return self.verify_on(file, settings, ())

    def verify_on(self, file: ModelFile, settings: VerifyOptions, real: Sequence[Sequence[Tensor]]) -> Report:
        samples = [dict(zip(self.front.samples[0], sample, strict=True)) for sample in real]
        return verify_decoding(self, file, settings, samples)

    @functools.cached_property
    def eager(self) -> Call:
        """Stands in for the file, before there is one."""
        modules = dict(zip((ENCODE, DECODE), self._modules(), strict=True))
        last: dict[str, Tensors] = {key: {} for key in modules}

        def call(inputs: Arrays, signature: str) -> Arrays:
            last[signature] |= {name: torch.from_numpy(np.asarray(x)) for name, x in inputs.items()}
            with self.evaluating(), as_refusal(f"{self.name} fails on the calibration data"):
                return {name: y.numpy() for name, y in modules[signature](**last[signature]).items()}

        return call

    def _first_step(self, arguments: Tensors, encoded: Any) -> tuple[Any, Tensor]:
        cache = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache())
        start = torch.full((1, 1), self._start)
        return cache, self.logits(arguments, encoded, start, use_cache=True, **{self._keyword: cache})

    def _modules(self) -> tuple[nn.Module, nn.Module]:
        context, count = self.search.max_length - 1, len(self._cache.cross_attention_cache.layers)

        def encode(_: nn.Module, **inputs: Tensor) -> Tensors:
            """Of the decoder's first step, only the keys and values of cross-attention are read."""
            arguments = self.front.arguments(**inputs)
            encoded = self.encoded(arguments)
            cache, _logits = self._first_step(arguments, encoded)
            others = {OUTPUT_PREFIX + name: y for name, y in list(encoded.items())[1:] if "mask" in name}
            mask = {"mask": arguments[MASK]} if MASK in arguments and not others else {}
            return _contents("cross", cache.cross_attention_cache.layers) | others | mask

        def decode(module: nn.Module, token: Tensor, position: Tensor, **handed: Tensor) -> Tensors:
            state = dict(module.named_buffers(recurse=False))
            own = [_OwnLayer(state[f"own_k_{i}"], state[f"own_v_{i}"], position) for i in range(count)]
            cross = [_CrossLayer(handed[f"cross_k_{i}"], handed[f"cross_v_{i}"]) for i in range(count)]
            cache = cache_utils.EncoderDecoderCache(cache_utils.Cache(layers=own), cache_utils.Cache(layers=cross))
            # The model reads only the size of the hidden states, as their keys and values are cached.
            hidden = torch.zeros(()).expand(1, cross[0].keys.shape[TOKENS], self._encoded[0].shape[-1])
            others = {key.removeprefix(OUTPUT_PREFIX): x for key, x in handed.items() if key.startswith(OUTPUT_PREFIX)}
            encoded = type(self._encoded)(last_hidden_state=hidden, **others)
            seen = torch.arange(context, dtype=torch.int32)[None] <= position
            options = {"decoder_attention_mask": seen, "use_cache": True, self._keyword: cache}
            with SingleQuery():
                logits = self.logits({MASK: handed["mask"]} if "mask" in handed else {}, encoded, token, **options)
            for name, x in _contents("own", own).items():
                state[name].copy_(x)
            return {"logits": logits[:, 0]}

        encoder, decoder = self._module(encode), self._module(decode)
        if self.front.features:
            encoder.features = self.front.features
        for name, x in _contents("own", self._cache.self_attention_cache.layers).items():
            decoder.register_buffer(name, torch.zeros(1, x.shape[1], context, x.shape[3]))
        return encoder, decoder

    def _module(self, forward: Callable[..., Tensors]) -> nn.Module:
        """It holds the model's own tensors and submodules, so that their paths stay the ones that the user knows."""
        module = type(self.name, (nn.Module,), {"forward": forward})()
        for store in ("_modules", "_parameters", "_buffers"):
            vars(module)[store] = dict(vars(self.model)[store])
        return module


class _OwnLayer(Layer):
    def get_seq_length(self) -> Any:
        """A number, as some models count their positions with `arange`."""
        length: Any = self.start.item()
        torch._check(length >= 0)
        torch._check(length < self.max_cache_len)
        return length


class _CrossLayer(cache_utils.DynamicLayer):
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True


def _contents(kind: str, layers: Sequence[Any]) -> Tensors:
    pairs = ({f"{kind}_k_{i}": layer.keys, f"{kind}_v_{i}": layer.values} for i, layer in enumerate(layers))
    return {name: x for pair in pairs for name, x in pair.items()}


def _captured(module: nn.Module, example: Tensors, axes: Mapping[str, Any] | None) -> Captured:
    captured = capture(module, (), example, axes)
    captured.program.example_inputs = (), example
    return captured
