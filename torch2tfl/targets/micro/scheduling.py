"""Ordering operators for the smallest peak of live tensors."""

import itertools
import math
from dataclasses import replace
from typing import Any

from torch2tfl.ir import Constant, Graph, Node, Value
from torch2tfl.ir.sizes import static
from torch2tfl.ops import tfl
from torch2tfl.targets.micro.memory_planning import Buffer, aligned, planned_bytes

WINDOW = 512  # operators that are ordered together
EFFORT = 100_000  # partial orders that are kept, over all steps
WIDEST = 512  # and at any one step
CHOICES = 12  # of the operators that could run next, the earliest are tried
# For a set of nodes that have run: the peak so far, the live bytes, those that can run next, and a linked list of them.
_State = tuple[int, int, int, Any]


def schedule(graph: Graph) -> Graph:
    """The order changes only if the runtime's planner then needs less memory."""
    if any(node.op is tfl.define or not all(static(*y.shape) for y in node.outputs) for node in graph.walk()):
        return graph
    if not all(static(*x.shape) for x in graph.inputs):
        return graph
    for node in graph.nodes:
        node.attrs = node.attrs | {name: schedule(inner) for name, inner in node.subgraphs().items()}
    start = min(graph, replace(graph, nodes=_depth_first(graph)), key=lambda one: max(_loads(one), default=0))
    best = _improved(start)
    if best.nodes == graph.nodes:
        return graph
    return min(graph, best, key=lambda one: planned_bytes(_buffers(one)))


def _size(x: Value) -> int:
    return aligned(math.prod(x.shape) * x.dtype.itemsize)


def _scratch(node: Node) -> int:
    if node.op in (tfl.transpose_conv, tfl.mean, tfl.sum) and node.out.encoding:  # sums in a wider dtype
        return 4 * _size(node.out)
    return max((max(_loads(inner), default=0) for inner in node.subgraphs().values()), default=0)


def _reads(node: Node) -> list[Value]:
    return list(dict.fromkeys(x for x in node.inputs if x is not None and not isinstance(x, Constant)))


def _lifetimes(graph: Graph) -> dict[Value, tuple[int, int]]:
    """The node at position i runs at step i + 1."""
    spans = dict.fromkeys(graph.inputs, (0, 0))
    for step, node in enumerate(graph.nodes, 1):
        spans.update({x: (spans.get(x, (step,))[0], step) for x in (*_reads(node), *node.outputs)})
    return spans | {y: (spans[y][0], len(graph.nodes) + 1) for y in graph.outputs if y in spans}


def _buffers(graph: Graph) -> list[Buffer]:
    scratch = [Buffer(_scratch(node), step, step) for step, node in enumerate(graph.nodes, 1)]
    tensors = [Buffer(_size(x), *span) for x, span in _lifetimes(graph).items()]
    return [buffer for buffer in tensors + scratch if buffer.size]


def _loads(graph: Graph) -> list[int]:
    """The live bytes as each node runs."""
    changes = [0] * (len(graph.nodes) + 3)
    for size, first, last, _ in _buffers(graph):
        changes[first] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes))[1:-2]


def _depth_first(graph: Graph) -> list[Node]:
    """Each node as late as possible: just before the first that needs it."""
    makers = {y: node for node in graph.nodes for y in node.outputs}
    order: dict[Node, None] = {}
    stack = [(node, False) for node in reversed([*(makers[y] for y in graph.outputs if y in makers), *graph.nodes])]
    while stack:
        node, ready = stack.pop()
        if ready:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((makers[x], False) for x in reversed(_reads(node)) if x in makers)]
    return list(order)


def _improved(graph: Graph) -> Graph:
    """Window by window, from the fullest, until the peak lies in one that has been searched."""
    nodes, loads, spans = list(graph.nodes), _loads(graph), _lifetimes(graph)
    width = max(1, min(WIDEST, EFFORT // max(len(nodes), 1)))
    peak = max((sum(map(_size, (*_reads(node), *node.outputs))) + _scratch(node) for node in nodes), default=0)
    fullest = sorted(((max(loads[at : at + WINDOW]), at) for at in range(0, len(nodes), WINDOW)), reverse=True)
    for load, at in fullest:
        if load <= peak:
            break
        some = nodes[at : at + WINDOW]
        lasting = {x for node in some for x in (*_reads(node), *node.outputs) if spans[x][1] > at + len(some)}
        live = loads[at] - sum(map(_size, some[0].outputs)) - _scratch(some[0])
        peak, nodes[at : at + WINDOW] = _search(some, lasting, live, peak, load, width)
    return replace(graph, nodes=nodes)


def _search(
    nodes: list[Node], lasting: set[Value], live: int, floor: int, ceiling: int, width: int
) -> tuple[int, list[Node]]:
    """The best order and its peak, by dynamic programming over the sets of nodes that have run, as bit masks.

    It is exact while at most `width` sets are of one size. No peak below `floor` is worth seeking, and the given
    order reaches `ceiling`.
    """
    readers: dict[Value, int] = {}
    for i, node in enumerate(nodes):
        readers.update({x: readers.get(x, 0) | 1 << i for x in _reads(node)})
    makers = {y: i for i, node in enumerate(nodes) for y in node.outputs}
    needs = [sum({1 << makers[x] for x in _reads(node) if x in makers}) for node in nodes]
    after = [{i for y in node.outputs for i in _bits(readers.get(y, 0), WINDOW)} for node in nodes]
    takes = [sum(map(_size, node.outputs)) + _scratch(node) for node in nodes]
    holds = [sum(_size(y) for y in node.outputs if y in readers or y in lasting) for node in nodes]
    frees = [[(readers[x], _size(x)) for x in _reads(node) if x not in lasting] for node in nodes]
    states: dict[int, _State] = {0: (floor, live, sum(1 << i for i, mask in enumerate(needs) if not mask), None)}
    for _ in nodes:
        reached: dict[int, _State] = {}
        for done, (peak, live, ready, path) in states.items():
            moves = []
            for i in _bits(ready, CHOICES):
                left = live + holds[i] - sum(size for mask, size in frees[i] if not mask & ~(done | 1 << i))
                moves.append((i, max(peak, live + takes[i]), left))
                if moves[-1][1] == peak and left <= live:  # it costs nothing, now or later
                    moves = moves[-1:]
                    break
            for i, high, left in moves:
                if high < reached.get(now := done | 1 << i, (ceiling,))[0]:
                    woken = sum(1 << j for j in after[i] if not needs[j] & ~now)
                    reached[now] = high, left, ready ^ 1 << i | woken, (i, path)
        if not reached:
            return ceiling, nodes
        states = dict(sorted(reached.items(), key=lambda item: item[1][:2])[:width])
    (peak, _, _, path), order = next(iter(states.values())), []
    while path:
        i, path = path
        order.append(nodes[i])
    return peak, order[::-1]


def _bits(mask: int, most: int) -> list[int]:
    """The positions of the lowest ones."""
    found: list[int] = []
    while mask and len(found) < most:
        found.append((mask & -mask).bit_length() - 1)
        mask &= mask - 1
    return found
