"""A window of a recording in, and a probability for each class out. `run` takes the mean over the windows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from torch2tfl.fileformat.standard_metadata import ModelMetadata
from torch2tfl.tasks.answers import Answer
from torch2tfl.tasks.audio import AudioInput, AudioTask
from torch2tfl.tasks.base import Call, Given, Wrapped
from torch2tfl.tasks.pretrained import input_of
from torch2tfl.tasks.scores import Classifier, Scores
from torch2tfl.tasks.vision_libraries import transformers_head

SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class AudioClassification(Classifier, AudioTask):
    name = "audio-classification"

    @classmethod
    def recognises(cls, given: Given) -> bool:
        classifies = transformers_head(given.model) in ("AudioClassification", "SequenceClassification")
        return classifies and input_of(given.model) in ("input_values", "input_features")

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        audio = AudioInput(given, SECONDS)
        scores = Scores(given, audio.tried)
        notices = scores.notices + ["MediaPipe needs a window of a fixed size."] * bool(audio.dim)
        return audio.wrapped(cls(**audio.fields(scores.files)), lambda result, mask: scores.finish(result), notices)

    def run(self, call: Call, decoded: np.ndarray, stream: Callable[[str], None] = lambda piece: None) -> Answer:
        windows = [call(self.prepare(decoded, start))["probabilities"] for start in self.starts(decoded)]
        return self.interpret({"probabilities": np.mean(windows, 0)}, decoded)

    def metadata(self) -> ModelMetadata:
        return ModelMetadata([self.input_metadata], [self.output_metadata])


TASK = AudioClassification
