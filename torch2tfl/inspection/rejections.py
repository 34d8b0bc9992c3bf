"""What a runtime would make of a file, grouped by cause."""

import dataclasses
import traceback

import numpy as np

from torch2tfl.console import Document
from torch2tfl.errors import Problem, by_cause
from torch2tfl.reader import File, Operator
from torch2tfl.targets.limits import Runtime
from torch2tfl.targets.verdicts import Verdict, by_tensor_name, verdict

UNCHECKED = "The check stopped here, at inputs, outputs or options that no kernel takes. The file may be damaged."
# What a rule raises on an operator that is well formed, but senseless.
_SURPRISES = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, AssertionError, StopIteration)


def judged(runtime: Runtime, file: File) -> Document:
    try:
        with np.errstate(all="ignore"):
            found = verdict(runtime, file, _locate)
    except _SURPRISES as error:
        found = Verdict(runtime.name, runtime.title, [_unchecked(error)])
    return {
        "runtime": found.runtime,
        "title": found.title,
        "rejected": _by_cause(found.rejected),
        "warnings": _by_cause(found.warnings),
        "needs": found.needs and dataclasses.asdict(found.needs),
    }


def _locate(operator: Operator, hint: str) -> Problem:
    return dataclasses.replace(by_tensor_name(operator, hint), operator=operator.label)


def _unchecked(error: Exception) -> Problem:
    """At the operator that the innermost rule was looking at."""
    variables = (value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values())
    operators = [value for value in variables if isinstance(value, Operator)]
    return _locate(operators[-1], UNCHECKED) if operators else Problem("", UNCHECKED)


def _by_cause(problems: list[Problem]) -> list[Document]:
    """The commonest first."""
    return [
        {
            "operator": group[0].operator,
            "hint": group[0].hint,
            "count": len(group),
            "places": [*dict.fromkeys(problem.module for problem in group if problem.module)],
        }
        for group in sorted(by_cause(problems), key=lambda group: -len(group))
    ]
