"""Which results that were narrowed to int32, without proof that they fit, are worth a warning.

Sums and products that wrap stay right modulo 2**32, so they end as the right index: no axis is longer than int32 can
count. On the way to an index, only a step that reads the high bits, such as a remainder, makes a wrap matter.
"""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torch2tfl.errors import Problem
from torch2tfl.ir import Constant, Graph, Node, Value
from torch2tfl.ops import tfl
from torch2tfl.ops.bounds import bounds
from torch2tfl.transforms.rules import uniform

LARGE_FACTOR, LARGE_TERM = 2**10, 2**24  # with these, ordinary ids and positions come near the end of int32
_LOOKUPS = (tfl.gather, tfl.gather_nd, tfl.scatter_nd)
_MODULAR = (tfl.add, tfl.sub, tfl.mul, tfl.neg, tfl.sum, tfl.cumsum, tfl.bitwise_and, tfl.bitwise_xor, tfl.select)
_DIVISIONS = (tfl.floor_mod, tfl.floor_div, tfl.div)


class _Suspects(enum.IntEnum):
    """Which of the operators before a value get a warning. Each level includes those before it."""

    NONE = 0  # it is an index
    LARGE_CONSTANTS = 1  # it is clamped or compared on the way to one, as positions are
    GROWTH = 2  # it is divided on the way to one, as hashes are
    SMALL_STEPS = 3  # it reaches an output


def drop_harmless(graph: Graph) -> None:
    """Clear `may_wrap` where it does not matter, in a graph that has just been narrowed."""
    suspects: dict[Value, _Suspects] = dict.fromkeys(graph.outputs, _Suspects.SMALL_STEPS)
    for node in reversed(graph.nodes):
        level = max((suspects.get(y, _Suspects.NONE) for y in node.outputs), default=_Suspects.NONE)
        if node.origin.may_wrap and level < _kind(node):
            node.origin = replace(node.origin, may_wrap=False)
        for x in filter(None, node.data if node.op in _LOOKUPS else node.inputs):
            suspects[x] = max(suspects.get(x, _Suspects.NONE), level, _reading(node))


def overflow_risks(graph: Graph, examples: Iterable[Sequence[Tensor]]) -> list[Problem]:
    """Where narrowing may change a result."""
    hint = "This is int64 in PyTorch and int32 in the file, so results beyond 2**31 go wrong. Keep them below that."
    return list(dict.fromkeys(node.origin.problem(hint) for node in graph.walk() if node.origin.may_wrap))


def _kind(node: Node) -> _Suspects:
    largest = max((max(map(abs, bounds(x))) for x in node.inputs if isinstance(x, Constant)), default=0)
    if node.op in (tfl.add, tfl.sub):
        return _Suspects.LARGE_CONSTANTS if largest >= LARGE_TERM else _Suspects.SMALL_STEPS
    return _Suspects.LARGE_CONSTANTS if largest >= LARGE_FACTOR else _Suspects.GROWTH


def _reading(node: Node) -> _Suspects:
    if node.op in _DIVISIONS or node.op.graphs:
        return _Suspects.GROWTH
    keeps_low_bits = node.op.moves or node.op in _MODULAR or (node.op is tfl.cast and node.dtype == torch.int64)
    counts_from_the_end = node.op is tfl.less and uniform(node.y) == 0  # every index is tested so
    return _Suspects.NONE if keeps_low_bits or counts_from_the_end else _Suspects.LARGE_CONSTANTS
