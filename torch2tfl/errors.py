"""Refusals, as data and as text for people."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

PLACES_SHOWN = 5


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


def listed(heading: str, problems: Iterable[Problem], every_place: bool = False) -> str:
    """A paragraph for each cause."""
    return "\n\n".join([heading, *(_paragraph(group, every_place) for group in by_cause(problems))])


def cannot_convert(model: str, problems: list[Problem]) -> ConversionError:
    count = len({problem.operator for problem in problems})
    return ConversionError(f"{count} operator{'s' * (count != 1)} in {model} cannot be converted", problems)


def shown_path(file: str) -> str:
    """A source file as a `Problem` gives it: relative to the working folder if it lies within."""
    return os.path.relpath(file) if Path(file).is_relative_to(Path.cwd()) else file


def _paragraph(problems: list[Problem], every_place: bool) -> str:
    first = problems[0]
    places = dict.fromkeys(problem.place for problem in problems if problem.place)
    lines = list(places if every_place else itertools.islice(places, PLACES_SHOWN))
    if len(places) > len(lines):
        lines.append(f"and {len(places) - PLACES_SHOWN} more places")
    lines += first.hint.splitlines()
    uses = "once" if len(problems) == 1 else f"{len(problems)} times"
    heading = [f"  {first.operator}, used {uses}"] if first.operator else []
    return "\n".join(heading + [f"    {line}" for line in lines])
