"""What the pipeline sees of a model that brings its own signatures and its own judge."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from torch2tfl.options import VerifyOptions
    from torch2tfl.results import Report
    from torch2tfl.runtime import ModelFile


class Generator:
    """A task's `wrap` may give one in place of a module. Its modules keep the paths that the user knows."""

    name: str

    def programs(self, static: bool) -> dict[str, ExportedProgram]:
        """By signature. With `static`, no size may vary inside them."""
        raise NotImplementedError

    def verify(self, file: ModelFile, settings: VerifyOptions) -> Report:
        raise NotImplementedError
