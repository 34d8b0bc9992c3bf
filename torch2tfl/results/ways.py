"""How many of the ways through a file's IF operators a verification reached."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch2tfl.errors import counted, one_line

MODULES_SHOWN = 4


@dataclass(frozen=True)
class Way:
    """The side of one IF on which its condition is `condition`. Unknown fields are empty."""

    condition: bool
    module: str = ""
    file: str = ""
    line: int = 0
    code: str = ""


@dataclass(frozen=True)
class Ways:
    """Each IF has two. `inputs_tried` counts those of the search for ways that the usual trials did not take."""

    total: int
    reached: int
    inputs_tried: int
    missed: list[Way]

    @staticmethod
    def together(parts: Sequence["Ways"]) -> "Ways | None":
        if not parts:
            return None
        total, missed = sum(one.total for one in parts), [way for one in parts for way in one.missed]
        return Ways(total, total - len(missed), sum(one.inputs_tried for one in parts), missed)

    def __str__(self) -> str:
        return f"{self.reached} of {self.total} ways reached"

    def notices(self, advice: str) -> list[str]:
        """One for each line and side that was missed."""
        groups = defaultdict(list)
        for way in self.missed:
            groups[way.file, way.line, way.condition].append(way)
        return [f"{_never_compared(ways)} {advice}" for ways in groups.values()]


def _never_compared(ways: Sequence[Way]) -> str:
    first, modules = ways[0], list(dict.fromkeys(way.module for way in ways if way.module))
    where = f" at {first.file}:{first.line}" if first.file else ""
    where += f" (`{first.code}`)" if first.code else ""
    where += f" in {', '.join(modules[:MODULES_SHOWN])}" if modules else ""
    where += f" and {counted(len(modules) - MODULES_SHOWN, 'more module')}" if len(modules) > MODULES_SHOWN else ""
    side = "true" if first.condition else "false"
    if len(ways) == 1:
        return one_line(f"No input made the decision{where} come out {side}, so that way was never compared.")
    return one_line(
        f"No input made {len(ways)} of the decisions{where} come out {side}, so those ways were never compared."
    )
