"""The same results from operators that XNNPACK takes. Any other operator cuts the delegated graph in two."""

import torch

from torch2tfl.ir import SMALL, Constant, Node, Value, constant
from torch2tfl.ir.sizes import is_one, known, numel, same, same_shape, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import expanded, reshaped
from torch2tfl.transforms import RuleSet, plain
from torch2tfl.transforms.expansions.movement import pad_by_joining

_REDUCTIONS = (tfl.sum, tfl.mean, tfl.reduce_max, tfl.reduce_min, tfl.reduce_prod, tfl.reduce_any, tfl.reduce_all)

RULES = RuleSet()


def _floats(node: Node) -> bool:
    return node.out.dtype == torch.float32 and static(*node.x.shape, *node.out.shape)


@RULES.rule(tfl.broadcast_to)
def broadcast_by_multiplying(node: Node) -> Value | None:
    ones = [size if is_one(own) else 1 for own, size in zip(node.x.shape, node.shape, strict=True)]
    if not _floats(node) or numel(ones) > SMALL or node.x.ndim > tfl.mul.max_rank:
        return None
    return tfl.mul(node.x, expanded(constant(1.0, torch.float32), ones))


@RULES.rule(tfl.strided_slice)
def stride_by_reshaping(node: Node) -> Value | None:
    """Every s-th element is one column of the axis, folded into rows of s."""
    if not _floats(node) or not static(*node.begin):
        return None
    x = node.x
    for axis, (begin, step, count) in enumerate(zip(node.begin, node.strides, node.out.shape, strict=True)):
        if count == x.shape[axis]:
            continue
        outer, length, inner = numel(x.shape[:axis]), x.shape[axis], numel(x.shape[axis + 1 :])
        rows = reshaped(x, (outer, length, inner))
        if length % step:
            rows = tfl.pad(rows, before=[0, 0, 0], after=[0, -length % step, 0])
        rows = reshaped(rows, (outer, rows.shape[1] // step, step, inner))
        column = tfl.slice(rows, begin=[0, *divmod(begin, step), 0], size=[outer, count, 1, inner])
        x = reshaped(column, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    return x


@RULES.rule(tfl.padv2)
def small_padding_as_constants(node: Node) -> Value | None:
    if not _floats(node) or not isinstance(node.value, Constant):
        return None
    for axis, amounts in enumerate(zip(node.before, node.after, strict=True)):
        if numel((*node.out.shape[:axis], max(amounts), *node.x.shape[axis + 1 :])) > 4 * SMALL:
            return None
    return pad_by_joining(node)


@RULES.rule(tfl.slice)
def slice_from_either_end(node: Node) -> Value | None:
    """STRIDED_SLICE can say "to the end" and "all but the last" of a dynamic axis in constants."""
    if static(*node.begin, *node.size):
        return None
    begin, end = list(node.begin), list(map(sum, zip(node.begin, node.size, strict=True)))
    for axis, length in enumerate(node.x.shape):
        if same(end[axis], 0) and not same(length, 0):  # XNNPACK reads an end of 0 as "to the end"
            if not known(length > 0):
                return None
            begin[axis] = end[axis] = 1
    return tfl.strided_slice(node.x, begin=begin, end=end, strides=[1] * node.x.ndim)


@RULES.rule(tfl.reshape)
def fewer_reshapes(node: Node) -> Value | None:
    """A reduction can drop its axes itself."""
    if inner := node.x.made_by(tfl.reshape):
        return reshaped(inner.x, node.shape)
    inner = node.x.made_only_for_this_by(*_REDUCTIONS)
    if inner and same_shape(node.shape, [size for axis, size in enumerate(inner.x.shape) if axis not in inner.axes]):
        return inner.again(keep_dims=False)
    return None


@RULES.rule(tfl.add)
def scale_and_shift_at_once(node: Node) -> Value | None:
    """x * a + b over the channels of an image is a depthwise convolution of one tap: one pass over memory, not two."""
    scaling = plain(node.x.made_only_for_this_by(tfl.mul))
    if not scaling or node.out.dtype != torch.float32 or scaling.x.ndim != 4 or node.out.ndim != 4:
        return None
    if not all(known(size > 0) for size in scaling.x.shape):  # XNNPACK fails on an empty image
        return None
    channels = scaling.x.shape[3]
    if not static(channels) or not all(
        isinstance(y, Constant) and y.numel() == channels and y.shape[-1:] == (channels,) for y in (scaling.y, node.y)
    ):
        return None
    taps, bias = reshaped(scaling.y, (1, 1, 1, channels)), reshaped(node.y, (channels,))
    return tfl.depthwise_conv_2d(scaling.x, taps, bias, stride=[1, 1], dilation=[1, 1], activation=node.activation)
