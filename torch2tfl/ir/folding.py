"""Constant folding. A folded result stays a recipe, so that no weight is copied before the file is written.

Where it can, a recipe says how a box of the result follows from boxes of the inputs, and then none is needed whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from torch2tfl.ir.graph import Node
from torch2tfl.ir.lazy import torch
from torch2tfl.ir.sizes import static
from torch2tfl.ir.values import SLAB, Box, Constant, Encoding, Part, SlabReader, Type, Value, blows_up, sizes_of


def fold(node: Node, most: int | None = None) -> list[Value] | None:
    """The node's results, if they are constants. `most` elements may result, or by default few more than go in."""
    sources = list(filter(None, node.inputs))
    if sources and not isinstance(sources[0], Constant) and node.outputs and not _is_empty(node.out):  # the usual case
        return None
    if not node.op.folds or any(x.encoding for x in (*sources, *node.outputs)):
        return None
    if all(map(_is_empty, node.outputs)):
        return [Constant.of(torch.zeros(x.shape, dtype=x.dtype)) for x in node.outputs]
    if not all(isinstance(x, Constant) for x in sources) or any(True for _ in node.symbols()):
        return None
    for y in node.outputs:
        if not static(*y.shape) or (blows_up(y.shape, sources) if most is None else math.prod(y.shape) > most):
            return None
    if view := _as_view(node):
        return [view]
    part, reach = _part_of(node) or (None, 1)

    def result(position: int, like: Value) -> Constant:
        def recipe() -> torch.Tensor:
            return node.op.run([x and x.tensor() for x in node.inputs], node.attrs)[position]

        how = node.op, repr(node.attrs), position, *(x is None for x in node.inputs)
        return Constant.derived(like.type, recipe, sources, how, part, reach)

    return [result(*pair) for pair in enumerate(node.outputs)]


def _is_empty(x: Value) -> bool:
    return static(*x.shape) and 0 in x.shape


def _as_view(node: Node) -> Constant | None:
    """The result as another view of the memory that the input lies in, if it is one."""
    if node.op.name not in ("reshape", "transpose", "slice") or (stored := node.x.stored) is None:
        return None
    try:
        view = stored.view(node.out.shape) if node.op.name == "reshape" else node.op.run([stored], node.attrs)[0]
    except RuntimeError:
        return None
    return Constant.of(view, node.x.name, node.x.dtype)


def _part_of(node: Node) -> tuple[Part, int] | None:
    """With the number of input elements that go into one of the result. None if it has to be worked out whole."""
    if node.op.layout.name == "ELEMENTWISE":
        return elementwise(lambda *parts: node.op.run(parts, node.attrs)[0], node.inputs), 1
    if node.op.name == "fully_connected" and node.x.numel() == node.x.shape[-1]:
        return lambda box, read: _dense(node, box, read), node.x.shape[-1]
    move = _MOVES.get(node.op.name)
    return (lambda box, read: move(node, box, read), 1) if move else None


def elementwise(function: Callable[..., torch.Tensor], operands: Sequence[Constant]) -> Part:
    def own(x: Constant, box: Box) -> Box:
        return tuple(slice(0, 1) if n == 1 else at for n, at in zip(x.shape, box[len(box) - x.ndim :], strict=True))

    return lambda box, read: function(*(read(x, own(x, box)) for x in operands))


def mapped(
    function: Callable[..., torch.Tensor], how: Hashable, kind: torch.dtype | Encoding, *operands: Constant
) -> Constant:
    """An elementwise function of constants that broadcast to the first. `how` is as for `Constant.derived`."""
    shape = operands[0].shape
    type = Type(shape, kind.storage, kind) if isinstance(kind, Encoding) else Type(shape, kind)
    part = elementwise(lambda *parts: function(*parts).to(type.dtype), operands)
    return Constant.derived(type, None, operands, how, part)


def _dense(node: Node, box: Box, read: SlabReader) -> torch.Tensor:
    filter = read(node.filter, (box[-1], slice(0, node.filter.shape[1])))
    return node.op.run([read.whole(node.x), filter, node.bias and read(node.bias, box[-1:])], node.attrs)[0]


def _transposed(node: Node, box: Box, read: SlabReader) -> torch.Tensor:
    return read(node.x, tuple(box[node.perm.index(axis)] for axis in range(len(box)))).permute(node.perm)


def _sliced(node: Node, box: Box, read: SlabReader) -> torch.Tensor:
    return read(node.x, tuple(slice(at.start + by, at.stop + by) for at, by in zip(box, node.begin, strict=True)))


def _reversed(node: Node, box: Box, read: SlabReader) -> torch.Tensor:
    at, length = box[node.axis], node.x.shape[node.axis]
    return read(node.x, _with(box, node.axis, length - at.stop, length - at.start)).flip(node.axis)


def _joined(node: Node, box: Box, read: SlabReader) -> torch.Tensor:
    pieces, start, stop = [], box[node.axis].start, box[node.axis].stop
    for x in node.inputs:
        length = x.shape[node.axis]
        if max(start, 0) < min(stop, length):
            pieces.append(read(x, _with(box, node.axis, max(start, 0), min(stop, length))))
        start, stop = start - length, stop - length
    return torch.cat(pieces, node.axis)


def _reshaped(node: Node, box: Box, read: SlabReader) -> torch.Tensor:
    """In each run of axes, the input is read from the box's first element to its last."""
    cover: list[slice] = []
    strides: list[int] = []
    offset = 0
    for old, new in _runs(node.x.shape, node.out.shape):
        ranges, steps = box[len(strides) : len(strides) + len(new)], _strides(new)
        first = sum(at.start * step for at, step in zip(ranges, steps, strict=True))
        last = sum((at.stop - 1) * step for at, step in zip(ranges, steps, strict=True))
        count, skipped = 1, first
        for length, step in zip(old, _strides(old), strict=True):
            cover.append(slice(0, length) if count > 1 else slice(first // step % length, last // step % length + 1))
            count, skipped = count * (cover[-1].stop - cover[-1].start), skipped - cover[-1].start * step
        strides, offset = [stride * count for stride in strides] + steps, offset * count + skipped
    if math.prod(sizes_of(cover)) > 4 * max(math.prod(sizes_of(box)), SLAB):  # every slab would repeat that work
        return read.whole(node.x).view(node.out.shape)[box]
    covered = read(node.x, tuple(cover)).contiguous()
    return covered.as_strided(sizes_of(box), strides, covered.storage_offset() + offset)


def _runs(old: Sequence[int], new: Sequence[int]) -> Iterator[list[list[int]]]:
    """The shortest runs of axes that hold as many elements in one shape as in the other."""
    rests = list(old), list(new)
    while any(rests):
        runs = [[rest.pop(0)] if rest else [] for rest in rests]
        while (excess := math.prod(runs[0]) - math.prod(runs[1])) != 0:
            runs[excess > 0].append(rests[excess > 0].pop(0))
        yield runs


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _with(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


_MOVES = {"transpose": _transposed, "slice": _sliced, "reverse": _reversed}
_MOVES |= {"concatenation": _joined, "reshape": _reshaped}
