"""Regions of a tensor, and the regions of an operator's inputs that one of its result depends on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch2tfl.ir import Layout, Node, Value
from torch2tfl.ir.sizes import Shape, Size, is_one, numel, same, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import inverse
from torch2tfl.passes.arrangement import quotient


@dataclass(frozen=True, eq=False)
class Span:
    """Some positions along an axis: a range, or those that an index holds."""

    begin: Size
    size: Size
    index: Value | None = None

    @property
    def is_fixed(self) -> bool:
        return not self.index and static(self.begin, self.size)


Region = Sequence[Span | None]  # None is the whole axis


@dataclass(frozen=True)
class Plan:
    """A node's result in `region` follows from its inputs in `inputs`."""

    region: Region
    inputs: Sequence[Region]


def whole(x: Value | None) -> Region:
    return [None] * x.ndim if x else []


def shape_of(region: Region, shape: Shape) -> list[Size]:
    return [span.size if span else length for span, length in zip(region, shape, strict=True)]


def equal(a: Span | None, b: Span | None) -> bool:
    return a is b or bool(a and b and a.index is b.index and same(a.begin, b.begin) and same(a.size, b.size))


def contains(outer: Region, inner: Region) -> bool:
    return all(equal(a, _cover(a, b)) for a, b in zip(outer, inner, strict=True))


def hull(regions: Sequence[Region]) -> Region:
    result = regions[0]
    for region in regions[1:]:
        result = list(map(_cover, result, region))
    return result


def _cover(a: Span | None, b: Span | None) -> Span | None:
    if equal(a, b):
        return a
    if not (a and b and a.is_fixed and b.is_fixed):
        return None
    begin = min(a.begin, b.begin)
    return Span(begin, max(a.begin + a.size, b.begin + b.size) - begin)


def plan(node: Node, region: Region) -> Plan | None:
    """For that region, or a larger one along the axes that the operator needs whole. None if it needs them all.

    A layer's weights count as needed whole, whichever of its channels are wanted.
    """
    if len(node.outputs) > 1 or any(x.dtype != torch.float32 for x in (node.out, *node.data)) or node.is_random:
        return None
    pairs = zip(region, node.out.shape, strict=True)
    region = [span if span and (span.index or not same(span.size, length)) else None for span, length in pairs]
    if node.op is tfl.slice:
        return _slice(node, region)
    if node.op is tfl.gather:
        return _gather(node)
    if not any(region):
        return None
    if node.op is tfl.reshape:
        return _reshape(node, region)
    if node.op is tfl.transpose:
        return Plan(region, [[region[axis] for axis in inverse(node.perm)]])
    if node.op is tfl.batch_matmul and not node.adj_x:
        batch = _where_lengths_agree(region[:-2], node.out.shape[:-2], [x.shape[:-2] for x in node.inputs])
        left, right = [region[-2], None], [region[-1], None] if node.adj_y else [None, region[-1]]
        inputs = [[*_broadcast(batch, x.shape[:-2]), *own] for x, own in zip(node.inputs, (left, right), strict=True)]
        return Plan([*batch, *region[-2:]], inputs)
    if node.op.layout is Layout.ELEMENTWISE and len(node.data) == len(node.inputs):
        region = _where_lengths_agree(region, node.out.shape, [x.shape for x in node.inputs])
        return Plan(region, [_broadcast(region, x.shape) for x in node.inputs])
    if node.op.layout is Layout.LAST_AXIS:
        rows = [*region[:-1], None]
        return Plan(rows, [rows, *map(whole, node.inputs[1:])])
    if node.op.layout is Layout.AXES and not node.op.per_axis and all(x.ndim == len(region) for x in node.inputs):
        own = node.axes if "axes" in node.attrs else [node.axis]
        region = [None if axis in own else span for axis, span in enumerate(region)]
        return Plan(region, [region] * len(node.inputs))
    return None


def _slice(node: Node, region: Region) -> Plan | None:
    if any(same(size, 0) for size in node.size):
        return None
    result: list[Span | None] = []
    source: list[Span | None] = []
    for span, begin, size, length in zip(region, node.begin, node.size, node.x.shape, strict=True):
        if same(size, length):
            result.append(span)
            source.append(span)
        elif span and not span.index:
            result.append(span)
            source.append(Span(begin + span.begin, span.size))
        else:
            result.append(None)
            source.append(Span(begin, size))
    return Plan(result, [source])


def _gather(node: Node) -> Plan | None:
    count, length = numel(node.index.shape), node.x.shape[node.axis]
    if not static(count) or not count or (static(length) and count >= length):
        return None
    source = [Span(0, count, node.index) if axis == node.axis else None for axis in range(node.x.ndim)]
    return Plan(whole(node.out), [source, whole(node.index)])


def _reshape(node: Node, region: Region) -> Plan:
    """A span is one of the input too if an axis begins there with as many elements outside it."""
    old, new = node.x.shape, node.out.shape
    result, source = list(whole(node.out)), list(whole(node.x))
    for axis, span in enumerate(region):
        if not span:
            continue
        outer = numel(new[:axis])
        at = next((at for at in range(len(old)) if not is_one(old[at]) and same(numel(old[:at]), outer)), None)
        if at is not None and (scaled := _rescaled(span, new[axis], old[at])):
            result[axis], source[at] = span, scaled
    return Plan(result, [source])


def _rescaled(span: Span, length: Size, new_length: Size) -> Span | None:
    if same(length, new_length):
        return span
    if span.index:
        return None
    if (times := quotient(new_length, length)) is not None:
        return Span(span.begin * times, span.size * times)
    times = quotient(length, new_length)
    if span.is_fixed and static(times) and times and not span.begin % times and not span.size % times:
        return Span(span.begin // times, span.size // times)
    return None


def _where_lengths_agree(region: Region, shape: Shape, operands: Sequence[Shape]) -> Region:
    """A dynamic length that is not the result's may turn out to be 1, or not."""

    def agree(axis: int) -> bool:
        return all(is_one(own[axis]) or same(own[axis], shape[axis]) for own in operands if len(own) >= -axis)

    return [span if span and agree(axis) else None for axis, span in enumerate(region, -len(region))]


def _broadcast(region: Region, shape: Shape) -> Region:
    return [None if is_one(n) else span for span, n in zip(region[len(region) - len(shape) :], shape, strict=True)]
