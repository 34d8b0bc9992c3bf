"""What a run answers when Python needs the value of a number that comes from data."""

import itertools
import sys
from types import FrameType
from typing import Any

import sympy
import torch
from torch import fx

from torch2tfl.pytorch.decisions.branches import sources_of
from torch2tfl.pytorch.decisions.bytecode import flow_of
from torch2tfl.pytorch.decisions.constants import VARIES
from torch2tfl.pytorch.decisions.runs import Run
from torch2tfl.pytorch.decisions.stand_ins import replaceable_at
from torch2tfl.pytorch.decisions.ways import Choice

MOST_VALUES = 64  # of an integer that Python needs as a plain number. Each is a way of its own.

_PLAIN_NUMBER = f"""\
Only an integer with at most {MOST_VALUES} possible values can be tried one by one. Bound it with torch._check,
or keep it in a tensor and use PyTorch's operators on it."""


def answer(run: Run, number: Any) -> bool | int | float:
    """`number` is export's node of a SymBool, a SymInt or a SymFloat."""
    if run.has_ended:
        run.stop(None)
    expr = _without_constants(run, number.expr)
    if not expr.free_symbols:
        return number.pytype(expr)
    if number.pytype is bool:
        return _decide(run, expr)[0]
    frames = run.places.frames(sys._getframe())
    if frames and not run.call_start:
        line = frames[-1].f_code, frames[-1].f_lineno
        if line not in run.context.lines and (names := replaceable_at(*line, frames[-1].f_globals)):
            run.context.lines[line] = names
            run.stop(None)
    if number.pytype is int:
        if (values := _possible_values(run, expr)) is not None:
            value = next((n for n in values[:-1] if _decide(run, sympy.Eq(expr, n))[0]), values[-1])
            run.recorder.knowledge.assume(sympy.Eq(expr, value), True)
            return value
        if frames and not run.call_start and _subscripts(frames[-1]) and not _is_carried(run, expr):
            return _position(run, expr)
    run.refuse("needs a tensor's value as a plain Python number", _PLAIN_NUMBER)


def text_of(run: Run, number: Any, spec: str) -> str:
    """The text may name a layer, as in f"expert_{n}". Where it cannot be had, a blank will do for a message."""
    frame = run.places.frames(sys._getframe())[-1]
    if flow_of(frame.f_code).goes_straight_to_raise(frame.f_lasti):
        return "..."
    if number.node.pytype is not float and (number.node.pytype is bool or _possible_values(run, number.node.expr)):
        return format(number.node.pytype(number), spec)
    run.has_blank_text = True
    return "..."


def _decide(run: Run, condition: Any) -> tuple[bool, bool]:
    """The way to go, and whether the other raises IndexError at once. A decision that is new ends the run."""
    knowledge = run.recorder.knowledge
    known = knowledge.decided.get(condition)
    if known is None and (knowledge.now(), condition) not in knowledge.open:
        known = knowledge.env._maybe_evaluate_static(condition)
    if known is not None:
        return bool(known), False
    if (choice := run.replayed(Choice)) is None:
        found = _sources(run, condition)
        if len(found) < len(condition.free_symbols):
            run.refuse("decides on a number that no tensor of its own holds", "Compute the condition from a tensor.")
        run.stop(run.decision(condition, list(dict.fromkeys(node for node, _ in found.values()))))
    knowledge.assume(condition, choice.value)
    return choice.value, choice.is_past_the_end


def _sources(run: Run, expr: Any) -> dict[sympy.Symbol, tuple[fx.Node, int | None]]:
    """The first node that each symbol can be read off."""
    found: dict[sympy.Symbol, tuple[fx.Node, int | None]] = {}
    wanted = expr.free_symbols
    for node in itertools.chain(run.recorder.tracer.graph.find_nodes(op="placeholder"), run.nodes()):
        found |= {symbol: (node, axis) for symbol, axis in sources_of(node) if symbol in wanted} | found
    return found


def _without_constants(run: Run, expr: Any) -> Any:
    """For the items that operators take themselves, as `x.view(n)` does of a tensor `n`."""
    known = run.context.numbers
    if not expr.free_symbols <= known.keys():
        for symbol, (node, axis) in _sources(run, expr).items():
            if (value := run.context.constants.value(node, run.nodes())) is not VARIES:
                value = sympy.sympify(value + 0 if axis is None else value.shape[axis])
            known.setdefault(symbol, value)
    numbers = {symbol: known[symbol] for symbol in expr.free_symbols if known.get(symbol, VARIES) is not VARIES}
    for symbol, value in numbers.items():
        run.recorder.knowledge.assume(sympy.Eq(symbol, value), True)
    return expr.xreplace(numbers)


def _possible_values(run: Run, expr: Any) -> range | None:
    bounds = run.recorder.knowledge.env.bound_sympy(expr)
    if bounds.lower.is_Integer and bounds.upper.is_Integer and bounds.upper - bounds.lower < MOST_VALUES:
        return range(bounds.lower, bounds.upper + 1)
    return None


def _is_carried(run: Run, expr: Any) -> bool:
    """A loop that goes through a list is better unrolled."""
    carried = run.body[0].leaves.values() if run.body else ()
    return any(isinstance(n, torch.SymInt) and n.node.expr in expr.free_symbols for n in carried)


def _subscripts(frame: FrameType) -> bool:
    step = flow_of(frame.f_code).at(frame.f_lasti)
    return (
        "SUBSCR" in step.opname or step.argrepr == "[]" or frame.f_globals["__name__"] == "torch.nn.modules.container"
    )


def _position(run: Run, expr: Any) -> int:
    """An index into a sequence, whose length shows only in its IndexError."""
    for values in (range(MOST_VALUES + 1), range(-1, -MOST_VALUES - 2, -1)):
        for value in values:
            is_it, is_past_the_end = _decide(run, sympy.Eq(expr, value))
            if is_it:
                return value
            if is_past_the_end:
                break
        else:
            run.refuse("needs a tensor's value as a plain Python number", _PLAIN_NUMBER)
    raise IndexError("index out of range")
