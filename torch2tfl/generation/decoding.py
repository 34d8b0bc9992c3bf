"""Driving a file's prefill and decode signatures, as LiteRT-LM does."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torch2tfl.fileformat import temporary
from torch2tfl.runtime import Isolated, LocalSession, ModelFile, Runner, default_threads

DECODE, PREFILL_PREFIX = "decode", "prefill_"  # the names of the signatures, as LiteRT-LM wants them
CACHE_PREFIX = "kv_cache_"
MASKED = -0.7 * float(np.finfo(np.float32).max)  # LiteRT-LM's


def generates(file: ModelFile) -> bool:
    """Whether the file is a language model that `Decoder` can drive."""
    if DECODE not in file.signatures or not _prefills(file):
        return False
    names = {spec.name for spec in file.signatures[DECODE].inputs if not spec.name.startswith(CACHE_PREFIX)}
    return names == {"tokens", "input_pos", "mask"}


def window_of(file: ModelFile) -> tuple[int, int]:
    """How many tokens a prefill and the context hold."""
    return _mask_shape(_prefills(file)[0])


class Decoder:
    """In an interpreter of its own. The caches stay in its worker process: sending them would cost more than a step."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file  # the interpreter is closed when the file goes
        signatures = _prefills(file)[0], file.signatures[DECODE]
        self._steps = Isolated(_Steps, file.path, default_threads(), file.kernels, *signatures)
        temporary.before_removal(file.path, self._steps.release)
        self.prefill, self.context = window_of(file)

    def restart(self) -> None:
        self._steps.call("restart")

    def read(self, tokens: Sequence[int]) -> None:
        self._steps.call("read", [*map(int, tokens)])

    def logits_after(self, token: int) -> np.ndarray:
        return self._steps.call("logits_after", int(token))


class _Steps:
    def __init__(self, path: Path, threads: int, kernels: str, prefill: Runner, decode: Runner) -> None:
        self._session, self._prefill, self._decode = LocalSession(path, threads, kernels), prefill, decode
        self.restart()

    def restart(self) -> None:
        specs = [spec for spec in self._decode.inputs if spec.name.startswith(CACHE_PREFIX)]
        self._caches = {spec.name: np.zeros(spec.shape, np.float32) for spec in specs}  # type: ignore[type-var]
        self._position = 0

    def read(self, tokens: Sequence[int]) -> None:
        size = _mask_shape(self._prefill)[0]
        for at in range(0, len(tokens), size):
            self._call(self._prefill, tokens[at : at + size])

    def logits_after(self, token: int) -> np.ndarray:
        return self._call(self._decode, [token])["logits"].ravel()

    def _call(self, signature: Runner, tokens: Sequence[int]) -> dict[str, np.ndarray]:
        """Padding has token 0 and position 0, and sees nothing."""
        count, (size, context) = len(tokens), _mask_shape(signature)
        ids, positions = np.zeros((2, size), np.int32)
        ids[:count], positions[:count] = tokens, self._position + np.arange(count)
        sees = (np.arange(context) <= positions[:, None]) & (np.arange(size) < count)[:, None]
        feed = {"tokens": ids[None], "input_pos": positions, "mask": np.where(sees, 0.0, MASKED)[None, None]}
        results = signature.run(self._session, feed | self._caches)
        self._caches = {name: results[name] for name in self._caches}
        self._position += count
        return results


def _prefills(file: ModelFile) -> list[Runner]:
    return [signature for key, signature in file.signatures.items() if key.startswith(PREFILL_PREFIX)]


def _mask_shape(signature: Runner) -> tuple[int, int]:
    return next(spec.shape[2:] for spec in signature.inputs if spec.name == "mask")  # type: ignore[return-value]
