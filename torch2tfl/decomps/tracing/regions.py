"""Branches and loops in the file, from Python functions. The functions may use any tensor or size around them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.operands import as_tensor
from torch2tfl.decomps.tracing.symbols import SYMBOLS
from torch2tfl.decomps.tracing.tensor import (
    JOURNAL,
    Unknown,
    contents,
    emit,
    narrowed,
    traced,
    untraced,
    value_of,
    wrap,
)
from torch2tfl.decomps.tracing.ways import Pair, join, link, trace_way
from torch2tfl.errors import Unsupported
from torch2tfl.ir import Builder, Constant, Graph, Value, current_builder, with_inputs
from torch2tfl.ir.sizes import Size, ceil_div, static, symbols_in
from torch2tfl.ops import tfl

Region = Callable[..., Sequence[Tensor]]
BLOCK = 32  # WHILE copies all that it carries at every step, so a long scan collects its results a block at a time


def branch(condition: Tensor, then: Region, otherwise: Region) -> list[Tensor]:
    """`then() if condition else otherwise()`. A way may write to tensors from outside it, and may return them."""
    condition = condition.bool().reshape(1)
    if (decided := contents(condition)) is not None:
        return list((then if decided.item() else otherwise)())
    test, ways = value_of(condition), (trace_way(then), trace_way(otherwise))

    def choose(pairs: list[Pair]) -> Sequence[Value]:
        graphs, captured = _close([_graph([], way.builder, [pair[i] for pair in pairs]) for i, way in enumerate(ways)])
        return list(map(value_of, emit(tfl.if_, [*map(wrap, (test, *captured))], then=graphs[0], otherwise=graphs[1])))

    return join(*ways, choose)


def loop(condition: Callable[..., Tensor], body: Region, carried: Sequence[Tensor]) -> list[Tensor]:
    """`while condition(*carried): carried = body(*carried)`. The carried tensors keep their shapes and dtypes."""
    carried = [narrowed(traced(x)) for x in carried]
    test = _trace(lambda *state: [condition(*state).bool().reshape(())], carried)
    (test, step), captured = _close([test, _trace(body, carried)])
    step = replace(step, outputs=step.outputs + step.inputs[len(carried) :])
    return list(emit(tfl.while_, [*carried, *map(wrap, captured)], condition=test, body=step)[: len(carried)])


def rounds(body: Region, start: Sequence[Tensor], writes: bool) -> list[Tensor]:
    """`*carried, goes_on = body(*carried)` until that says no, and then gives back what it got.

    With `writes`, it may change tensors from outside in place. The last round's writes are taken back.
    """
    sketch = trace_way(lambda: body(*(wrap(Value(x.shape, x.dtype)) for x in start))) if writes else None
    cells = []
    for cell, value in sketch.written.items() if sketch else ():
        if isinstance(value, Unknown):
            cell.replace(value)
        else:
            cells.append(cell)

    def step(_: Tensor, *state: Tensor) -> list[Tensor]:
        for cell, x in zip(cells, state, strict=False):
            cell.replace(value_of(x))
        *carried, goes_on = (traced(y).cell.copy() for y in body(*(x.clone() for x in state[len(cells) :])))
        kept = [torch.where(goes_on, wrap(cell.value), x) for cell, x in zip(cells, state, strict=False)]
        if journal := JOURNAL.get():
            journal.undo()
        return [goes_on, *kept, *carried]

    results = loop(lambda goes_on, *_: goes_on, step, [torch.tensor(True), *(wrap(one.value) for one in cells), *start])
    for cell, y in zip(cells, results[1:], strict=False):
        cell.replace(value_of(y))
    results = results[1 + len(cells) :]
    # In PyTorch a result may be the tensor that it started as, or one that another variable held.
    for y, x in itertools.product(map(traced, results), map(traced, (*start, *results))):
        for shared in (x.cell.base, *x.cell.memory.twins) if (x.dtype, x.ndim) == (y.dtype, y.ndim) else ():
            link(y.cell, shared, identical=False)
    return results


def repeat(count: Size | Tensor, body: Region, carried: Sequence[Tensor]) -> list[Tensor]:
    """`for step in range(count): carried = body(step, *carried)`, where `step` is an int32 tensor of rank 0."""
    limit, start = (as_tensor(number, torch.int32) for number in (count, 0))
    results = loop(lambda step, *_: step < limit, lambda step, *rest: [step + 1, *body(step, *rest)], [start, *carried])
    return results[1:]


def scan(
    body: Callable[..., Any], carried: Sequence[Tensor], xs: Sequence[Tensor], backward: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """`carried, ys = body(carried, rows)` for each row of the tensors `xs`. Returns `carried`, and `ys` stacked."""
    length, count = xs[0].shape[0], len(carried)

    def rows(step: Tensor) -> list[Tensor]:
        return [tfl.gather(x, step, axis=0) for x in xs]

    def stacks(size: Size) -> list[Tensor]:
        return [torch.zeros(size, *y.shape, dtype=y.dtype) for y in sketch.outputs]

    def written(stack: Tensor, part: Tensor, step: Tensor) -> Tensor:
        first_axis = torch.tensor([1] + [0] * (stack.ndim - 1), dtype=torch.int32)
        return tfl.dynamic_update_slice(stack, part, step * first_axis)

    def run(first: Tensor | int, steps: Tensor | int, size: int, carried: Sequence[Tensor]) -> list[Tensor]:
        def each(done: Tensor, *state: Tensor) -> list[Tensor]:
            step = steps - 1 - done if backward else done
            new, ys = body(state[:count], rows(step + first))
            return [*new, *(written(stack, y[None], step) for stack, y in zip(state[count:], ys, strict=True))]

        return repeat(steps, each, [*carried, *stacks(size)])

    def block(done: Tensor, *state: Tensor) -> list[Tensor]:
        first = (blocks - 1 - done if backward else done) * BLOCK
        results = run(first, (length - first).clamp(max=BLOCK), BLOCK, state[:count])
        return [*results[:count], *(written(*pair, first) for pair in zip(state[count:], results[count:], strict=True))]

    # A first trace, which is thrown away, finds the shapes of the results.
    sketch = _trace(lambda step, *state: body(state, rows(step))[1], [torch.zeros((), dtype=torch.int32), *carried])
    if static(length) and length <= 2 * BLOCK:
        results = run(0, length, length, carried)
        return results[:count], results[count:]
    blocks = ceil_div(length, BLOCK)
    results = repeat(blocks, block, [*carried, *stacks(blocks * BLOCK)])
    return results[:count], [tfl.slice(y, begin=[0] * y.ndim, size=[length, *y.shape[1:]]) for y in results[count:]]


def _trace(function: Region, like: Sequence[Tensor]) -> Graph:
    """A part of a loop."""
    inputs = [Value(x.shape, x.dtype) for x in like]
    way = trace_way(lambda: function(*map(wrap, inputs)))
    if way.written or way.reshaped:
        raise Unsupported("A loop changes a tensor from outside it in place. Make that tensor one of those it carries.")
    return _graph(inputs, way.builder, [value_of(wrap(value)) for value in way.values])


def _graph(inputs: list[Value], builder: Builder, outputs: list[Value]) -> Graph:
    outer = current_builder()
    # A graph defines every symbol that it may need, so that passes are free to use any size in it.
    shapes = [x.shape for node in builder.nodes for x in (*node.inputs, *node.outputs) if x]
    shapes += [y.shape for y in outputs]
    used = {*symbols_in(shapes), *(symbol for node in builder.nodes for symbol in node.symbols())}
    imports = Builder(origin=outer.origin, verbatim=True)
    for symbol, value in outer.definitions.items():
        if symbol in used:
            imports.emit(tfl.define, [value], {"size": SYMBOLS.get().numbers[symbol]}, [value.type])
    return Graph(inputs, imports.nodes + builder.nodes, outputs, SYMBOLS.get().examples)


def _close(graphs: list[Graph]) -> tuple[list[Graph], list[Value]]:
    """Give the graphs the values that any of them takes from outside as further inputs."""
    captured: dict[int, Value] = {}
    for graph in graphs:
        own = set(map(id, (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))))
        for value in filter(None, (*(x for node in graph.nodes for x in node.inputs), *graph.outputs)):
            if id(value) not in own and not isinstance(value, Constant):
                captured[id(value)] = value
    outside = list(captured.values())
    with untraced():
        return [
            with_inputs(
                replace(graph, inputs=graph.inputs + outside),
                graph.inputs + [Value(*value.type) for value in outside],
                lambda position, x: x,
            )
            for graph in graphs
        ], outside
