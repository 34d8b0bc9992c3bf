"""Recordings as people keep them, as mono samples at a model's rate, and the windows that a file takes of them."""

import math
from pathlib import Path

import numpy as np

from torch2tfl.errors import ConversionError, one_line, require
from torch2tfl.tasks.samples import Sample, regular_file

LIMIT_SECONDS = 2 * 60 * 60
LIMIT_VALUES = 2**30  # in all channels, at the recording's own rate
FORMATS = "WAV, FLAC, Ogg, Opus, MP3, AIFF, AU, CAF"
BLOCK_VALUES = 2**18
END_MARK = 1e-12  # far below any recording's smallest step


def read_recording(sample: Sample, rate: int) -> np.ndarray:
    """float32 samples from -1 to 1. An array is taken to have the rate already."""
    content, name = sample.content, one_line(sample.name)
    if isinstance(content, Path):
        samples = _decoded(content, rate)
    elif isinstance(content, np.ndarray) and content.ndim == 1 and content.dtype.kind == "f":
        samples = content.astype(np.float32)
    else:
        raise ConversionError(f"{name} must be a path, or a float array of mono samples at {rate} Hz")
    if not samples.size:
        raise ConversionError(f"{name} has no samples")
    if not np.isfinite(samples).all():
        raise ConversionError(f"{name} has samples that are not finite")
    return samples


def _decoded(path: Path, rate: int) -> np.ndarray:
    """A block at a time, so only the result must fit in memory."""
    needs = "recordings need soundfile and soxr", "'torch2tfl[audio]'"
    soundfile, soxr, name = require("soundfile", *needs), require("soxr", *needs), one_line(str(path))
    try:
        with regular_file(path).open("rb") as stream, soundfile.SoundFile(stream) as sound:
            _check_size(name, sound.frames, sound.samplerate, sound.channels)
            # soundfile would seek after every read, and MP3's decoder loses some samples to each seek.
            sound.seekable = lambda: False
            resampler, pieces = soxr.ResampleStream(sound.samplerate, rate, 1), []
            # A low rate must not turn one block into very many samples.
            frames = min(BLOCK_VALUES // sound.channels, 10 * sound.samplerate)
            while len(block := sound.read(frames, "float32", always_2d=True)):
                mono = block.mean(1)
                pieces.append(mono if sound.samplerate == rate else resampler.resample_chunk(mono))
            pieces.append(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    except soundfile.LibsndfileError as error:
        reason = error.error_string.removeprefix("Error : ").rstrip(".")
        raise ConversionError(f"{name} is broken, or is none of {FORMATS}: {reason}") from error
    except OSError as error:
        raise ConversionError(f"cannot read {name}: {error.strerror}") from error
    return np.concatenate(pieces)


def _check_size(name: str, frames: int, rate: int, channels: int) -> None:
    if frames > LIMIT_SECONDS * rate:
        length, limit = f"{frames / rate / 3600:,.1f} hours", f"{LIMIT_SECONDS // 3600}"
    elif frames * channels > LIMIT_VALUES:
        length, limit = f"{frames * channels:,} samples", f"{LIMIT_VALUES:,}"
    else:
        return
    raise ConversionError(f"the recording {name} has {length}, past the limit of {limit}. Split it.")


def window_starts(length: int, window: int, overlap: int = 0) -> list[int]:
    """The fewest windows that cover a recording, evenly spread. Only one shorter than a window needs padding."""
    spare = max(length - window, 0)
    return np.linspace(0, spare, 1 + math.ceil(spare / (window - overlap))).round().astype(int).tolist()


def window_at(samples: np.ndarray, start: int, window: int) -> np.ndarray:
    """A file takes the zeros at the end for padding, so a recording's own silence gets a last sample that is not 0."""
    piece, result = samples[start : start + window], np.zeros(window, np.float32)
    result[: len(piece)] = piece
    result[len(piece) - 1] = piece[-1] or END_MARK
    return result
