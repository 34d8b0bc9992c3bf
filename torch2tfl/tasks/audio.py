"""What the tasks that take recordings share: the file takes a window of mono `samples`, from -1 to 1."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.standard_metadata import Audio, TensorMetadata
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.options import Task
from torch2tfl.tasks.base import Arrays, BaseTask, Given, Wrapped
from torch2tfl.tasks.lengths import dynamic_length
from torch2tfl.tasks.pretrained import input_of, processor_part
from torch2tfl.tasks.recordings import read_recording, window_at, window_starts
from torch2tfl.tasks.samples import RECORDINGS, Sample

EXTRACTOR_FILE = "preprocessor_config.json"
USUAL_RATE = 16_000
LONGEST_SECONDS = 30  # of a dynamic window, unless the user says otherwise
CALIBRATED_WINDOWS = 16  # of one recording


@dataclass(frozen=True, kw_only=True)
class AudioTask(BaseTask):
    medium = RECORDINGS
    settings: ClassVar[tuple[str, ...]] = ("labels", "processor", "sample_rate")
    overlap: ClassVar[float] = 0.0  # the least share of a window that the next one hears again

    sample_rate: int
    window: int  # the most samples that the file takes
    shortest: int  # and the fewest

    def decode(self, sample: Sample) -> np.ndarray:
        return read_recording(sample, self.sample_rate)

    def starts(self, decoded: np.ndarray) -> list[int]:
        return window_starts(len(decoded), self.window, int(self.overlap * self.window))

    def prepare(self, decoded: np.ndarray, start: int = 0) -> Arrays:
        return {"samples": window_at(decoded, start, min(max(len(decoded), self.shortest), self.window))[None]}

    def calibration_inputs(self, decoded: np.ndarray, signature: str) -> Iterator[Arrays]:
        starts = self.starts(decoded)
        return (self.prepare(decoded, start) for start in starts[:: -(-len(starts) // CALIBRATED_WINDOWS)])

    def options(self) -> Task:
        extractor = None
        if settings := json.loads(self.files.get(EXTRACTOR_FILE, "{}")):
            from torch2tfl.tasks.audio_features import extractor_from

            extractor = extractor_from(settings)
        return replace(super().options(), processor=extractor, sample_rate=self.sample_rate)

    @property
    def input_metadata(self) -> TensorMetadata:
        description = "Mono samples from -1 to 1. Zeros at the end are padding."
        return TensorMetadata("samples", description, Audio(self.sample_rate))


class AudioInput:
    """The way from the file's samples to the model's own arguments."""

    def __init__(self, given: Given, seconds: float) -> None:
        """`seconds` is the length of a window, where neither the model nor the user has one."""
        from torch2tfl.tasks.audio_features import SHORTEST_SECONDS, Waveform, features_of
        from torch2tfl.tasks.own_arguments import OwnArguments

        self.given, self.notices, asked = given, [], given.options.sample_rate
        self.extractor = processor_part(given, "feature_extractor")
        if self.extractor is None and input_of(given.model):
            raise ConversionError("this task needs the model's feature extractor: give it as processor= of Task")
        if self.extractor is None and not asked:
            self.notices.append(
                f"The model gets {USUAL_RATE} samples a second. If it needs another, give --sample-rate."
            )
        self.features = Waveform(asked or USUAL_RATE) if self.extractor is None else features_of(self.extractor)
        self.rate = rate = self.features.rate
        if asked not in (None, rate):
            raise ConversionError(f"the feature extractor takes {rate} samples a second, not {asked}")
        self.arguments = OwnArguments(given, input_of(given.model))
        like = self.arguments.like if given.sized else None
        if like is not None:
            _check_example(like, isinstance(self.features, Waveform))
        self.dim = dynamic_length(given, "samples", round(SHORTEST_SECONDS * rate), LONGEST_SECONDS * rate)
        if self.dim and not isinstance(self.features, Waveform):
            raise ConversionError("only a model that takes plain samples can have a dynamic length: give numbers")
        usual = self.features.window or round(seconds * rate)
        self.window = self.dim.max if self.dim else usual if like is None else self.features.samples_for(like)

    def fields(self, files: dict[str, bytes]) -> dict[str, Any]:
        """Those of `AudioTask`."""
        files = files | ({} if self.extractor is None else {EXTRACTOR_FILE: self.extractor.to_json_string().encode()})
        shortest = self.dim.min if self.dim else self.window
        return {"files": files, "sample_rate": self.rate, "window": self.window, "shortest": shortest}

    def example(self) -> Tensor:
        """Noise, and where the size is fixed some padding."""
        length = min(max(self.rate, self.dim.min), self.window) if self.dim else self.window
        noise = 0.1 * torch.randn(1, length, generator=torch.Generator().manual_seed(0))
        return noise if self.dim else noise * (torch.arange(length) < 0.9 * length)

    def call(self, model: Callable[..., Any], features: Any, samples: Tensor) -> tuple[Any, Tensor | None]:
        """What the model returns for the file's input, and the mask that it was given."""
        from torch2tfl.tasks.audio_padding import padding_hidden

        found, mask = features(samples, padded=not self.dim)
        with padding_hidden(self.given.model, mask):
            return self.arguments.call(model, found, mask), mask

    def tried(self) -> Any:
        from torch2tfl.tasks.wrapping import module_of, tried

        return self.call(functools.partial(tried, module_of(self.given)), self.features, self.example())[0]

    def wrapped(self, task: AudioTask, finish: Callable[..., dict[str, Tensor]], notices: Sequence[str]) -> Wrapped:
        """`finish` turns the results of `call` into the file's outputs."""
        from torch2tfl.tasks.wrapping import wrapper

        def forward(outer: Any, samples: Tensor) -> dict[str, Tensor]:
            return finish(*self.call(outer.model, outer.features, samples))

        module = wrapper(self.given, forward)
        module.features = self.features
        shapes, notices = self.dim and ({1: self.dim},), [*self.notices, *notices]
        # In 8 bits, quiet sound would round to zero, and be taken for padding or lost in a spectrum.
        precise = ("features",) * (self.features.computes or (self.arguments.takes_mask and not self.dim))
        return Wrapped(
            task,
            module,
            (self.example(),),
            dynamic_shapes=shapes,
            notices=notices,
            precise=precise,
            from_own=self.from_own,
        )

    def from_own(self, sample: Any) -> Any:
        """The file's input from the bare model's, if that takes samples too."""
        from torch2tfl.tasks.audio_features import Waveform

        samples = self.arguments.parts_of(sample).get("sequence")
        if samples is None or not samples.ndim or not isinstance(self.features, Waveform):
            return sample
        rows = samples.reshape(-1, samples.shape[-1])[:, : self.window]
        return rows if self.dim else torch.nn.functional.pad(rows, (0, self.window - rows.shape[1]))


def _check_example(like: Tensor, takes_samples: bool) -> None:
    is_mono = like.ndim in (1, 2) or (like.ndim == 3 and like.shape[1] == 1)
    if not like.is_floating_point() or not (is_mono if takes_samples else like.ndim in (3, 4)):
        wanted = "mono samples, as floats of [batch, samples]" if takes_samples else "its feature extractor's frames"
        raise ConversionError(
            f"this task is for a model that takes {wanted}, but its example is {list(like.shape)}. "
            "Compute any other features in its forward, or give their extractor as the processor."
        )
