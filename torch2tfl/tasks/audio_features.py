"""transformers' feature extractors as tensor code, so that a file takes plain samples.

A file of fixed size gets a short recording with zeros after it, and no length. So the zeros at the end of a window
count as padding, and the features are those of the recording alone.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torch2tfl.errors import ConversionError, require

SHORTEST_SECONDS = 0.05  # of a window that is all zeros, this much counts as a recording, so that models get a frame
KALDI_WIDTH, KALDI_HOP, KALDI_FFT, KALDI_PREEMPHASIS = 400, 160, 512, 0.97


class Features(nn.Module):
    """From samples [batch, time] to a model's input and the mask of its frames.

    A mask of None means that nothing is padding, or that the model has no use for one.
    """

    window: int | None = None  # the samples in a window, if the model takes no other number
    computes = True  # whether the features are other than the samples

    def __init__(self, rate: int) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, samples: Tensor, padded: bool = True) -> tuple[Tensor, Tensor | None]:
        return self.extract(samples, recorded(samples, self.rate) if padded else None)

    def extract(self, samples: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def samples_for(self, example: Tensor) -> int:
        """How many give features of this one's size."""
        return self.window or example.shape[-1]


def recorded(samples: Tensor, rate: int) -> Tensor:
    """1 up to the last sample that is not zero, and 0 after it."""
    shortest = min(round(SHORTEST_SECONDS * rate), samples.shape[1] - 1)
    remaining = samples[:, shortest:].abs().flip(1).cumsum(1).flip(1)
    return functional.pad((remaining > 0).to(samples.dtype), (shortest, 0), value=1.0)


def whole_frames(mask: Tensor, width: int, hop: int) -> Tensor:
    """The mask of the frames that a sliding window makes: 1 for those that end before the padding."""
    return mask[:, width - 1 :: hop]


def standardized(x: Tensor, mask: Tensor | None, epsilon: float, correction: int = 0) -> Tensor:
    """With mean 0 and variance 1 along the last axis, where the mask is 1. Sums of so many would overflow float16."""
    share = 1.0 if mask is None else mask.mean(-1, keepdim=True)
    weights = 1.0 if mask is None else mask
    centred = (x - (x * weights).mean(-1, keepdim=True) / share) * weights
    variance = centred.square().mean(-1, keepdim=True) / (share - correction / x.shape[-1] if correction else share)
    return centred * (variance + epsilon).rsqrt()


class MelPower(nn.Module):
    """[batch, filters, frames]. `shaping` [width, width] is all that is done to a frame before its transform."""

    def __init__(self, shaping: np.ndarray, fft: int, hop: int, filters: np.ndarray) -> None:
        super().__init__()
        spectra = np.fft.rfft(shaping.astype(np.float64), fft).T
        self.hop, self.bins = hop, len(spectra)
        self.transform = nn.Buffer(torch.tensor(np.concatenate([spectra.real, spectra.imag])[:, None]).float())
        self.filters = nn.Buffer(torch.tensor(filters.T[..., None]).float())

    def forward(self, samples: Tensor) -> Tensor:
        squares = functional.conv1d(samples[:, None], self.transform, stride=self.hop).square()
        return functional.conv1d(squares[:, : self.bins] + squares[:, self.bins :], self.filters)


class Waveform(Features):
    """The samples themselves, which wav2vec2 and its relatives standardize."""

    def __init__(self, rate: int, normalizes: bool = False) -> None:
        super().__init__(rate)
        self.computes = normalizes

    def extract(self, samples: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return standardized(samples, mask, 1e-7) if self.computes else samples, mask


class LogMel(Features):
    """Whisper's. Its models learned from windows that were filled up with zeros."""

    def __init__(self, extractor: Any) -> None:
        super().__init__(extractor.sampling_rate)
        self.window, self.margin = extractor.n_samples, extractor.n_fft // 2
        hann = np.hanning(extractor.n_fft + 1)[:-1]
        self.power = MelPower(np.diag(hann), extractor.n_fft, extractor.hop_length, extractor.mel_filters)

    def extract(self, samples: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        mirrored = functional.pad(samples[:, None], (self.margin, self.margin), "reflect")[:, 0]
        bels = self.power(mirrored)[..., :-1].clamp(min=1e-10).log10()
        return torch.maximum(bels, bels.amax((1, 2), keepdim=True) - 8) / 4 + 1, None


class KaldiBanks(nn.Module):
    """Kaldi's log filter banks, of samples that are multiplied by `gain`."""

    def __init__(self, rate: int, count: int, taper: np.ndarray, gain: float = 1.0) -> None:
        super().__init__()
        filters = require("transformers").audio_utils.mel_filter_bank(
            KALDI_FFT // 2 + 1, count, 20, rate // 2, rate, mel_scale="kaldi", triangularize_in_mel_space=True
        )
        centred = np.eye(KALDI_WIDTH) - 1 / KALDI_WIDTH
        emphasized = centred - KALDI_PREEMPHASIS * np.hstack([centred[:, :1], centred[:, :-1]])
        self.power = MelPower(emphasized * taper, KALDI_FFT, KALDI_HOP, filters)
        # The gain is applied to the logarithm, as the power of 16-bit samples is far past float16.
        self.floor, self.offset = torch.finfo(torch.float32).eps / gain**2, 2 * float(np.log(gain))

    def forward(self, samples: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        banks = self.power(samples).clamp(min=self.floor).log() + self.offset
        return banks, None if mask is None else whole_frames(mask, KALDI_WIDTH, KALDI_HOP)[:, None]


class Spectrogram(Features):
    """The Audio Spectrogram Transformer's. Its models learned from banks that were filled up with zeros."""

    def __init__(self, extractor: Any) -> None:
        super().__init__(extractor.sampling_rate)
        self.window = KALDI_WIDTH + KALDI_HOP * (extractor.max_length - 1)
        self.banks = KaldiBanks(self.rate, extractor.num_mel_bins, np.hanning(KALDI_WIDTH))
        self.mean = extractor.mean if extractor.do_normalize else 0.0
        self.spread = 2 * extractor.std if extractor.do_normalize else 1.0

    def extract(self, samples: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        banks, mask = self.banks(samples, mask)
        return ((banks if mask is None else banks * mask).mT - self.mean) / self.spread, None


class StackedBanks(Features):
    """w2v-BERT's: each band is standardized, and neighbouring frames are joined."""

    def __init__(self, extractor: Any) -> None:
        super().__init__(extractor.sampling_rate)
        self.stride = extractor.stride
        self.banks = KaldiBanks(self.rate, extractor.num_mel_bins, np.hanning(KALDI_WIDTH) ** 0.85, 2**15)

    def extract(self, samples: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        banks, mask = self.banks(samples, mask)
        frames = standardized(banks, mask, 1e-7, correction=1).mT
        count = frames.shape[1] // self.stride
        stacked = frames[:, : count * self.stride].reshape(frames.shape[0], count, -1)
        return stacked, None if mask is None else whole_frames(mask[:, 0], self.stride, self.stride)

    def samples_for(self, example: Tensor) -> int:
        return KALDI_WIDTH + KALDI_HOP * (example.shape[1] * self.stride - 1)


class StandardizedLogMel(Features):
    """Parakeet's, as in NeMo."""

    def __init__(self, extractor: Any) -> None:
        super().__init__(extractor.sampling_rate)
        self.preemphasis, self.hop, fft = extractor.preemphasis or 0.0, extractor.hop_length, extractor.n_fft
        self.margin, idle = fft // 2, fft - extractor.win_length
        hann = np.pad(np.hanning(extractor.win_length), (idle // 2, idle - idle // 2))
        self.power = MelPower(np.diag(hann), fft, self.hop, np.asarray(extractor.mel_filters).T)

    def extract(self, samples: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        mask = torch.ones_like(samples) if mask is None else mask
        emphasized = (samples - self.preemphasis * functional.pad(samples[:, :-1], (1, 0))) * mask
        logs = (self.power(functional.pad(emphasized, (self.margin, self.margin))) + 2**-24).log()
        frames = functional.pad(whole_frames(mask, self.hop, self.hop), (0, 1))
        return standardized(logs, frames[:, None], 1e-10, correction=1).mT, frames

    def samples_for(self, example: Tensor) -> int:
        return self.hop * (example.shape[1] - 1)


_BY_EXTRACTOR: dict[str, Callable[[Any], Features]] = {
    "Wav2Vec2FeatureExtractor": lambda extractor: Waveform(extractor.sampling_rate, extractor.do_normalize),
    "WhisperFeatureExtractor": LogMel,
    "ASTFeatureExtractor": Spectrogram,
    "SeamlessM4TFeatureExtractor": StackedBanks,
    "ParakeetFeatureExtractor": StandardizedLogMel,
}


def features_of(extractor: Any) -> Features:
    name = type(extractor).__name__
    if name not in _BY_EXTRACTOR:
        raise ConversionError(
            f"{name} cannot be put into the file. These can: {', '.join(_BY_EXTRACTOR)}.\n"
            "Compute the features in the model's forward, or convert without a task."
        )
    return _BY_EXTRACTOR[name](extractor)


def extractor_from(settings: dict[str, Any]) -> Any:
    """From what its `to_json_string` wrote."""
    if (name := settings.get("feature_extractor_type")) not in _BY_EXTRACTOR:
        raise ConversionError(f"the file names an unknown feature extractor, {name!r}")
    return getattr(require("transformers"), name).from_dict(settings)
