"""What a runtime makes of a file, and all that stands between a model and a target."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch2tfl.errors import Problem, by_cause, capital, counted, listed
from torch2tfl.results.formatting import to_json


@dataclass(frozen=True)
class Needs:
    """What a microcontroller's program must provide."""

    arena_bytes: int
    operators: list[str]  # the calls that register them


@dataclass(frozen=True)
class Cause:
    """The problems with one operator and one hint."""

    operator: str
    hint: str
    count: int
    places: list[str]


@dataclass(frozen=True)
class Verdict:
    runtime: str
    title: str
    rejected: list[Problem]
    warnings: list[Problem]
    needs: Needs | None

    def to_dict_by_cause(self) -> dict[str, Any]:
        return to_json(self) | {"rejected": to_json(causes(self.rejected)), "warnings": to_json(causes(self.warnings))}

    def text(self, every_place: bool = False, of: str = "every operator") -> str:
        parts = [self.rejections_text(every_place) or f"{capital(self.title)} takes {of}."]
        if self.needs and of == "every operator":
            parts[0] += f" It needs an arena of {self.needs.arena_bytes} bytes, and these:"
            parts[0] += "".join(f"\n  {call}" for call in self.needs.operators)
        return "\n\n".join(filter(None, [*parts, self.warnings_text(every_place)]))

    def rejections_text(self, every_place: bool = False) -> str:
        """Empty if there are none."""
        what = counted(len(self.rejected), "operator") if all(one.operator for one in self.rejected) else "the model"
        return listed(f"{capital(self.title)} rejects {what}:", self.rejected, every_place) if self.rejected else ""

    def warnings_text(self, every_place: bool = False) -> str:
        heading = f"On {self.title}, the results may be wrong:"
        return listed(heading, self.warnings, every_place) if self.warnings else ""


def causes(problems: Iterable[Problem]) -> list[Cause]:
    """The commonest first."""
    return [
        Cause(group[0].operator, group[0].hint, len(group), [*dict.fromkeys(one.place for one in group if one.place)])
        for group in sorted(by_cause(problems), key=len, reverse=True)
    ]


@dataclass(frozen=True)
class Findings:
    """True if the model converts and its target takes all of it.

    `problems` is all that stands in the way. `targets` has each runtime's verdict, with warnings and advice too.
    """

    problems: list[Problem]
    targets: list[Verdict] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        return {"ok": bool(self), **dataclasses.asdict(self)}

    def __str__(self) -> str:
        return self.text()

    def text(self, every_place: bool = False) -> str:
        rejected = {id(problem) for verdict in self.targets for problem in verdict.rejected}
        general = [problem for problem in self.problems if id(problem) not in rejected]
        parts = [listed("The model cannot be converted:", general, every_place)] if general else []
        parts += [verdict.text(every_place, "the rest" if general else "every operator") for verdict in self.targets]
        parts[:0] = [] if self.problems else ["Nothing stands in the way."]
        return "\n\n".join([*parts, *map(capital, self.notices)])
