"""Choosing the order of every tensor's axes, in one sweep.

Reshapes and transposes are not carried out where they stand. They stay pending with each value, pass through every
operator that does not mind, and become a transpose only where one does:

    transpose, conv, transpose, relu, transpose, conv, transpose  ->  transpose, conv, relu, conv, transpose
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch2tfl.ir import Builder, Constant, Graph, Layout, Node, Value
from torch2tfl.ir.sizes import is_one, known, numel, same
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import reshaped
from torch2tfl.passes.arrangement import Arrangement

LARGEST_WIDENING = 3  # a layer that widens its input more than this gets its transpose before, not after


def lay_out(graph: Graph) -> Graph:
    def visit(node: Node, operands: list[Value | Arrangement | None]) -> list[Arrangement]:
        inputs = [_pending(x) if x else None for x in operands]
        if result := _through(node, inputs):
            return [result]
        return list(map(Arrangement.of, builder.copy(node, [x.value() if x else None for x in inputs], lay_out)))

    with Builder() as builder:
        outputs = builder.inline(graph, list(map(Arrangement.of, graph.inputs)), visit)
        return builder.finish(graph, graph.inputs, [_pending(y).value() for y in outputs])


def _pending(x: Value | Arrangement) -> Arrangement:
    return x if isinstance(x, Arrangement) else Arrangement.of(x)


def _through(node: Node, inputs: list[Any]) -> Arrangement | None:
    """The node's result, computed in an order of axes that suits its inputs. None if it needs its own order."""
    if node.op is tfl.reshape:
        return inputs[0].reshaped(node.shape)
    if node.op is tfl.transpose:
        return inputs[0].transposed(node.perm)
    if node.op is tfl.batch_matmul:
        return _product(node, *inputs)
    if node.op.layout is Layout.ELEMENTWISE:
        return _elementwise(node, inputs)
    if node.op.layout is Layout.LAST_AXIS:
        return _last_axis(node, inputs[0], [x and x.value() for x in inputs[1:]])
    if (node.op is tfl.gather and node.index.ndim == 1) or (node.op.layout is Layout.AXES and _keeps_rank(node)):
        return _along_axes(node, inputs)
    return None


def _keeps_rank(node: Node) -> bool:
    return len(node.outputs) == 1 and node.out.ndim == node.inputs[0].ndim


def _shared_order(inputs: Sequence[Arrangement]) -> list[int]:
    """The order of the inputs with the most axes to lose, which needs the fewest transposes among them."""
    runtime = [x for x in inputs if not isinstance(x.base, Constant) and not x.base.made_by(tfl.broadcast_to)] or inputs
    if len(runtime) == 1:
        return runtime[0].order()
    lengths = [sum(not is_one(size) for size in x.shape) for x in runtime]
    largest = [x for x, length in zip(runtime, lengths, strict=True) if length == max(lengths)]
    orders = dict.fromkeys(tuple(x.order()) for x in largest)
    if len(orders) == 1:
        return list(*orders)
    free = {order: sum(x.transposed(order).is_free() for x in largest) for order in orders}
    return list(max(free, key=lambda order: (free[order], order != tuple(sorted(order)))))


def _elementwise(node: Node, inputs: list[Arrangement]) -> Arrangement:
    rank = node.out.ndim
    tensors = [x for x in inputs if x.shape]
    if len(tensors) == 1:
        return replace(tensors[0], base=node.again(*(x.base if x.shape else x.value() for x in inputs)))
    ranked = [x if len(x.shape) == rank else _with_rank(x, rank) for x in inputs]
    order = _shared_order([x for x, given in zip(ranked, inputs, strict=True) if given.shape] or ranked)
    if order == sorted(order):
        return Arrangement.of(node.again(*(x.value() for x in inputs)))
    values = [x.value(order) if given.shape else given.value() for x, given in zip(ranked, inputs, strict=True)]
    return Arrangement.of(node.again(*values), order)


def _with_rank(x: Arrangement, rank: int) -> Arrangement:
    missing = rank - len(x.shape)
    return Arrangement(x.base, ((),) * missing + x.axes, (1,) * missing + x.shape)


def _along_axes(node: Node, inputs: list[Arrangement]) -> Arrangement:
    data = [i for i in node.op.data(inputs) if len(inputs[i].shape) == node.out.ndim]
    order = _shared_order([inputs[i] for i in data])
    changes: dict[str, Any] = {name: [node.attrs[name][axis] for axis in order] for name in node.op.per_axis}
    if "axis" in node.attrs:
        changes["axis"] = order.index(node.axis)
    if "axes" in node.attrs:
        changes["axes"] = sorted(map(order.index, node.axes))
    values = [x.value(order if i in data else None) for i, x in enumerate(inputs)]
    return Arrangement.of(node.again(*values, **changes), order)


def _last_axis(node: Node, x: Arrangement, others: list[Value | None]) -> Arrangement | None:
    """If the last axis is the innermost in memory, the order of the others does not matter."""
    width, new_width = x.shape[-1], node.out.shape[-1]
    places = sorted(place for axis in x.axes for place, size in axis if not is_one(size))
    own = [place for place, size in x.axes[-1] if not is_one(size)]
    if not own or own != places[-len(own) :] or not (x.is_free() or known(new_width <= LARGEST_WIDENING * width)):
        return None
    if x.base.ndim < 2 or not same(x.base.shape[-1], width):
        if x.is_free():
            return None
        rows = reshaped(x.base, (numel(x.shape[:-1]), width))
    else:
        rows = x.base
    return Arrangement(node.again(rows, *others), (*x.axes[:-1], ((own[0], new_width),)), node.out.shape)


def _product(node: Node, x: Arrangement, y: Arrangement) -> Arrangement:
    """The kernel reads its right side either way round, so that side's innermost axis can stay innermost."""
    rank = len(y.shape)
    order = y.order()
    swap = order.index(rank - 2) > order.index(rank - 1) and not isinstance(y.base, Constant)
    right = y.value([*range(rank - 2), rank - 1, rank - 2] if swap else None)
    return Arrangement.of(node.again(x.value(), right, adj_y=node.adj_y != swap))
