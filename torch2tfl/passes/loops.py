"""Writing each scan as WHILE loops.

A round of WHILE is dear: DYNAMIC_UPDATE_SLICE copies the whole stack of results, and WHILE then copies it back. So a
long scan fills a short stack, a block at a time, and a round takes several steps, with one GATHER before them and one
update after. Neither is free, as the runtime prepares a loop's operators anew whenever it enters the loop, and XNNPACK
packs a copy of the weights for each step of a round.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from torch2tfl.ir import Builder, Graph, Node, Value, constant, current_builder, transform
from torch2tfl.ir.sizes import Size, ceil_div, expression, numel, static, symbols_in, typical
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import expanded, joined, part, reshaped, resized
from torch2tfl.passes.concatenation import WIDEST
from torch2tfl.passes.movement import merge_slices
from torch2tfl.passes.scans import MOST_PACKED, WITHIN_A_STEP, is_plain, weight_bytes, weights_outside_scans
from torch2tfl.transforms import uniform
from torch2tfl.transforms.nesting import closed

BLOCK = 32  # rounds, at most
MOST_STEPS = WIDEST  # in a round, whose results are concatenated
USUAL_STEPS = 4  # where the length is no multiple, and a second loop takes the last steps one by one
FEWEST_ROUNDS = 8  # that pay for preparing a longer one
NODE_BYTES = 120  # that an operator and its result take in the file
ENTRY = 30_000  # elements of a stack that are copied in the time that it takes to prepare one step


def as_loops(graph: Graph, growth: float | None = None) -> Graph:
    """`growth` is the share by which the file may grow for the sake of XNNPACK. With None, nothing is done for that."""
    scans = [node for node in graph.walk() if node.op is tfl.scan]
    if not scans:
        return graph
    step_bytes = NODE_BYTES * sum(len(node.step.nodes) + 2 for node in scans)
    # The stacks start as zeros, which are constants in a file that is not tuned.
    zeros = {y.shape for node in scans for y in node.outputs[node.carried :] if static(*y.shape)}
    copies = 1 + int(((growth or 0) * weight_bytes(graph) + 4 * sum(map(numel, zeros))) / step_bytes)
    outside = weights_outside_scans(graph)

    def rewritten(graph: Graph) -> Graph:
        read = {*graph.outputs, *(x for node in graph.nodes for x in node.inputs)}

        def visit(node: Node, inputs: list[Value]) -> Sequence[Value]:
            if node.op is not tfl.scan:
                return current_builder().copy(node, inputs, rewritten)
            kept = [position for position, y in enumerate(node.outputs) if position < node.carried or y in read]
            step = rewritten(replace(node.step, outputs=[node.step.outputs[position] for position in kept]).pruned())
            if tuned := growth is not None and is_plain(step):
                tied = [x for x in step.weights() if x.lineage in outside]
                step = replace(WITHIN_A_STEP(replace(step, shared=tied)), shared=[])
            results = dict(zip(kept, _Scan.of(node, inputs, step, copies, tuned).run(), strict=True))
            return [results.get(position, y) for position, y in enumerate(node.outputs)]

        return transform(graph, visit)

    return rewritten(graph)


@dataclass(frozen=True)
class _Scan:
    step: Graph
    start: list[Value]
    xs: list[Value]
    fixed: list[Value]
    backward: bool
    sizes: list[Node]  # the definitions of the symbols around it
    copies: int  # of the step, that the file has room for
    tuned: bool  # for XNNPACK

    @staticmethod
    def of(node: Node, inputs: list[Value], step: Graph, copies: int, tuned: bool) -> "_Scan":
        sizes = [one for one in current_builder().nodes if one.op is tfl.define]
        start, xs, fixed = (
            inputs[: node.carried],
            inputs[node.carried :][: node.read],
            inputs[node.carried + node.read :],
        )
        return _Scan(step, start, xs, fixed, node.backward, sizes, copies, tuned)

    @property
    def length(self) -> Size:
        return self.xs[0].shape[0]

    @property
    def rows(self) -> list[Value]:
        """What a step adds to the stacks."""
        return self.step.outputs[len(self.start) :]

    @functools.cached_property
    def strides(self) -> list[int]:
        """The steps in a round of each of the loops that follow one another."""
        most = min(MOST_STEPS, MOST_PACKED // max(weight_bytes(self.step), 1)) if self.tuned else 1
        most = min(most, self.length // FEWEST_ROUNDS) if static(self.length) else most
        fitting = [n for n in range(2, min(most, self.copies) + 1) if static(self.length) and self.length % n == 0]
        even, uneven = max(fitting, default=1), min(most, self.copies - 1, USUAL_STEPS)
        return [uneven, 1] if uneven > even + (even > 1) else [even]

    @functools.cached_property
    def block(self) -> int:
        """The steps for which entering the inner loop and copying its stack take least time together."""
        steps, examples = self.strides[0], self.step.examples
        width = max(sum(typical(numel(y.shape), examples) for y in self.rows), 1)
        entry = ENTRY * (1 + sum(self.strides)) // width + typical(self.length, examples)
        return steps * (min(max(math.isqrt(entry // steps), 1), BLOCK) if self.tuned else BLOCK)

    def run(self) -> list[Value]:
        length, count, block = self.length, len(self.start), self.block
        if not self.rows or (static(length) and length <= 2 * block):
            return self._steps(_number(0), _number(length), [*self.start, *self._stacks(length)])
        blocks = ceil_div(length, block)
        if static(length) and self.tuned:  # blocks of one size leave the least unused
            block = self.strides[0] * ceil_div(length, blocks * self.strides[0])
        short, total, end = self._stacks(block), _number(length), _number(blocks * block)
        last = tfl.sub(end, block)

        def one_block(done: Value, state: list[Value]) -> list[Value]:
            first = tfl.sub(last, done) if self.backward else done
            results = self._steps(first, tfl.minimum(tfl.sub(total, first), block), [*state[:count], *short])
            pairs = zip(state[count:], results[count:], strict=True)
            return [*results[:count], *(_written(stack, rows, first) for stack, rows in pairs)]

        _, *results = self._loop(end, block, one_block, [_number(0), *self.start, *self._stacks(blocks * block)])
        return [*results[:count], *(part(stack, 0, 0, length) for stack in results[count:])]

    def _stacks(self, length: Size) -> list[Value]:
        """Zeros as a product of a column and a row: BROADCAST_TO is slow, and a constant takes room in the file."""
        stacks = []
        for y in self.rows:
            shape, zero = (length, *y.shape), constant(0, y.dtype)
            if y.dtype == torch.float32 and y.ndim and static(shape[-1]) and (self.tuned or not static(*shape)):
                column = expanded(tfl.copy(zero), (*shape[:-1], 1))
                stacks.append(tfl.mul(column, expanded(zero, shape[-1:])))
            else:
                stacks.append(expanded(zero, shape))
        return stacks

    def _steps(self, first: Value, count: Value, state: list[Value]) -> list[Value]:
        """Takes `count` rows from `first` on, and fills the stacks from their start."""
        state = [_number(0), *state]
        for steps in self.strides:
            last = tfl.sub(count, steps)
            offsets = tfl.add(first, constant(list(range(steps)), torch.int32)) if steps > 1 else first
            limit = tfl.add(last, 1) if steps > 1 else count
            state = self._loop(limit, steps, functools.partial(self._round, steps, last, offsets), state)
        return state[1:]

    def _round(self, steps: int, last: Value, offsets: Value, done: Value, state: list[Value]) -> list[Value]:
        builder, count = current_builder(), len(self.start)
        origin, position = builder.origin, tfl.sub(last, done) if self.backward else done
        index = position if uniform(offsets) == 0 else tfl.add(position, offsets)
        taken = [tfl.gather(x, index, axis=0) for x in self.xs]
        carried, made = state[:count], {}
        for at in reversed(range(steps)) if self.backward else range(steps):
            rows = [_row(x, at) if steps > 1 else x for x in taken]
            results = builder.inline(self.step, [*carried, *rows, *self.fixed])
            carried, made[at], builder.origin = results[:count], results[count:], origin
        columns = zip(*(made[at] for at in range(steps)), strict=True)
        return [
            *carried,
            *(_written(stack, _stacked(ys), position) for stack, ys in zip(state[count:], columns, strict=True)),
        ]

    def _loop(
        self, limit: Value, stride: int, body: Callable[[Value, list[Value]], list[Value]], state: list[Value]
    ) -> list[Value]:
        """The first of `state` counts by `stride` while it is under `limit`, and `body` gives the rest from both."""
        test = self._nested(lambda done, _: [tfl.less(done, limit)], state)
        each = self._nested(lambda done, rest: [tfl.add(done, stride), *body(done, rest)], state)
        (test, each), captured = closed([test, each])
        each = replace(each, outputs=each.outputs + each.inputs[len(state) :])
        return list(tfl.while_([*state, *captured], condition=test, body=each)[: len(state)])

    def _nested(self, function: Callable[[Value, list[Value]], list[Value]], like: list[Value]) -> Graph:
        inputs = [Value(*x.type) for x in like]
        with Builder(_merged, current_builder().origin) as builder:
            graph = builder.finish(self.step, inputs, function(inputs[0], inputs[1:]))
        used = set(symbols_in([x.shape for node in graph.nodes for x in (*node.inputs, *node.outputs) if x]))
        used.update(symbol for node in graph.nodes for symbol in node.symbols())
        own = [node for node in graph.nodes if node not in self.sizes]
        return replace(graph, nodes=[node for node in self.sizes if expression(node.size) in used] + own)


def _merged(node: Node) -> Value | None:
    """A part of a row is taken straight from the round's rows."""
    return merge_slices(node) if node.op is tfl.slice else None


def _number(size: Size) -> Value:
    return constant(size, torch.int32) if static(size) else tfl.number.emit([], {"size": size})


def _row(rows: Value, position: int) -> Value:
    """Where it can, without a reshape of its own."""
    shape = rows.shape[1:]
    if not shape or not static(shape[0]):
        return reshaped(part(rows, 0, position, 1), shape)
    return part(reshaped(rows, resized(shape, 0, rows.shape[0] * shape[0])), 0, position * shape[0], shape[0])


def _stacked(rows: Sequence[Value]) -> Value:
    return reshaped(joined([y if y.ndim else reshaped(y, [1]) for y in rows], 0), (len(rows), *rows[0].shape))


def _written(stack: Value, rows: Value, position: Value) -> Value:
    return tfl.dynamic_update_slice(stack, rows, tfl.mul(position, constant([1] + [0] * (stack.ndim - 1), torch.int32)))
