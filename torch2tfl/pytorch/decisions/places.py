"""Telling when a run comes to a statement that the other way of a decision may come to as well."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch

from torch2tfl.pytorch.decisions.bytecode import flow_of
from torch2tfl.pytorch.decisions.stand_ins import STAND_INS
from torch2tfl.pytorch.locations import in_model_code

Place = Hashable  # one call of a function, a statement in it, and the round of each loop about that
Line = tuple[CodeType, int]

_CALL_MODULE = torch.nn.Module._call_impl
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass
class _Call:
    """A call or a loop is named after the first decision within it, so all runs through that agree on the name."""

    name: Hashable
    rounds: dict[int, tuple[Hashable, int]] = field(default_factory=dict)  # each block's name, and its rounds since


class Places:
    """Reports the statements of the calls that were under way at some decision.

    The ways can be joined there: the callers have not moved, and all else that could differ is in a variable.
    """

    def __init__(
        self, root: FrameType, arrive: Callable[[Place, FrameType], None], lines: Mapping[Line, list[str]]
    ) -> None:
        """On `lines`, those builtins are replaced by their stand-ins."""
        self._root, self._arrive, self._lines = root, arrive, lines
        self._codes = {code for code, _ in lines}
        self._calls: dict[FrameType, _Call] = {}
        self._replaced: dict[FrameType, contextlib.ExitStack] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _tracing(self._on_call), mock.patch.object(torch.nn.Module, "_call_impl", _call_module):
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
        if event != "line":
            return self._on_line
        if call := self._calls.get(frame):
            self._on_statement(call, frame)
        if names := self._lines.get((frame.f_code, frame.f_lineno)):
            stack = self._replaced[frame] = contextlib.ExitStack()
            for name in names:
                if name in frame.f_globals:
                    stack.callback(frame.f_globals.__setitem__, name, frame.f_globals[name])
                else:
                    stack.callback(frame.f_globals.pop, name)
                frame.f_globals[name] = STAND_INS[name]
        return self._on_line

    def _on_statement(self, call: _Call, frame: FrameType) -> None:
        flow, offset = flow_of(frame.f_code), frame.f_lasti
        if offset not in flow.stacks:
            return
        blocks = flow.blocks(offset)
        call.rounds = {block: call.rounds[block] for block in blocks if block in call.rounds}
        if len(call.rounds) < len(blocks):  # a loop that began after the decision may run over anything
            return
        if flow.begins_statement(offset) and not flow.ends_with_block(offset):
            self._arrive((call.name, offset, *call.rounds.values()), frame)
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
