"""What stands between a model and a target."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch2tfl.errors import Problem, capital, listed
from torch2tfl.targets.limits import Role, Runtime
from torch2tfl.targets.verdicts import Verdict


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
        for verdict in self.targets:
            parts.append(_rejections(verdict, every_place) if verdict.rejected else _acceptance(verdict, bool(general)))
            parts += [_warnings(verdict, every_place)] if verdict.warnings else []
        parts[:0] = [] if self.problems else ["Nothing stands in the way."]
        return "\n\n".join([*parts, *map(capital, self.notices)])


def binding(runtimes: Sequence[Runtime], verdicts: Sequence[Verdict], *roles: Role) -> list[Verdict]:
    """The verdicts against the file of the runtimes with these roles."""
    pairs = zip(runtimes, verdicts, strict=False)
    return [verdict for runtime, verdict in pairs if runtime.role in roles and verdict.rejected]


def notices_of(runtimes: Sequence[Runtime], verdicts: Sequence[Verdict]) -> list[str]:
    """What `convert` says of a file that it writes all the same."""
    left = [_rejections(verdict) for verdict in binding(runtimes, verdicts, Role.ACCELERATOR)]
    return left + [_warnings(verdict) for verdict in verdicts if verdict.warnings]


def _acceptance(verdict: Verdict, partly: bool) -> str:
    text = f"{capital(verdict.title)} takes {'the rest' if partly else 'every operator'}."
    if partly or not (needs := verdict.needs):
        return text
    return f"{text} It needs an arena of {needs.arena_bytes} bytes, and these:\n  " + "\n  ".join(needs.operators)


def _rejections(verdict: Verdict, every_place: bool = False) -> str:
    count = len(verdict.rejected)
    heading = f"{capital(verdict.title)} rejects {count} operator{'s' * (count != 1)}:"
    if not all(problem.operator for problem in verdict.rejected):
        heading = f"{capital(verdict.title)} rejects the model:"
    return listed(heading, verdict.rejected, every_place)


def _warnings(verdict: Verdict, every_place: bool = False) -> str:
    return listed(f"On {verdict.title}, the results may be wrong:", verdict.warnings, every_place)
