"""The limits and faults of the GPU's kernels that depend on which of the four axes is which."""

import math

import torch

from torch2tfl.ir import Constant, Layout, Node, Replacement, Value, constant, fold
from torch2tfl.ir.sizes import is_one, numel, same, same_shape, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import expanded, joined, reshaped, resized
from torch2tfl.targets.float16.masks import mask_depths
from torch2tfl.targets.gpu.faults import LANES, SPOILERS, is_printable, survives_float32
from torch2tfl.transforms import RuleSet
from torch2tfl.transforms.expansions.movement import pad_by_joining

LARGEST_FOLDED = 2**24  # elements
FARTHEST = 16  # nodes that spoilt lanes are traced back over

RULES = RuleSet()


@RULES.rule()
def folded_though_large(node: Node) -> Replacement:
    """No kernel takes only constants."""
    return fold(node, LARGEST_FOLDED) if any(node.inputs) and len(node.outputs) == 1 and not node.op.random else None


@RULES.rule(tfl.broadcast_to)
def tiled(node: Node) -> Value | None:
    multiples = [1 if same(own, size) else size for own, size in zip(node.x.shape, node.shape, strict=True)]
    return tfl.tile(node.x, multiples=multiples) if static(*multiples) and node.x.dtype != torch.bool else None


@RULES.rule(tfl.slice)
def slice_to_the_end(node: Node) -> Value | None:
    """STRIDED_SLICE can say "all of a dynamic axis" in constants."""
    if static(*node.size) or not static(*node.begin):
        return None
    end = list(map(sum, zip(node.begin, node.size, strict=True)))
    if any(not same(stop, size) and not (static(stop) and stop) for stop, size in zip(end, node.x.shape, strict=True)):
        return None
    return tfl.strided_slice(node.x, begin=node.begin, end=end, strides=[1] * node.x.ndim)


@RULES.rule(tfl.select)
def whole_branches(node: Node) -> Value | None:
    x, y = (z if isinstance(z, Constant) and not z.ndim else expanded(z, node.out.shape) for z in (node.x, node.y))
    return None if x is node.x and y is node.y else node.again(x=x, y=y)


@RULES.rule()
def constant_beside_a_tensor(node: Node) -> Value | None:
    """A constant cannot widen the batch. One of a single element passes through float32, and is never a base."""
    if node.op.layout is not Layout.ELEMENTWISE or len(node.inputs) != 2:
        return None
    for (name, fixed), (other, x) in zip(sides := [("x", node.x), ("y", node.y)], sides[::-1], strict=True):
        if not isinstance(fixed, Constant) or isinstance(x, Constant):
            continue
        if fixed.ndim and fixed.shape[0] > 1 and is_one(x.shape[0]):
            return node.again(**{other: expanded(x, resized(x.shape, 0, fixed.shape[0]))})
        row = fixed.ndim and fixed.numel() == fixed.shape[3] > 1
        if row and is_one(x.shape[3]) and node.op in (tfl.add, tfl.mul):  # merged into a layer, it would not widen
            return node.again(**{other: expanded(x, resized(x.shape, 3, fixed.shape[3]))})
        misread = not fixed.ndim and (
            (node.op is tfl.pow and name == "x")
            or (x.dtype == torch.int32 and not survives_float32(fixed.tensor().item()))
        )
        if misread and static(x.shape[3]):
            wide = joined([x, x], 3) if x.shape[3] == 1 else x
            result = node.again(**{name: expanded(fixed, (1, 1, 1, wide.shape[3])), other: wide})
            return result if wide is x else tfl.slice(result, begin=[0] * 4, size=list(x.shape))
    return None


@RULES.rule(tfl.pad, tfl.padv2)
def inexact_padding(node: Node) -> Value | None:
    """The kernel is right only for floats, beyond the batch, with a number that its source code can spell."""
    value = node.value if node.op is tfl.padv2 else constant(0, node.x.dtype)
    spelt = isinstance(value, Constant) and value.dtype.is_floating_point and is_printable(value.tensor().item())
    if is_bottom(value) and not static(*node.x.shape):  # that of a pool, which needs no sizes once merged into it
        return None
    if not static(*node.before, *node.after) or (spelt and node.before[0] == node.after[0] == 0):
        return None
    return pad_by_joining(node)


def is_bottom(value: Value) -> bool:
    return isinstance(value, Constant) and value.tensor().item() == -math.inf


@RULES.rule(tfl.mirror_pad)
def mirror_by_gathering(node: Node) -> Value | None:
    if not static(*node.x.shape, *node.out.shape):
        return None
    if node.x.dtype.is_floating_point and node.before[0] == node.after[0] == 0:
        return None
    x = node.x
    for axis, (size, before, after) in enumerate(zip(node.x.shape, node.before, node.after, strict=True)):
        positions = tfl.mirror_pad(Constant.of(torch.arange(size, dtype=torch.int32)), before=[before], after=[after])
        x = tfl.gather(x, positions, axis=axis) if before or after else x
    return x


@RULES.rule(tfl.cumsum)
def running_total_beyond_the_batch(node: Node) -> Value | None:
    if node.axis:
        return None
    rows = reshaped(node.x, (1, 1, node.x.shape[0], numel(node.x.shape[1:])))
    return reshaped(node.again(rows, axis=2), node.out.shape)


@RULES.rule(tfl.depth_to_space, tfl.space_to_depth)
def blocks_of_one_image(node: Node) -> Value | None:
    if is_one(node.x.shape[0]):
        return None
    return reshaped(node.again(reshaped(node.x, (1, numel(node.x.shape[:2]), *node.x.shape[2:]))), node.out.shape)


@RULES.rule(tfl.batch_matmul, tfl.fully_connected, tfl.conv_2d, tfl.transpose_conv)
def product_of_whole_lanes(node: Node) -> Value | None:
    """Channels are padded to four, and a division leaves NaN in the padding. A product would add that in."""
    name, axis = ("y", 2) if node.op is tfl.batch_matmul else ("filter", node.filter.ndim - 1)
    weights, depth = getattr(node, name), node.x.shape[3]
    if not static(depth) or depth % LANES == 0 or not same(weights.shape[axis], depth):
        return None
    if not _spoilt(node.x, FARTHEST, set()):
        return None

    def padded(x: Value, axis: int) -> Value:
        return tfl.pad(x, before=[0] * x.ndim, after=resized([0] * x.ndim, axis, -depth % LANES))

    return node.again(x=padded(node.x, 3), **{name: padded(weights, axis)})


@RULES.rule(tfl.reduce_max, tfl.reduce_min)
def extreme_along_the_width(node: Node) -> Value | None:
    """Along the channels, one infinity can hide the last four elements."""
    if 3 not in node.axes or not mask_depths(node.x):
        return None
    x = node.again(axes=others) if (others := [axis for axis in node.axes if axis != 3]) else node.x
    return reshaped(node.again(reshaped(x, (1, numel(x.shape[:3]), x.shape[3], 1)), axes=[2]), node.out.shape)


@RULES.rule(tfl.sum, tfl.mean, tfl.reduce_prod)
def total_of_whole_lanes(node: Node) -> Value | None:
    """It blanks the padding by multiplying with zero, which leaves a NaN there as it is."""
    depth = node.x.shape[3]
    if 3 not in node.axes or not static(depth) or depth % LANES == 0 or not _spoilt(node.x, FARTHEST, set()):
        return None
    amounts = {"before": [0] * 4, "after": [0, 0, 0, -depth % LANES]}
    result = node.again(tfl.padv2(node.x, 1.0, **amounts) if node.op is tfl.reduce_prod else tfl.pad(node.x, **amounts))
    return tfl.mul(result, (depth + -depth % LANES) / depth) if node.op is tfl.mean else result


def _spoilt(x: Value, reach: int, seen: set[Value]) -> bool:
    if x.node is None or not x.dtype.is_floating_point or not reach or x in seen or x.node.op is tfl.fully_connected:
        return False
    seen.add(x)
    alike = [y for y in x.node.inputs if y and same_shape(y.shape[-1:], x.shape[-1:])]
    if x.node.op.name.upper() in SPOILERS and x.node.inputs[0 if x.node.op is tfl.pow else -1] in alike:
        return True
    return any(_spoilt(y, reach - 1, seen) for y in alike)
