"""Driving a file's prefill and decode signatures, as LiteRT-LM does."""

from collections.abc import Sequence

import numpy as np
import torch

from torch2tfl.runtime import ModelFile, Runner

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
    """In an interpreter of its own."""

    def __init__(self, file: ModelFile) -> None:
        self._decode, self._prefill = file.signatures[DECODE], _prefills(file)[0]
        self._session = file.new_session()
        self.prefill, self.context = window_of(file)
        self.restart()

    def restart(self) -> None:
        specs = [spec for spec in self._decode.inputs if spec.name.startswith(CACHE_PREFIX)]
        self._caches = {spec.name: torch.zeros(spec.shape) for spec in specs}  # type: ignore[arg-type]
        self._position = 0

    def read(self, tokens: Sequence[int]) -> None:
        for at in range(0, len(tokens), self.prefill):
            self._call(self._prefill, tokens[at : at + self.prefill])

    def logits_after(self, token: int) -> torch.Tensor:
        return self._call(self._decode, [token])["logits"].flatten()

    def _call(self, signature: Runner, tokens: Sequence[int]) -> dict[str, torch.Tensor]:
        """Padding has token 0 and position 0, and sees nothing."""
        count, size = len(tokens), _mask_shape(signature)[0]
        ids, positions = torch.zeros(2, size, dtype=torch.int32)
        ids[:count], positions[:count] = torch.tensor(tokens), self._position + torch.arange(count)
        sees = (torch.arange(self.context) <= positions[:, None]) & (torch.arange(size) < count)[:, None]
        feed = {"tokens": ids[None], "input_pos": positions, "mask": torch.where(sees, 0.0, MASKED)[None, None]}
        results = signature.run_tensors(self._session, feed | self._caches)
        self._caches = {name: results[name] for name in self._caches}
        self._position += count
        return results


def _prefills(file: ModelFile) -> list[Runner]:
    return [signature for key, signature in file.signatures.items() if key.startswith(PREFILL_PREFIX)]


def _mask_shape(signature: Runner) -> tuple[int, int]:
    return next(spec.shape[2:] for spec in signature.inputs if spec.name == "mask")  # type: ignore[return-value]
