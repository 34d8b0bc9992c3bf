"""Driving a file's prefill and decode signatures, as LiteRT-LM does."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torch2tfl.errors import as_refusal
from torch2tfl.fileformat import temporary
from torch2tfl.generation.embedding import Embeddings, has_parts
from torch2tfl.runtime import Isolated, ModelFile, Runner, default_threads

DECODE, PREFILL_PREFIX = "decode", "prefill_"  # the names of the signatures, as LiteRT-LM wants them
CACHE_PREFIX, STATE_PREFIX = "kv_cache_", "kv_cache_c_"  # by which LiteRT-LM knows what to carry from call to call
_PLACES = ("input_pos", "mask")  # the inputs after `tokens`, or after `embeddings`
MASKED = -0.7 * float(np.finfo(np.float32).max)  # LiteRT-LM's


def generates(file: ModelFile) -> bool:
    """Whether the file is a language model that `Decoder` can drive."""
    if DECODE not in file.signatures or not _prefills(file):
        return False
    names = {spec.name for spec in file.signatures[DECODE].inputs if not spec.name.startswith(CACHE_PREFIX)}
    return names == {"embeddings" if has_parts(file) else "tokens", *_PLACES}


def window_of(file: ModelFile) -> tuple[int, int]:
    """How many tokens the longest prefill and the context hold."""
    return max(map(_mask_shape, _prefills(file).values()))


class Decoder:
    """In a runtime of its own. The caches stay in its worker process: sending them would cost more than a step."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file  # the runtime is closed when the file goes
        self.prefill, self.context = window_of(file)
        self.embeddings = Embeddings(file) if has_parts(file) else None
        prefills = {_mask_shape(one)[0]: key for key, one in _prefills(file).items()}
        self._steps = Isolated(_Steps, file.path, default_threads(), file.kernels, prefills, file.signatures[DECODE])
        temporary.before_removal(file.path, self._steps.release)

    def restart(self) -> None:
        self._steps.call("restart")

    def read(self, tokens: Sequence[int]) -> None:
        self._steps.call("read", self._given(tokens))

    def logits_after(self, token: int) -> np.ndarray:
        return self._steps.call("logits_after", self._given([token]))

    def _given(self, tokens: Sequence[int]) -> np.ndarray:
        return self.embeddings(tokens) if self.embeddings else np.array(tokens, np.int32)


class _Steps:
    """`CompiledModel` updates a cache where it lies, and all signatures share one packed copy of the weights."""

    def __init__(self, path: Path, threads: int, kernels: str, prefills: Mapping[int, str], decode: Runner) -> None:
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.options import CpuKernelMode, CpuOptions, Options

        cpu = CpuOptions(threads, CpuKernelMode[kernels.upper()], xnnpack_weight_cache_path=":memory")
        self._prefills, self._position = prefills, 0
        specs: Any = {spec.name: spec.shape for spec in (*decode.inputs, *decode.outputs)}
        self._context, self._vocabulary = specs["mask"][-1], specs["logits"][-1]
        self._shapes = {name: shape for name, shape in specs.items() if name.startswith(CACHE_PREFIX)}
        names = "tokens" if "tokens" in specs else "embeddings", *_PLACES
        with as_refusal("LiteRT cannot load the file"):
            self._model = model = CompiledModel.from_file(str(path), options=Options(cpu_options=cpu))
            self._caches = {name: model.create_input_buffer_by_name(DECODE, name) for name in self._shapes}
            self._logits = {"logits": model.create_output_buffer_by_name(DECODE, "logits")}
            self._inputs = {
                key: {name: model.create_input_buffer_by_name(key, name) for name in names}
                for key in (*prefills.values(), DECODE)
            }
        self.restart()

    def restart(self) -> None:
        for name, buffer in self._caches.items():
            buffer.write(np.zeros(self._shapes[name], np.float32))
        self._position = 0

    def read(self, tokens: np.ndarray) -> None:
        """Or their embeddings. With the longest prefill that they fill, and only the last of them padded."""
        while len(tokens):
            size = max((size for size in self._prefills if size <= len(tokens)), default=min(self._prefills))
            self._call(self._prefills[size], tokens[:size], size)
            tokens = tokens[size:]

    def logits_after(self, token: np.ndarray) -> np.ndarray:
        self._call(DECODE, token, 1)
        return self._logits["logits"].read(self._vocabulary, np.float32)

    def _call(self, key: str, tokens: np.ndarray, size: int) -> None:
        """Padding has token 0 and position 0, and sees nothing."""
        count, ids, positions = len(tokens), np.zeros((size, *tokens.shape[1:]), tokens.dtype), np.zeros(size, np.int32)
        ids[:count], positions[:count] = tokens, self._position + np.arange(count)
        sees = (np.arange(self._context) <= positions[:, None]) & (np.arange(size) < count)[:, None]
        inputs = self._inputs[key]
        with as_refusal("LiteRT cannot run the file"):
            for name, x in zip(
                inputs, (ids, positions, np.where(sees, np.float32(0), np.float32(MASKED))), strict=True
            ):
                inputs[name].write(x)
            self._model.run_by_name(key, inputs | self._caches, self._caches | (self._logits if key == DECODE else {}))
        self._position += count


def _prefills(file: ModelFile) -> dict[str, Runner]:
    return {key: signature for key, signature in file.signatures.items() if key.startswith(PREFILL_PREFIX)}


def _mask_shape(signature: Runner) -> tuple[int, int]:
    return next(spec.shape[2:] for spec in signature.inputs if spec.name == "mask")  # type: ignore[return-value]
