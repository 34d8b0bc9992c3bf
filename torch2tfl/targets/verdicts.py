"""What each runtime makes of a file, told by the places in the user's model."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch2tfl.errors import Problem
from torch2tfl.reader import File, Operator
from torch2tfl.targets.limits import Finding, Needs, Runtime

Locate = Callable[[Operator, str], Problem]  # given an operator of the file and a hint


@dataclass(frozen=True)
class Verdict:
    runtime: str
    title: str
    rejected: list[Problem]
    warnings: list[Problem] = field(default_factory=list)
    needs: Needs | None = None


def by_tensor_name(operator: Operator, hint: str) -> Problem:
    """For a file without its source. Ours name a result `module/operator`."""
    name = operator.outputs[0].name if operator.outputs else ""
    return Problem(operator.name, hint, name.rpartition("/")[0] or name)


def verdict(runtime: Runtime, file: File, locate: Locate) -> Verdict:
    def problem(finding: Finding) -> Problem:
        return locate(finding.operator, finding.reason) if finding.operator else Problem("", finding.reason)

    rejected, warnings = list(map(problem, runtime.rejections(file))), list(map(problem, runtime.warnings(file)))
    return Verdict(runtime.name, runtime.title, rejected, warnings, None if rejected else runtime.needs(file))
