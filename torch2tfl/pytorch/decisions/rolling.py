"""Which loops stay loops, and the values that they carry from round to round."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from torch2tfl.pytorch.decisions.bytecode import flow_of
from torch2tfl.pytorch.decisions.joins import Leaf, add_branch, leaf_of, untraced
from torch2tfl.pytorch.decisions.places import Head
from torch2tfl.pytorch.decisions.recorder import plainly
from torch2tfl.pytorch.decisions.runs import Context
from torch2tfl.pytorch.decisions.stand_ins import replaceable_at
from torch2tfl.pytorch.decisions.variables import Position
from torch2tfl.pytorch.decisions.ways import Decision

NESTED_ROUNDS = 6  # a loop is rolled once the decisions of so many of its rounds lie within each other


class Replanned(Exception):
    """The loops to roll have changed, so the exploration starts again."""


class Rolling:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tried: set[Head] = set()

    def consider(self, nested: Sequence[Decision]) -> None:
        for head in nested[-1].turns if len(nested) >= NESTED_ROUNDS else ():
            if head not in self._tried and len({one.turns.get(head, 0) for one in nested}) >= NESTED_ROUNDS:
                self._tried.add(head)
                (code, offset), flow = head, flow_of(head[0])
                if flow.instructions[offset].opname == "FOR_ITER":
                    line = flow.lines[offset] or 0
                    if "range" not in (names := replaceable_at(code, line, nested[-1].globals[code])):
                        continue
                    self._context.lines[code, line] = names
                self._context.rolled[head] = 0
                raise Replanned

    def give_up(self, head: Head) -> NoReturn:
        """The first round may set things up, as where a variable starts as None. After that, the loop is unrolled."""
        if not self._context.rolled.pop(head):
            self._context.rolled[head] = 1
        raise Replanned

    def fresh(
        self, start: Decision, carried: dict[Position, Leaf], ends: list[Any] | None
    ) -> tuple[list[fx.Node], dict[Position, Any]]:
        """New values for the carried leaves: as a round begins, or with the `ends` of one, as the loop leaves them."""
        assert start.head
        recorder = self._context.recorder
        firsts = lasts = [one.node or recorder.argument(one.value) for one in carried.values()]
        if any(one.kind is bool or one.kind == id(one.value) for one in carried.values()):
            self.give_up(start.head)
        if ends is not None:
            with plainly():
                leaves = [leaf_of(x, recorder) for x in ends]
            lasts = [one.node or recorder.argument(one.value) for one in leaves]
            if any(a.kind is not int and a.sizes != b.sizes for a, b in zip(carried.values(), leaves, strict=False)):
                self.give_up(start.head)
        recorder.knowledge.restore(start.facts)
        with untraced(recorder):
            results = [_like(one, recorder.knowledge.env) for one in carried.values()]
        for one, result in zip(carried.values(), results, strict=True):
            recorder.share_grid(one.value, result)
        return add_branch(start, [firsts, lasts], results, recorder), dict(zip(carried, results, strict=True))


def _like(leaf: Leaf, env: Any) -> Any:
    if isinstance(leaf.value, Tensor):
        return torch.empty(leaf.value.shape, dtype=leaf.value.dtype)
    return env.create_unbacked_symint() if leaf.kind is int else env.create_unbacked_symfloat()
