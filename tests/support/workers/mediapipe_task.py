"""A task of MediaPipe, used as an app would."""

import dataclasses

import mediapipe
import numpy as np
from mediapipe.tasks import python as tasks
from mediapipe.tasks.python.components.containers.audio_data import AudioData

VERBS = {"Classifier": "classify", "Embedder": "embed", "Detector": "detect", "Segmenter": "segment"}


def run(content, name, samples, settings):
    family = tasks.text if name.startswith("Text") else tasks.audio if name.startswith("Audio") else tasks.vision
    options = getattr(family, f"{name}Options")(tasks.BaseOptions(model_asset_buffer=content), **settings)
    with getattr(family, name).create_from_options(options) as client:
        method = getattr(client, next(verb for noun, verb in VERBS.items() if name.endswith(noun)))
        results = [plain(method(given(sample))) for sample in samples]
        return [result | {"labels": list(client.labels)} for result in results] if "Segmenter" in name else results


def given(sample):
    if isinstance(sample, tuple):
        return AudioData.create_from_array(*sample)
    return mediapipe.Image(mediapipe.ImageFormat.SRGB, sample) if isinstance(sample, np.ndarray) else sample


def plain(x):
    if isinstance(x, mediapipe.Image):
        return np.array(x.numpy_view())
    if dataclasses.is_dataclass(x):
        return {field.name: plain(getattr(x, field.name)) for field in dataclasses.fields(x)}
    return list(map(plain, x)) if isinstance(x, list) else x
