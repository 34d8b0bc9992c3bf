"""The mark for a model that is quantized itself, and so is no exact reference.

A value that is one step off changes the rounding of all later layers. So a slight disturbance moves the results of a
deep model by about all its quantization noise, and no other runtime can come closer to them than that.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from torch2tfl.capture import Arguments
from torch2tfl.pytorch import ao, replace_tensors
from torch2tfl.transforms import noise
from torch2tfl.verification.perturbation import Jitter
from torch2tfl.verification.reference import ModelError, eager
from torch2tfl.verification.snr import LEAST_SNR_OF_VARIATION, Marks
from torch2tfl.verification.trials import Trial

DISTURBANCE = 1e-3  # of each value, which is well under a step of 8 bits
MARGIN = 6.0  # dB, as it may not reach every layer


def marks_for(marks: Marks, module: torch.nn.Module, arguments: Arguments, seed: int, trials: Sequence[Trial]) -> Marks:
    """The file may differ from the model as much as the model differs from itself. It still gets its warning."""
    if not (marks.warns and ao.rounds(module)):
        return marks
    pairs, disturbed = defaultdict(list), Jitter(1, DISTURBANCE).moved
    with eager(module, arguments, seed) as reference, contextlib.suppress(ModelError):
        replace_tensors(module, disturbed, parameters=True)
        for trial in trials:
            for path, x in (reference(list(map(disturbed, trial.inputs))) or {}).items():
                y = trial.outputs.get(path)
                if isinstance(y, Tensor) and y.is_floating_point() and y.numel() and x.shape == y.shape:
                    pairs[path].append((x, y))
    own = [ratio.decibels - MARGIN for some in pairs.values() for ratio in noise.ratios(some) if not ratio.part]
    least = max(min([marks.least, *own]), LEAST_SNR_OF_VARIATION)
    return dataclasses.replace(marks, least=min(marks.least, float(round(least))))
