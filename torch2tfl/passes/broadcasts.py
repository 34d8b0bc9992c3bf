"""Broadcasting as late as possible, so that the work before it is small. Mostly it then costs nothing at all."""

from torch2tfl.ir import LARGEST_GROWTH, OPS, Constant, Layout, Node, Value
from torch2tfl.ir.sizes import is_one, known, same_shape
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import expanded, reshaped
from torch2tfl.transforms import RuleSet

ELEMENTWISE = [op for op in OPS.values() if op.layout is Layout.ELEMENTWISE]

RULES = RuleSet()


def _unexpanded(x: Value) -> Value:
    if inner := x.made_by(tfl.broadcast_to):
        return inner.x
    if not isinstance(x, Constant) or not 1 < x.numel() <= LARGEST_GROWTH:
        return x
    elements = x.tensor().numpy()
    if elements.dtype.kind == "f":
        elements = elements.view(f"i{elements.itemsize}")  # -0.0 is not 0.0
    size = [1 if n > 1 and (elements == elements.take([0], axis)).all() else n for axis, n in enumerate(x.shape)]
    return x if tuple(size) == x.shape else tfl.slice(x, begin=[0] * x.ndim, size=size)


@RULES.rule(*(op for op in ELEMENTWISE if op.broadcasts))
def broadcast_after_elementwise(node: Node) -> Value | None:
    """f(broadcast(x), y) is broadcast(f(x, y)). A constant that repeats along an axis counts as broadcast."""
    inputs = list(map(_unexpanded, node.inputs))
    return None if inputs == node.inputs else expanded(node.again(*inputs), node.out.shape)


@RULES.rule(tfl.reduce_any, tfl.reduce_all, tfl.reduce_max, tfl.reduce_min)
def broadcast_after_extreme(node: Node) -> Value | None:
    """Copies do not change a largest or a least element."""
    inner = node.x.made_by(tfl.broadcast_to)
    if inner and node.keep_dims and all(known(node.x.shape[axis] > 0) for axis in node.axes):
        return expanded(node.again(inner.x), node.out.shape)
    return None


@RULES.rule(tfl.sum, tfl.mean, tfl.reduce_any, tfl.reduce_all, tfl.reduce_max, tfl.reduce_min, tfl.reduce_prod)
def drop_reduction_of_one(node: Node) -> Value | None:
    return reshaped(node.x, node.out.shape) if all(is_one(node.x.shape[axis]) for axis in node.axes) else None


@RULES.rule(tfl.broadcast_to)
def merge_broadcasts(node: Node) -> Value | None:
    inner = node.x.made_by(tfl.broadcast_to)
    return node.again(inner.x) if inner else None


@RULES.rule(tfl.slice)
def broadcast_after_slice(node: Node) -> Value | None:
    if not (inner := node.x.made_by(tfl.broadcast_to)):
        return None
    axes = [(0, 1) if is_one(n) else pair for n, *pair in zip(inner.x.shape, node.begin, node.size, strict=True)]
    begin, size = map(list, zip(*axes, strict=True))
    return expanded(tfl.slice(inner.x, begin=begin, size=size), node.out.shape)


@RULES.rule(tfl.transpose)
def broadcast_after_transpose(node: Node) -> Value | None:
    inner = node.x.made_by(tfl.broadcast_to)
    return expanded(node.again(inner.x), node.out.shape) if inner else None


@RULES.rule(tfl.reshape)
def broadcast_after_new_axes(node: Node) -> Value | None:
    """A reshape that only adds or drops axes of size 1 can come first."""
    if not (inner := node.x.made_by(tfl.broadcast_to)):
        return None
    long = [(size, own) for size, own in zip(inner.shape, inner.x.shape, strict=True) if not is_one(size)]
    if not same_shape([size for size, _ in long], [size for size in node.shape if not is_one(size)]):
        return None
    own_sizes = (own for _, own in long)
    return expanded(reshaped(inner.x, [1 if is_one(size) else next(own_sizes) for size in node.shape]), node.shape)
