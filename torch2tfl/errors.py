"""Refusals, as data and as text for people."""

import dataclasses
import importlib
import itertools
import os
import signal
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

PLACES_SHOWN = 5
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), f"{Path(__file__).parent}{os.sep}")


@dataclass(frozen=True)
class Problem:
    """One thing in the way of a conversion, at one place in the user's model. Unknown fields are empty."""

    operator: str
    hint: str
    module: str = ""
    file: str = ""
    line: int = 0
    code: str = ""

    @property
    def place(self) -> str:
        parts = (self.module, f"{self.file}:{self.line}" if self.file else "", self.code)
        return "   ".join(filter(None, parts))


class ConversionError(Exception):
    """Every refusal. `summary` is its first paragraph, and `problems` says where in the model the causes are."""

    def __init__(self, summary: str, problems: Iterable[Problem] = ()) -> None:
        self.summary = summary
        self.problems = tuple(problems)
        super().__init__(summary, self.problems)

    def __str__(self) -> str:
        return listed(self.summary, self.problems)


class WrongUsage(ConversionError):
    """The command line is at fault, not the model."""


class Unsupported(Exception):
    """Raised by a rule that cannot convert its arguments. The text is the reason and a way forward."""


def by_cause(problems: Iterable[Problem]) -> list[list[Problem]]:
    """Those with one operator and one hint together."""
    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        groups.setdefault((problem.operator, problem.hint), []).append(problem)
    return list(groups.values())


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def one_line(text: str) -> str:
    """Names come from users and their files, and must neither steer the terminal nor forge a line of a report."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def some(names: Sequence[str], shown: int = 8) -> str:
    """The first few, and how many more there are."""
    rest = len(names) - shown
    return ", ".join(map(one_line, names[:shown])) + (f" and {rest} more" if rest > 0 else "")


def listed(heading: str, problems: Iterable[Problem], every_place: bool = False) -> str:
    """A paragraph for each cause."""
    return "\n\n".join([heading, *(_paragraph(group, every_place) for group in by_cause(problems))])


def cannot_convert(model: str, problems: list[Problem]) -> ConversionError:
    count = len({problem.operator for problem in problems if problem.operator})
    return ConversionError(f"{counted(count, 'operator')} in " * bool(count) + f"{model} cannot be converted", problems)


def shown_path(file: str) -> str:
    """A source file as a `Problem` gives it: relative to the working folder if it lies within."""
    return os.path.relpath(file) if Path(file).is_relative_to(Path.cwd()) else file


def _paragraph(problems: list[Problem], every_place: bool) -> str:
    first = problems[0]
    places = dict.fromkeys(one_line(problem.place) for problem in problems if problem.place)
    lines = list(places if every_place else itertools.islice(places, PLACES_SHOWN))
    if len(places) > len(lines):
        lines.append(f"and {len(places) - PLACES_SHOWN} more places")
    lines += first.hint.splitlines()
    uses = "once" if len(problems) == 1 else f"{len(problems)} times"
    heading = [f"  {one_line(first.operator)}, used {uses}"] if first.operator else []
    return "\n".join(heading + [f"    {line}" for line in lines])


def require(package: str, needs: str = "", distribution: str = "") -> ModuleType:
    """Import an optional package. `needs` says what for, if not for the model. pip knows it as `distribution`."""
    try:
        return importlib.import_module(package.replace("-", "_"))
    except ImportError as error:
        needs = needs or f"this model needs {package}"
        raise ConversionError(f"{needs} ({error}). Run: pip install {distribution or package}") from error


@contextmanager
def as_refusal(failure: str) -> Iterator[None]:
    """Turn what others' code raises into a refusal that begins with `failure` and shows the user's own lines."""
    try:
        yield
    except ConversionError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and _is_from_signal(error):
            raise
        message = error.msg if isinstance(error, SyntaxError) else str(error)
        summary = f"{failure}: {type(error).__name__}: {message}".removesuffix(": ")
        raise ConversionError(summary, _own_lines(error)) from error


@contextmanager
def refusing_exit() -> Iterator[None]:
    """A `sys.exit()` in the model's code would end the program with no file, and maybe with the status of success."""
    try:
        yield
    except SystemExit as error:
        if _is_from_signal(error):
            raise
        call = f"sys.exit({'' if error.code is None else repr(error.code)})"
        raise ConversionError(f"the model's code called {call}", _own_lines(error)[:1]) from error


def _is_from_signal(error: SystemExit) -> bool:
    """A program's signal handler runs on top of whatever code it interrupts, and its exit is meant."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _own_lines(error: BaseException) -> list[Problem]:
    """The user's lines in its traceback, the innermost first."""
    frames = [(at.filename, at.lineno, at.line) for at in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        frames.append((error.filename or "<", error.lineno, error.text))
    own = [frame for frame in reversed(frames) if not frame[0].startswith(("<", *_LIBRARIES))]
    return [Problem("", "", file=file, line=line or 0, code=(code or "").strip()) for file, line, code in own]


def problems_of(error: ConversionError) -> list[Problem]:
    """Its summary is a problem too, unless the others name operators."""
    named = any(problem.operator for problem in error.problems)
    first, *rest = error.problems or [Problem("", "")]
    return [first if named else dataclasses.replace(first, hint=f"{error.summary}\n{first.hint}".strip()), *rest]
