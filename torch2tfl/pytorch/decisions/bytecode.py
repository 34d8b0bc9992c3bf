"""Where a function's statements begin, and which of its variables are read later on."""

import bisect
import dis
import functools
import itertools
from dataclasses import dataclass
from types import CodeType

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_READS_EVERY_VARIABLE = {"locals", "vars", "eval", "exec", "currentframe", "_getframe"}

Stack = tuple[int | None, ...]  # for the iterator of a `for` or the exit of a `with`, the offset that pushed it


@dataclass(frozen=True)
class Flow:
    """By the offset of an instruction. Code that only an exception reaches has no stack."""

    instructions: dict[int, dis.Instruction]
    stacks: dict[int, Stack]
    live: dict[int, frozenset[str]]
    lines: dict[int, int | None]

    @functools.cached_property
    def _offsets(self) -> list[int]:
        return list(self.instructions)

    def at(self, offset: int) -> dis.Instruction:
        """A frame that waits for a call may point into the cache that follows the instruction."""
        return self.instructions[self._offsets[bisect.bisect(self._offsets, offset) - 1]]

    def blocks(self, offset: int) -> list[int]:
        """The loops and `with` statements round an instruction, outermost first."""
        return [slot for slot in self.stacks.get(self.at(offset).offset, ()) if slot is not None]

    def goes_straight_to_raise(self, offset: int) -> bool:
        rest = (step for at, step in self.instructions.items() if at >= self.at(offset).offset)
        return next(step for step in rest if step.opcode in _JUMPS or step.opname in _ENDS).opname == "RAISE_VARARGS"

    @functools.cached_property
    def compared(self) -> list[str]:
        """The variables that `is` compares with each other."""
        steps, names = list(self.instructions.values()), []
        for at in (at for at, step in enumerate(steps) if step.opname == "IS_OP"):
            loads = itertools.takewhile(lambda step: "LOAD_FAST" in step.opname, reversed(steps[at - 2 : at]))
            names += [name for step in loads for name in _variables(step)]
        return names

    @functools.cached_property
    def loops(self) -> dict[int, range]:
        """The offsets within each loop, by its head: the statement that every round begins with."""
        jumps = [one for one in self.instructions.values() if one.opcode in _JUMPS and one.argval <= one.offset]
        jumps = [one for one in jumps if one.offset in self.stacks and self.begins_statement(one.argval)]
        loops: dict[int, range] = {}
        for jump in jumps:
            # A `while` has its condition twice, and its `continue` goes to the first.
            ends = (one for one in jumps if self.lines[one.offset] == self.lines[jump.argval])
            head = max([jump.argval, *(one.argval for one in ends)])
            known = loops.get(head, range(head, head))
            loops[head] = range(min(known.start, jump.argval), max(known.stop, jump.offset + 1))
        return loops

    def begins_statement(self, offset: int) -> bool:
        """Whether no value is half computed there. Python shows a frame's variables, but not its stack."""
        return None not in self.stacks.get(offset, (None,))

    def ends_with_block(self, offset: int) -> bool:
        """A run that was stopped there would never leave the context."""
        starts = (self.instructions[block] for block in self.blocks(offset))
        return any("WITH" in one.opname and self.lines[one.offset] == self.lines[offset] for one in starts)


@functools.lru_cache(1024)
def flow_of(code: CodeType) -> Flow:
    steps = list(dis.get_instructions(code))
    following: dict[int, list[tuple[int, bool]]] = {}  # with whether it takes a jump to get there
    for step, after in zip(steps, [*steps[1:], None], strict=True):
        goes_on = after and step.opname not in (*_ENDS, *_ALWAYS_JUMPS)
        following[step.offset] = [(after.offset, False)] if after and goes_on else []
        following[step.offset] += [(step.argval, True)] * (step.opcode in _JUMPS)
    instructions = {step.offset: step for step in steps}
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    return Flow(instructions, _stacks(instructions, following), _live(code, steps, following), lines)


def _stacks(instructions: dict[int, dis.Instruction], following: dict[int, list[tuple[int, bool]]]) -> dict[int, Stack]:
    stacks: dict[int, Stack] = {0: ()}
    waiting = [0]
    while waiting:
        step = instructions[waiting.pop()]
        for offset, jump in following[step.offset]:
            if offset not in stacks:
                stacks[offset] = _after(step, stacks[step.offset], jump)
                waiting.append(offset)
    return stacks


def _after(step: dis.Instruction, stack: Stack, jump: bool) -> Stack:
    depth = max(len(stack) + dis.stack_effect(step.opcode, step.arg, jump=jump), 0)
    slots = [*stack, *[None] * depth][:depth]
    if step.opname == "GET_ITER":
        slots[len(stack) - 1 :] = [step.offset] * (depth - len(stack) + 1)
    elif step.opname in ("BEFORE_WITH", "SETUP_WITH") and not jump:
        slots[-2] = step.offset
    elif step.opname == "SWAP":
        slots[-step.argval :] = [None] * step.argval
    return tuple(slots)


def _variables(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _live(
    code: CodeType, steps: list[dis.Instruction], following: dict[int, list[tuple[int, bool]]]
) -> dict[int, frozenset[str]]:
    always = {*code.co_cellvars, *code.co_freevars}
    if not _READS_EVERY_VARIABLE.isdisjoint(code.co_names):
        always.update(code.co_varnames)
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    live = {step.offset: frozenset(always) for step in steps}
    while True:
        before = dict(live)
        for step in reversed(steps):
            names = set().union(*(live[offset] for offset, _ in following[step.offset]))
            # From Python 3.13 one instruction may do two things, as STORE_FAST_LOAD_FAST does.
            verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
            for verb, name in (
                reversed(list(zip(verbs, _variables(step), strict=False))) if "_FAST" in step.opname else ()
            ):
                (names.add if verb == "LOAD" else names.discard)(name)
            caught = (live[one.target] for one in handlers if one.start <= step.offset < one.end)
            live[step.offset] = frozenset(names.union(always, *caught))
        if live == before:
            return live
