"""A runtime's limits, as a test of any file."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch2tfl.reader import File, Operator


class Role(enum.Enum):
    """What it means that a runtime rejects an operator."""

    REQUIRED = enum.auto()  # the file does not run, so `convert` refuses
    ACCELERATOR = enum.auto()  # the operator falls back to the CPU: `convert` says so, and `check` fails
    ADVISORY = enum.auto()  # the same, on only some devices: `check` reports it, and passes


@dataclass(frozen=True)
class Finding:
    """`reason` is a sentence or two, with a way forward. It is the same for all operators that share the cause."""

    operator: Operator | None  # None if it concerns the whole file
    reason: str


@dataclass(frozen=True)
class Needs:
    """What a microcontroller's program must provide."""

    arena_bytes: int
    operators: list[str]  # the calls that register them


@dataclass(frozen=True)
class Runtime:
    name: str
    title: str
    role: Role
    rejections: Callable[[File], Iterable[Finding]]
    warnings: Callable[[File], Iterable[Finding]] = lambda file: ()  # it runs, but may give wrong numbers
    needs: Callable[[File], Needs | None] = lambda file: None  # asked only of a file without rejections
