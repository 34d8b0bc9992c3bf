"""Getting under a kernel's rank limit, by folding together the axes that it treats alike."""

import itertools
from collections.abc import Sequence

from torch2tfl.ir import Layout, Node, Value
from torch2tfl.ir.sizes import is_one, numel, same_shape
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import expanded, reshaped, transposed, with_rank


def exceeds(node: Node) -> bool:
    """Whether the builtin kernel lacks the rank, or the broadcasting, that the node needs."""
    return _rank(node) > node.op.max_rank or _needs_expanding(node)


def within_rank(node: Node, limit: int | None = None) -> Value | None:
    """`limit` is for a runtime whose kernel takes fewer axes than the operator declares, but at least four."""
    limit = limit or node.op.max_rank
    if _needs_expanding(node):
        return node.again(*(expanded(x, node.out.shape) for x in node.inputs))
    if _rank(node) <= limit:
        return None
    if node.op.layout is Layout.ELEMENTWISE:
        result = node.again(*_merged(node.inputs, node.out, 0, limit))
    elif node.op is tfl.batch_matmul:
        result = node.again(*_merged(node.inputs, node.out, 2, limit))
    elif node.op.layout is Layout.LAST_AXIS:
        result = node.again(x=reshaped(node.x, (numel(node.x.shape[:-1]), node.x.shape[-1])))
    elif node.op.layout is Layout.AXES:
        result = _axis_by_axis(node)
    elif node.op is tfl.transpose:
        result = _move_by_move(node.x, node.perm)
    else:
        return None
    return reshaped(result, node.out.shape)


def _rank(node: Node) -> int:
    return max((value.ndim for value in (*node.inputs, *node.outputs) if value), default=0)


def _needs_expanding(node: Node) -> bool:
    def differs(x: Value) -> bool:
        return x.ndim != node.out.ndim or list(map(is_one, x.shape)) != list(map(is_one, node.out.shape))

    return not node.op.broadcasts and any(map(differs, node.inputs))


def _merged(inputs: Sequence[Value], out: Value, kept: int, limit: int) -> list[Value]:
    """The inputs, with neighbouring axes that broadcast alike as one. The last `kept` axes stay."""
    inputs = [with_rank(x, out.ndim) for x in inputs]
    lead = out.ndim - kept
    axes = [axis for axis in range(lead) if not is_one(out.shape[axis])]
    groups = [list(run) for _, run in itertools.groupby(axes, lambda axis: [is_one(x.shape[axis]) for x in inputs])]
    if len(groups) + kept > limit:
        inputs, groups = [expanded(x, out.shape[:lead] + x.shape[lead:]) for x in inputs], [axes]
    return [reshaped(x, (*(numel([x.shape[a] for a in group]) for group in groups), *x.shape[lead:])) for x in inputs]


def around(x: Value, axis: int) -> Value:
    return reshaped(x, (numel(x.shape[:axis]), x.shape[axis], numel(x.shape[axis + 1 :])))


def _axis_by_axis(node: Node) -> Value:
    """Each step sees three axes: all before the one that it works on, that one, and all after."""
    if "axis" in node.attrs:
        return node.again(*(around(x, node.axis) for x in node.inputs), axis=1)
    x = node.x
    for axis in node.attrs.get("axes", range(x.ndim)):
        view = around(x, axis)
        idle = {name: [size if i is None else i for size in view.shape] for name, i in node.op.per_axis.items()}
        lists = {name: [first, node.attrs[name][axis], last] for name, (first, _, last) in idle.items()}
        if "axes" in node.attrs:
            view = node.again(x=view, axes=[1], keep_dims=True)
        elif not all(same_shape(lists[name], idle[name]) for name in lists):
            view = node.again(x=view, **lists)
        x = reshaped(view, (*x.shape[:axis], view.shape[1], *x.shape[axis + 1 :]))
    return x


def _move_by_move(x: Value, perm: list[int]) -> Value:
    """Bring the axes to their places one at a time, with transposes of rank 4."""
    order, sizes = list(range(x.ndim)), x.shape
    for place, axis in enumerate(perm):
        at = order.index(axis)
        if at != place:
            blocks = order[:place], order[place:at], [axis], order[at + 1 :]
            x = transposed(reshaped(x, [numel([sizes[a] for a in block]) for block in blocks]), [0, 2, 1, 3])
            order.insert(place, order.pop(at))
    return x


def merged_reshapes(node: Node) -> Value | None:
    """A reshape of a reshape, as one. Folding axes leaves many of these."""
    inner = node.x.made_by(tfl.reshape)
    return reshaped(inner.x, node.shape) if inner else None
