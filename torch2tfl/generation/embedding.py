"""The models that stand before a decoder which takes embeddings: one for tokens, and one for pictures.

LiteRT-LM wants each as a file of its own. A bare file carries them in its zip, and a bundle in sections.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat import associated_files
from torch2tfl.runtime import ModelFile

EMBEDDER, VISION_ENCODER = "embedder", "vision_encoder"  # their signatures, and with ".tflite" their files
PARTS = (EMBEDDER, VISION_ENCODER)


def part_name(key: str) -> str:
    return f"{key}.tflite"


def has_parts(file: ModelFile) -> bool:
    return associated_files.sizes(file.path).keys() >= set(map(part_name, PARTS))


def part_of(file: ModelFile, key: str) -> ModelFile:
    part, name = ModelFile(), part_name(key)
    part.path.write_bytes(associated_files.read(file.path, [name])[name])
    try:
        if key in part.signatures:
            return part
    except ConversionError as error:
        raise ConversionError(error.summary.replace(str(part.path), f"the file's {name}")) from error
    raise ConversionError(f"the file's {name} is not one that torch2tfl makes. Use litert-lm run.")


def picture_shape(encoder: ModelFile) -> tuple[int, int, int]:
    """Height, width and channels."""
    return encoder.signatures[VISION_ENCODER].inputs[0].shape[1:]  # type: ignore[return-value]


class Embeddings:
    """A picture becomes tokens below zero, which no text has, so that a prompt stays a list of numbers."""

    def __init__(self, file: ModelFile) -> None:
        self._file, self._embedder = file, part_of(file, EMBEDDER)
        self._seen: list[np.ndarray] = []

    @functools.cached_property
    def encoder(self) -> ModelFile:
        return part_of(self._file, VISION_ENCODER)

    def see(self, pixels: np.ndarray) -> list[int]:
        """The pixels are [1, height, width, 3], from 0 to 1."""
        known = len(self._seen)
        self._seen += list(_run(self.encoder, VISION_ENCODER, images=pixels)[0])
        return [-1 - at for at in range(known, len(self._seen))]

    def forget(self) -> None:
        self._seen = []

    def __call__(self, tokens: Sequence[int]) -> np.ndarray:
        """A row for each."""
        return np.array([self._seen[-1 - token] if token < 0 else self._of(token) for token in tokens], np.float32)

    def _of(self, token: int) -> np.ndarray:
        return _run(self._embedder, EMBEDDER, token_ids=np.array([[token]], np.int32)).ravel()


def _run(file: ModelFile, key: str, **inputs: Any) -> np.ndarray:
    (result,) = file.signatures[key].run(file.session, inputs).values()
    return result
