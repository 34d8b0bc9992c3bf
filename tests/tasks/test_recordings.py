"""Recordings in every form give what a clean one gives."""

import numpy as np
import pytest
import soundfile

from torch2tfl.errors import ConversionError
from torch2tfl.tasks import Sample, recordings
from torch2tfl.tasks.recordings import read_recording, window_starts


def chord(rate, seconds=1):
    time = np.arange(rate * seconds) / rate
    return 0.3 * np.sin(2 * np.pi * 440 * time) + 0.2 * np.sin(2 * np.pi * 1250 * time)


def read(path):
    return read_recording(Sample(str(path), path), 16_000)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "tolerance"),
    [
        ("a.wav", 16_000, "PCM_16", 1e-4),
        ("a.WAV", 8_000, "PCM_U8", 0.02),
        ("é ü.wav", 22_050, "FLOAT", 1e-4),
        ("a.wav", 8_000, "ULAW", 0.02),
        ("a.flac", 96_000, "PCM_24", 1e-4),
        ("a.ogg", 44_100, "VORBIS", 0.03),
        ("a.mp3", 48_000, "MPEG_LAYER_III", 0.03),
    ],
)
def test_forms(tmp_path, name, rate, subtype, tolerance):
    wave = chord(rate, 7)
    soundfile.write(tmp_path / name, np.stack([1.5 * wave, 0.5 * wave], 1), rate, subtype)
    found = read(tmp_path / name)
    assert found.dtype == np.float32 and len(found) == 7 * 16_000
    np.testing.assert_allclose(found[2000:-2000], chord(16_000, 7)[2000:-2000], atol=tolerance)


def test_bad_ones_are_named(tmp_path, monkeypatch):
    (tmp_path / "broken.wav").write_bytes(b"RIFF and no more")
    soundfile.write(tmp_path / "empty.wav", [], 8000)
    soundfile.write(tmp_path / "nan.wav", [0.0, np.nan], 16_000, "FLOAT")
    soundfile.write(tmp_path / "long.wav", np.zeros(3 * 3600), 1)
    soundfile.write(tmp_path / "wide.wav", np.zeros((8000, 8)), 8000)
    monkeypatch.setattr(recordings, "LIMIT_VALUES", 50_000)
    reasons = {"broken": "", "absent": "no such", "empty": "no samples", "nan": "not finite"}
    for name, reason in (reasons | {"long": "3.0 hours, past the limit of 2", "wide": "64,000 samples"}).items():
        with pytest.raises(ConversionError, match=f"{name}.wav.*{reason}"):
            read(tmp_path / f"{name}.wav")


@pytest.mark.parametrize(
    ("length", "overlap", "starts"),
    [(3, 0, [0]), (10, 4, [0]), (11, 0, [0, 1]), (30, 0, [0, 10, 20]), (20, 4, [0, 5, 10])],
)
def test_windows_cover_the_recording(length, overlap, starts):
    assert window_starts(length, 10, overlap) == starts
