"""Spreading the outliers of a dense layer's input over their neighbours, which needs no data.

With an orthogonal H, x @ W.T is (x @ H) @ (W @ H).T. Both factors come out nearer to Gaussian, which rounds best.
"""

import torch

from torch2tfl.ops import tfl
from torch2tfl.ops.graph import Box, Constant, Graph, Node, Reader, Value
from torch2tfl.ops.sizes import numel
from torch2tfl.quantize.layers import inserted
from torch2tfl.quantize.plan import Plan, dynamic_inputs

SIZE = 16  # channels that are mixed. The product costs as much as so many more outputs of the layer.


def rotate(graph: Graph, plan: Plan) -> list[Node]:
    """Changes the graph in place, and returns the nodes that it added. The graph computes the same."""
    before = set(graph.walk())
    signs = torch.ones(1, 1)
    while len(signs) < SIZE:
        signs = torch.kron(signs, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    hadamard = Constant.of(signs / SIZE**0.5, "rotation")
    for inner, x, layers in dynamic_inputs(graph, plan):
        if x.shape[-1] % SIZE == 0:
            flat = [numel([*x.shape[:-1], x.shape[-1] // SIZE]), SIZE]
            y = inserted(inner, tfl.reshape, [x], Value(flat, x.dtype), shape=flat)
            y = inserted(inner, tfl.batch_matmul, [y, hadamard], Value(flat, x.dtype))
            y = inserted(inner, tfl.reshape, [y], Value(x.shape, x.dtype), shape=list(x.shape))
            for layer in layers:
                layer.inputs[:2] = y, _rotated(layer.filter, hadamard)
    return [node for node in graph.walk() if node not in before]


def _rotated(weights: Constant, hadamard: Constant) -> Constant:
    def part(box: Box, read: Reader) -> torch.Tensor:
        rows, columns = box
        start, stop = columns.start // SIZE * SIZE, -(-columns.stop // SIZE) * SIZE
        mixed = read(weights, (rows, slice(start, stop))).reshape(-1, SIZE) @ hadamard.tensor()
        return mixed.view(-1, stop - start)[:, columns.start - start : columns.stop - start]

    return Constant.derived(weights.shape, weights.dtype, None, [weights], "rotated", part)
