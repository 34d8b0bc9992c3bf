"""A model with its example arguments, as the pipeline takes it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch2tfl import tasks
from torch2tfl.sources.versions import untested_versions


@dataclass
class Source:
    """A model with its example arguments.

    `axes` labels the leading axes of some examples: when --input resizes one, the others with its label follow.
    """

    model: Any  # a module, a program, or a mapping of signature names to programs
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    axes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=untested_versions)
    get_calibration: Callable[[], Any] | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)  # for the zip at the end of the file. A task has its own.
    task: tasks.BaseTask | None = None  # that the model has been wrapped for, or before that, of the file to verify
    precise: Sequence[str] = ()  # as in `tasks.Wrapped`
    location: str = ""  # this and the next three are as in `tasks.Given`
    weights: Any = None
    sized: bool = True
    untrained: Collection[str] = ()
