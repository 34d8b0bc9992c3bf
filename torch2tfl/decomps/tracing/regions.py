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
from torch2tfl.ir import Builder, Graph, Value, current_builder
from torch2tfl.ir.sizes import Size, same, symbols_in
from torch2tfl.ops import tfl
from torch2tfl.transforms.nesting import closed

Region = Callable[..., Sequence[Tensor]]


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
    carried, xs = ([narrowed(traced(x)) for x in some] for some in (carried, xs))
    length, count = xs[0].shape[0], len(carried)

    def step(*tensors: Tensor) -> list[Tensor]:
        return [narrowed(traced(y)) for some in body(tensors[:count], tensors[count:]) for y in some]

    (graph,), captured = _close([_trace(step, [*carried, *(wrap(Value(x.shape[1:], x.dtype)) for x in xs)])])
    if same(length, 0):
        return list(carried), [torch.zeros(0, *y.shape, dtype=y.dtype) for y in graph.outputs[count:]]
    inputs = [*carried, *xs, *map(wrap, captured)]
    results = emit(tfl.scan, inputs, step=graph, carried=count, read=len(xs), backward=backward)
    return list(results[:count]), list(results[count:])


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
    with untraced():
        return closed(graphs)
