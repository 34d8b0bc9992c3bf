"""Choosing the form of a matrix product."""

import torch

from torch2tfl.ir import Constant, Node, Value
from torch2tfl.ir.sizes import is_one, same, same_shape
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import expanded, reshaped, transposed, with_rank
from torch2tfl.transforms import RuleSet

RULES = RuleSet()


@RULES.rule(tfl.batch_matmul)
def constant_right_side(node: Node) -> Value | None:
    """A product with one constant matrix is a FULLY_CONNECTED, which takes a bias and an activation."""
    y = node.y
    if not isinstance(y, Constant) or y.dtype != torch.float32 or node.adj_x or not all(map(is_one, y.shape[:-2])):
        return None
    matrix = transposed(reshaped(y, y.shape[-2:]), [0, 1] if node.adj_y else [1, 0])
    return with_rank(tfl.fully_connected(node.x, matrix), node.out.ndim)


@RULES.rule(tfl.batch_matmul)
def absorb_transpose(node: Node) -> Value | None:
    inner = node.y.made_by(tfl.transpose)
    if inner and inner.perm == [*range(node.y.ndim - 2), node.y.ndim - 1, node.y.ndim - 2]:
        return node.again(y=inner.x, adj_y=not node.adj_y)
    return None


@RULES.rule(tfl.batch_matmul)
def broadcast_in_the_kernel(node: Node) -> Value | None:
    def unexpanded(x: Value) -> Value:
        inner = x.made_by(tfl.broadcast_to)
        return inner.x if inner and same_shape(inner.x.shape[-2:], x.shape[-2:]) else x

    inputs = list(map(unexpanded, node.inputs))
    return None if inputs == node.inputs else expanded(node.again(*inputs), node.out.shape)


@RULES.rule(tfl.batch_matmul)
def share_repeated_matrices(node: Node) -> Value | None:
    """Where neighbours in the batch have copies of one right side, as grouped heads do, stack their left sides."""
    merged = node.y.made_by(tfl.reshape)
    copies = merged and merged.x.made_by(tfl.broadcast_to)
    if not copies or node.adj_x or copies.x.ndim < 4 or node.x.ndim != node.y.ndim:
        return None
    *batch, groups, repeats, rows, columns = copies.shape
    if not (
        same_shape(copies.x.shape, (*batch, groups, 1, rows, columns))
        and same_shape(node.y.shape, (*batch, groups * repeats, rows, columns))
        and same(node.x.shape[-3], groups * repeats)
    ):
        return None
    stacked = reshaped(node.x, (*node.x.shape[:-3], groups, repeats * node.x.shape[-2], node.x.shape[-1]))
    return reshaped(node.again(stacked, reshaped(copies.x, (*batch, groups, rows, columns))), node.out.shape)
