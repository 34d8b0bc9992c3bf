"""A loaded model, and how the failures of the code that loads it are told."""

import importlib
import os
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from torch2tfl.errors import ConversionError, Problem

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), f"{Path(__file__).parents[1]}{os.sep}")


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
    notices: list[str] = field(default_factory=list)
    get_calibration: Any = None


def require(package: str) -> ModuleType:
    """Import an optional package."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ConversionError(f"this model needs {package} ({error}). Run: pip install {package}") from error


@contextmanager
def blame(failure: str) -> Iterator[None]:
    """Turn what others' code raises into a refusal that begins with `failure` and shows the user's own lines."""
    try:
        yield
    except ConversionError:
        raise
    except (Exception, SystemExit) as error:
        frames = [(at.filename, at.lineno, at.line) for at in traceback.extract_tb(error.__traceback__)]
        message = str(error)
        if isinstance(error, SyntaxError):
            frames.append((error.filename or "<", error.lineno, error.text))
            message = error.msg
        problems = [
            Problem("", "", file=file, line=line or 0, code=(code or "").strip())
            for file, line, code in reversed(frames)
            if not file.startswith(("<", *_LIBRARIES))
        ]
        raise ConversionError(f"{failure}: {type(error).__name__}: {message}".removesuffix(": "), problems) from error
