"""Where TFLite Micro puts tensors: the largest first, each at the lowest address that is free while it lives."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

ALIGNMENT = 16
Spans = list[int]  # the starts and ends of taken addresses, in turn and ascending


class Buffer(NamedTuple):
    size: int
    first: int  # the steps from which and until which it lives, counted from 0
    last: int
    offset: int = -1  # if the file itself has placed it


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def planned_bytes(buffers: Sequence[Buffer]) -> int:
    """The runtime compares all pairs. A binary tree over the steps gives the same addresses in near-linear time."""
    leaves = 1 << max((buffer.last for buffer in buffers), default=0).bit_length()
    always: dict[int, Spans] = defaultdict(list)  # by tree node: what is taken at all of its steps
    ever: dict[int, Spans] = defaultdict(list)  # and what it and those below it have taken at any
    top = 0
    for size, first, last, offset in sorted(buffers, key=lambda b: (b.offset >= 0, aligned(b.size)))[::-1]:
        size, parts = aligned(size), list(_covering(leaves + first, leaves + last + 1))
        if offset < 0:
            above = {leaf >> up for leaf in (leaves + first, leaves + last) for up in range(1, leaves.bit_length())}
            taken = [ever[node] for node in parts if node in ever] + [always[node] for node in above if node in always]
            offset = _lowest_free(taken, size)
        for node in parts:
            _take(always[node], offset, offset + size)
            while node and _take(ever[node], offset, offset + size):
                node >>= 1
        top = max(top, offset + size)
    return top


def _covering(low: int, high: int) -> Iterator[int]:
    """The fewest tree nodes that span these leaves."""
    while low < high:
        if low & 1:
            yield low
        if high & 1:
            yield high - 1
        low, high = (low + 1) >> 1, high >> 1


def _lowest_free(taken: list[Spans], size: int) -> int:
    offset, before = 0, -1
    while offset != before:
        before = offset
        for spans in taken:
            at = bisect_right(spans, offset) & ~1
            while at < len(spans) and spans[at] < offset + size:
                offset, at = spans[at + 1], at + 2
    return offset


def _take(spans: Spans, start: int, end: int) -> bool:
    """Whether any of these addresses was still free."""
    at = bisect_right(spans, start)
    if at & 1 and end <= spans[at]:
        return False
    low, high = bisect_left(spans, start), bisect_right(spans, end)
    spans[low:high] = [start] * (1 - low % 2) + [end] * (1 - high % 2)
    return True
