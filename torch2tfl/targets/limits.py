"""A runtime's limits, as a test of any file, and its verdict on one."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch2tfl.errors import Problem
from torch2tfl.fileformat.reader import File, Operator
from torch2tfl.results import Needs, Verdict

Locate = Callable[[Operator, str], Problem]  # given an operator of the file and a hint


class Consequence(enum.Enum):
    """What it means that a runtime rejects an operator."""

    UNCONVERTIBLE = enum.auto()  # no runtime takes it, so it is the model's own problem and gets no verdict
    REFUSAL = enum.auto()  # the file does not run on the target, so `convert` refuses
    FALLBACK = enum.auto()  # the operator falls back to the CPU: `convert` says so, and `check` fails
    ADVICE = enum.auto()  # the same, on only some devices: `check` reports it, and passes


@dataclass(frozen=True)
class Finding:
    """`reason` is a sentence or two, with a way forward. It is the same for all operators that share the cause."""

    operator: Operator | None  # None if it concerns the whole file
    reason: str


@dataclass(frozen=True)
class Runtime:
    name: str
    title: str
    consequence: Consequence
    rejections: Callable[[File], Iterable[Finding]]
    warnings: Callable[[File], Iterable[Finding]] = lambda file: ()  # it runs, but may give wrong numbers
    needs: Callable[[File], Needs | None] = lambda file: None  # asked only of a file without rejections

    def verdict(self, file: File, locate: Locate) -> Verdict:
        def problem(finding: Finding) -> Problem:
            return locate(finding.operator, finding.reason) if finding.operator else Problem("", finding.reason)

        rejected, warnings = list(map(problem, self.rejections(file))), list(map(problem, self.warnings(file)))
        return Verdict(self.name, self.title, rejected, warnings, None if rejected else self.needs(file))


def by_tensor_name(operator: Operator, hint: str) -> Problem:
    """Locates an operator in a file without its source. Ours name a result `module/operator`."""
    name = operator.outputs[0].name if operator.outputs else ""
    return Problem(operator.label, hint, name.rpartition("/")[0] or name)
