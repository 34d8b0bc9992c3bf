"""The form of speech-to-text that an encoder-decoder has. `speech_to_text.py` hands such models over."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.tasks.audio import CALIBRATED_WINDOWS, LONGEST_SECONDS, AudioInput, AudioTask
from torch2tfl.tasks.base import Arrays, Given, Measure, Wrapped
from torch2tfl.tasks.generating import GeneratingTask
from torch2tfl.tasks.pretrained import input_of

FIXED_SECONDS = 8  # of a window that the target fixes
SHORTEST_SECONDS = 0.25  # of a dynamic one
PAUSE_SECONDS = 0.25
SOUGHT = 0.25  # the share at the end of a window in which a pause is sought


@dataclass(frozen=True, kw_only=True)
class Transcription(GeneratingTask, AudioTask):
    name = "speech-to-text"
    measure = Measure("characters right", 0.8)
    takes = ("input_features", "input_values")

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        from torch2tfl.generation.encoder_decoder import Front

        audio = AudioInput(_with_window(given), FIXED_SECONDS)
        features, main = audio.features, input_of(given.model)

        def arguments(samples: Tensor) -> dict[str, Tensor]:
            found, mask = features(samples, padded=not audio.dim)
            return {main: found} | ({} if mask is None else {"attention_mask": mask.int()})

        # A hum that swells and falls, short and long.
        lengths = (audio.dim.min, audio.window) if audio.dim else (audio.window // 8, audio.window)
        hums = [torch.arange(length) * (2 * torch.pi / audio.rate) for length in lengths]
        hums = [0.3 * (180 * at + 30 * (3 * at).sin()).sin().sign() * (2 * at).cos() for at in hums]
        hums = [hum if audio.dim else torch.nn.functional.pad(hum, (0, audio.window - len(hum))) for hum in hums]
        samples = [{"samples": x} for x in (audio.example(), *(hum[None] for hum in hums))]
        front = Front(samples, arguments, audio.dim, features if features.computes else None)
        return cls.wrapped(given, front, audio.fields({}), audio.notices)

    def parts(self, decoded: np.ndarray) -> Iterator[Arrays]:
        """A window ends in a pause, so that no word is cut in two."""
        start, width = 0, max(min(round(PAUSE_SECONDS * self.sample_rate), int(SOUGHT * self.window) // 2), 1)
        while len(decoded) - start > self.window:
            first = start + int((1 - SOUGHT) * self.window)
            energy = np.cumsum(np.square(decoded[first : start + self.window], dtype=np.float64))
            end = first + int((energy[width:] - energy[:-width]).argmin()) + width // 2 + 1
            yield self.prepare(decoded[start:end])
            start = end
        yield self.prepare(decoded[start:])

    def calibrated_parts(self, decoded: np.ndarray) -> Iterator[Arrays]:
        every = -(-len(decoded) // (self.window * CALIBRATED_WINDOWS))
        return itertools.islice(self.parts(decoded), 0, every * CALIBRATED_WINDOWS, every)


def _with_window(given: Given) -> Given:
    """A model that takes plain samples gets a dynamic window, unless the user or the target fixes it."""
    if input_of(given.model) != "input_values":
        return given
    if isinstance(recorded := given.recorded, Transcription):
        least, most = recorded.shortest, recorded.window
        given = replace(given, args=(), kwargs={"input_values": torch.zeros(1, most)}, sized=True, dynamic_shapes=None)
    elif given.target == "cpu" and not (given.dynamic_shapes or (given.sized and (given.args or given.kwargs))):
        rate = AudioInput(given, FIXED_SECONDS).rate
        least, most = round(SHORTEST_SECONDS * rate), LONGEST_SECONDS * rate
    else:
        return given
    return (
        given
        if least == most
        else replace(given, dynamic_shapes=({1: torch.export.Dim("samples", min=least, max=most)},))
    )
