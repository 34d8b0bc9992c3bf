"""Telling when a run comes to a statement that the other way of a decision may come to as well."""

import contextlib
import inspect
import sys
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Protocol
from unittest import mock

import torch

from torch2tfl.pytorch.decisions.bytecode import flow_of
from torch2tfl.pytorch.decisions.stand_ins import STAND_INS, Counter, counting_into
from torch2tfl.pytorch.locations import in_model_code

Place = Hashable  # one call of a function, a statement in it, and the round of each loop about that
Line = tuple[CodeType, int]
Head = tuple[CodeType, int]  # a loop, by the offset that its rounds begin at

_CALL_MODULE = torch.nn.Module._call_impl
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass
class _Call:
    """A call or a loop is named after the first decision within it, so all runs through that agree on the name."""

    name: Hashable
    rounds: dict[int, tuple[Hashable, int]] = field(default_factory=dict)  # each block's name, and its rounds since
    turns: dict[int, int] = field(default_factory=dict)  # how often it has come to the head of each loop that it is in


class Visitor(Protocol):
    """`names` is the frame's `f_locals`, which a visitor may change."""

    def on_place(self, place: Place, frame: FrameType, names: dict[str, Any]) -> None: ...
    def on_loop_start(self, head: Head, frame: FrameType, names: dict[str, Any]) -> None: ...
    def on_coming_back(self, head: Head, frame: FrameType, names: dict[str, Any]) -> None: ...
    def on_leaving(self, head: Head, frame: FrameType) -> None: ...


class Places:
    """Reports the statements of the calls that were under way at some decision.

    The ways can be joined there: the callers have not moved, and all else that could differ is in a variable.
    """

    def __init__(
        self, root: FrameType, visitor: Visitor, lines: Mapping[Line, list[str]], rolled: Mapping[Head, int]
    ) -> None:
        """On `lines`, those builtins are replaced by their stand-ins. A `rolled` loop starts after so many rounds."""
        self._root, self._visitor, self._lines, self._rolled = root, visitor, lines, rolled
        self._codes = {code for code, _ in (*lines, *rolled)}
        self._visits: dict[FrameType, dict[int, int]] = {}  # to the head of each rolled loop that a frame is in
        self.counters: dict[FrameType, dict[int, Counter]] = {}  # by the offset of the loop that runs over each
        self._calls: dict[FrameType, _Call] = {}
        self._replaced: dict[FrameType, contextlib.ExitStack] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        calls = mock.patch.object(torch.nn.Module, "_call_impl", _call_module)
        with _tracing(self._on_call), calls, counting_into(self.counters):
            try:
                yield
            finally:
                for stack in reversed(self._replaced.values()):
                    stack.close()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return _tracing(None)

    def frames(self, frame: FrameType | None) -> list[FrameType]:
        """The model's, from the outermost to this one."""
        found = []
        while frame and frame is not self._root:
            if frame.f_code is _call_module.__code__ or in_model_code(frame):
                found.append(frame)
            frame = frame.f_back
        return found[::-1]

    def line(self) -> Line | None:
        return next(((frame.f_code, frame.f_lineno) for frame in self.frames(sys._getframe())[::-1]), None)

    def turns(self) -> dict[Head, int]:
        calls = ((frame, self._calls.get(frame)) for frame in self.frames(sys._getframe()))
        return {(frame.f_code, head): n for frame, call in calls if call for head, n in sorted(call.turns.items())}

    def position(self) -> list[tuple[int, ...]]:
        """How far the run has come. Of two positions, the greater is usually the later."""
        position = []
        for frame in self.frames(sys._getframe()):
            rounds = self._calls[frame].rounds if frame in self._calls else {}
            blocks = [(block, rounds.get(block, (None, 0))[1]) for block in flow_of(frame.f_code).blocks(frame.f_lasti)]
            position.append((*(number for block in blocks for number in block), frame.f_lasti))
        return position

    def note(self, decision: Hashable, choice: Hashable) -> None:
        """The run is making this choice at this decision."""
        for depth, frame in enumerate(self.frames(sys._getframe())):
            if frame.f_code.co_flags & _RESUMABLE:
                continue
            call, flow = self._calls.setdefault(frame, _Call((decision, depth))), flow_of(frame.f_code)
            blocks = flow.blocks(frame.f_lasti)
            call.rounds = {block: call.rounds.get(block, (decision, 0)) for block in blocks}
            if blocks and flow.at(frame.f_lasti).opname == "FOR_ITER":  # the iterator decides, and is out of sight
                call.rounds[blocks[-1]] = choice, 0
            frame.f_trace = self._on_line

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if frame.f_code in self._codes else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame in self._replaced:
            self._replaced.pop(frame).close()
        if event == "return":
            self._leave_loops(frame, None)
        if event != "line":
            return self._on_line
        flow, offset = flow_of(frame.f_code), frame.f_lasti
        if offset in flow.stacks:
            variables = frame.f_locals
            if not flow.ends_with_block(offset):
                self._leave_loops(frame, offset)
            if call := self._calls.get(frame):
                self._on_statement(call, frame, variables)
            if (head := (frame.f_code, offset)) in self._rolled:
                self._on_head(head, frame, variables)
        if names := self._lines.get((frame.f_code, frame.f_lineno)):
            stack = self._replaced[frame] = contextlib.ExitStack()
            for name in names:
                if name in frame.f_globals:
                    stack.callback(frame.f_globals.__setitem__, name, frame.f_globals[name])
                else:
                    stack.callback(frame.f_globals.pop, name)
                frame.f_globals[name] = STAND_INS[name]
        return self._on_line

    def _on_head(self, head: Head, frame: FrameType, names: dict[str, Any]) -> None:
        visits = self._visits.setdefault(frame, {})
        before = visits.get(head[1], 0)
        visits[head[1]] = before + 1
        if before == self._rolled[head]:
            self._visitor.on_loop_start(head, frame, names)
        elif before > self._rolled[head]:
            self._visitor.on_coming_back(head, frame, names)

    def _leave_loops(self, frame: FrameType, offset: int | None) -> None:
        visits, loops = self._visits.get(frame, {}), flow_of(frame.f_code).loops
        for head in [head for head in visits if offset is None or offset not in loops[head]]:
            del visits[head]
            self._visitor.on_leaving((frame.f_code, head), frame)

    def _on_statement(self, call: _Call, frame: FrameType, names: dict[str, Any]) -> None:
        flow, offset = flow_of(frame.f_code), frame.f_lasti
        call.turns = {head: n for head, n in call.turns.items() if offset in flow.loops[head]}
        if offset in flow.loops:
            call.turns[offset] = call.turns.get(offset, 0) + 1
        blocks = flow.blocks(offset)
        call.rounds = {block: call.rounds[block] for block in blocks if block in call.rounds}
        if len(call.rounds) < len(blocks):  # a loop that began after the decision may run over anything
            return
        if flow.begins_statement(offset) and not flow.ends_with_block(offset):
            visits = tuple(self._visits.get(frame, {}).items())
            self._visitor.on_place((call.name, offset, visits, *call.rounds.values()), frame, names)
        if blocks and flow.instructions[offset].opname == "FOR_ITER":
            name, count = call.rounds[blocks[-1]]
            call.rounds[blocks[-1]] = name, count + 1


def _call_module(*args: Any, **kwargs: Any) -> Any:
    """Its last line is a place to join at, even if the module is called in the middle of an expression."""
    result = _CALL_MODULE(*args, **kwargs)
    return result


@contextlib.contextmanager
def _tracing(function: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)
