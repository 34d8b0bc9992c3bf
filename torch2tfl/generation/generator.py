"""What the pipeline sees of a model that brings its own signatures and its own judge."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch.export import ExportedProgram

    from torch2tfl.capture import Captured
    from torch2tfl.options import VerifyOptions
    from torch2tfl.results import Report
    from torch2tfl.runtime import ModelFile


@dataclass(frozen=True)
class WholeModel:
    """A program with all the signatures' layers, which is calibrated in their place. Each sample has its inputs."""

    program: ExportedProgram
    samples: Sequence[list[Tensor]]
    held_out: Sequence[list[Tensor]]
    notices: Sequence[str]


class Generator:
    """A task's `wrap` may give one in place of a module. Its modules keep the paths that the user knows."""

    name: str
    apart: Sequence[str] = ()  # the signatures that become files of their own, in the zip of the others' file
    judged_on: str | None = None  # the signature whose real inputs `verify_on` takes

    def programs(self, static: bool) -> Mapping[str, ExportedProgram | Captured]:
        """By signature. With `static`, no size may vary inside them."""
        raise NotImplementedError

    def whole(self) -> WholeModel | None:
        """If it holds calibration data of its own."""
        return None

    def verify(self, file: ModelFile, settings: VerifyOptions) -> Report:
        raise NotImplementedError

    def verify_on(self, file: ModelFile, settings: VerifyOptions, real: Sequence[Sequence[Tensor]]) -> Report:
        """Each sample has the inputs in the file's order. There are none without calibration data."""
        return self.verify(file, settings)
