"""What verification is given, for a file and for one of its signatures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch2tfl.capture import Arguments, Exportable
from torch2tfl.ir import Origin
from torch2tfl.options import VerifyOptions
from torch2tfl.runtime import ModelFile, Runner, Session

if TYPE_CHECKING:
    from torch2tfl.verification.answers import Exam

Pairing = Callable[[dict[str, Tensor], dict[str, Tensor]], tuple[dict[str, Tensor], dict[str, Tensor]]]
RealInputs = Mapping[str, Sequence[Sequence[Tensor]]]


@dataclass(frozen=True)
class Background:
    """What is known apart from the source and the file. `Job` says what each is for."""

    samples: RealInputs = field(default_factory=dict)
    spare_samples: RealInputs = field(default_factory=dict)
    origins: Sequence[Sequence[Origin]] = ()
    exam: "Exam | None" = None


@dataclass(frozen=True)
class Job:
    source: Exportable
    file: ModelFile
    signature: Runner
    settings: VerifyOptions
    samples: Sequence[Sequence[Tensor]]  # real inputs, in the file's order. They take the place of made-up ones.
    arguments: Arguments = ((), {})  # the example's args and kwargs
    module: torch.nn.Module | None = None  # stands in for the source, in a later state
    prelude: Callable[[Session], None] = lambda session: None  # brings a new interpreter to that state
    spare_samples: Sequence[Sequence[Tensor]] = ()  # further real inputs, for the ways that `samples` do not take
    origins: Sequence[Sequence[Origin]] = ()  # of each operator of each subgraph, where the conversion is at hand
    pairing: Pairing | None = None  # picks the rows of a quantized file's outputs and of PyTorch's that belong together
    answers_pass: bool = False  # the file does its task's job, which then counts for more than a ratio
