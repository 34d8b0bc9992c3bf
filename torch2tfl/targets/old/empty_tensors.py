"""Some kernels of 2.14 divide by zero on an empty tensor. They get an idle row more, wherever one may arise."""

from collections.abc import Sequence
from itertools import zip_longest

from torch2tfl.ir import Graph, Node, Value
from torch2tfl.ir.sizes import Size, expression, known
from torch2tfl.ops import tfl
from torch2tfl.transforms import RuleSet


def without_empty_operands(graph: Graph) -> Graph:
    given = {expression(size) for x in graph.inputs for size in x.shape}

    def guarded(node: Node) -> Value | None:
        if node.op is tfl.where and any(extra := list(map(_may_be_zero, node.mask.shape))):
            return node.again(_longer(node.mask, extra))
        if node.op is tfl.scatter_nd and any(extra := list(map(_may_be_zero, node.index.shape[:-1]))):
            return node.again(_longer(node.index, extra), _longer(node.updates, extra))
        if node.op is tfl.scatter_nd and any(extra := list(map(_may_be_zero, node.shape[: node.index.shape[-1]]))):
            shape = [size + more for size, more in zip_longest(node.shape, map(int, extra), fillvalue=0)]
            return _cropped(node.again(shape=shape), node.out)
        if node.op is tfl.transpose:  # only for sizes that the model itself brings about: two copies are dear
            extra = [_may_be_zero(size) and expression(size) not in given for size in node.x.shape]
            if any(extra):
                return _cropped(node.again(_longer(node.x, extra)), node.out)
        return None

    return RuleSet.of(dict.fromkeys((tfl.where, tfl.scatter_nd, tfl.transpose), guarded))(graph)


def _may_be_zero(size: Size) -> bool:
    return known(size + 1 > 0) and not known(size > 0)


def _longer(x: Value, extra: Sequence[bool]) -> Value:
    return tfl.pad(x, before=[0] * x.ndim, after=[*map(int, extra), *[0] * (x.ndim - len(extra))])


def _cropped(x: Value, like: Value) -> Value:
    return tfl.slice(x, begin=[0] * x.ndim, size=list(like.shape))
